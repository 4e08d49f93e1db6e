"""The side process behind `mlflow_model.publish`. It reads a `Job` from its input.

It writes the model's URI to its output, or else the reason for failing, and then exits with 1.
"""

from __future__ import annotations

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import mlflow.pyfunc
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from lowtail.adapters.mirror import _deadline, _fail, _root_cause
from lowtail.adapters.mlflow_client import Connection
from lowtail.adapters.mlflow_model import MANIFEST, ONNX_FILE, Job
from lowtail.adapters.tracking_store import Receipt, Store, experiment_name
from lowtail.store.files import checksum, digest, flush

CODE = Path(__file__).with_name("mlflow_model_code.py")
REQUIREMENTS = ("mlflow", "numpy", "onnxruntime", "pandas")
KEY_TAG = "lowtail.key"

INPUT_TYPES = {"number": "double", "text": "string", "time": "datetime"}
"""Others are "any", and the model checks them: MLflow would read 1.5 as 1, and "no" as true."""


def main(job: Job) -> NoReturn:
    sys.stdout = sys.stderr  # the output is kept for the answer, and MLflow prints links
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    try:
        files = _move_into_place(_save(job), job.folder)
        connection = Connection(Store.from_environment(), _deadline)
        model_id = _log(connection, job, files)
        uri = _register(connection, job.register_as, model_id) if job.register_as else None
    except Exception as error:
        _fail(_root_cause(error))
    os.write(1, (uri or f"models:/{model_id}").encode())
    os._exit(0)


def _save(job: Job) -> list[Path]:
    """The model's files, in the draft folder. The ONNX file comes last."""
    folder = job.draft.with_name("model")
    mlflow.pyfunc.save_model(
        folder,
        python_model=str(CODE),
        signature=_signature(job.metadata),
        pip_requirements=[f"{name}=={version(name)}" for name in REQUIREMENTS],
        metadata=job.metadata,
    )
    model = Model.load(folder / MANIFEST)  # MLflow would copy the ONNX file, and note our paths
    artifacts = {"policy": {"path": ONNX_FILE, "uri": ONNX_FILE}}
    model.flavors["python_function"] |= {"artifacts": artifacts, "model_code_path": CODE.name}
    model.model_size_bytes = job.draft.stat().st_size
    model.save(folder / MANIFEST)
    return [*sorted(file for file in folder.iterdir() if file.is_file()), job.draft]


def _signature(metadata: dict[str, Any]) -> ModelSignature:
    kinds = {each["name"]: each["kind"] for part in metadata["inputs"].values() for each in part}
    kinds |= {"step": "integer", "reward_so_far": "number"}
    inputs = [ColSpec(INPUT_TYPES.get(kind, AnyType()), name) for name, kind in kinds.items()]
    outputs = [ColSpec(kind, name) for name, kind in metadata["outputs"].items()]
    allowed = ColSpec(AnyType(), "allowed", required=False)
    return ModelSignature(Schema([*inputs, allowed]), Schema([*outputs]))


def _move_into_place(drafts: list[Path], folder: Path) -> list[Path]:
    for draft in drafts:
        flush(draft)
    return [draft.replace(folder / draft.name) for draft in drafts]


def _log(connection: Connection, job: Job, files: list[Path]) -> str:
    """The logged model's id. One that the store has already is not logged again."""
    call, experiment_id = connection.call, connection.experiment(experiment_name()).experiment_id
    key = digest([checksum(file) for file in files if file.name != MANIFEST])[:32]
    found = call("search_logged_models", [experiment_id], f"tags.`{KEY_TAG}` = '{key}'")
    if not found:
        receipt, here = Receipt.read(job.run), (connection.store.name, experiment_id)
        mirrored = receipt is not None and (receipt.store, receipt.experiment_id) == here
        tags = {KEY_TAG: key, "lowtail.run": job.run.name, "verdict": job.metadata["verdict"]}
        params = {name: json.dumps(job.metadata[name]) for name in ("tau", "threshold")}
        source = receipt.run_ids[0] if receipt and mirrored else None
        name = job.metadata["policy"]
        found = [call("create_logged_model", experiment_id, name, source, tags, params)]
    model_id = str(found[0].model_id)
    if found[0].status != "READY":
        for file in files:
            call("log_model_artifact", model_id, str(file), size=file.stat().st_size)
        call("finalize_logged_model", model_id, "READY")
    return model_id


def _register(connection: Connection, name: str, model_id: str) -> str:
    """The URI of the version of `name` that is this model, added if there is none."""
    try:
        connection.call("create_registered_model", name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"models:/{model_id}"
    versions = connection.call("search_model_versions", f"name = '{name}'")
    found = next((each for each in versions if each.source == source), None)
    found = found or connection.call("create_model_version", name, source, model_id=model_id)
    return f"models:/{name}/{found.version}"


if __name__ == "__main__":
    main(Job.model_validate_json(sys.stdin.buffer.read()))
