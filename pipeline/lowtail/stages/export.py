"""Exporting a run's policy: an ONNX file, in a folder that is also an MLflow model."""

from __future__ import annotations

import json
import math
import re
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnx import ModelProto

from lowtail.adapters.mlflow_model import MANIFEST, ONNX_FILE, Job, Logged, publish
from lowtail.config.settings import Settings
from lowtail.errors import InputError, LowtailError
from lowtail.export.policy import build
from lowtail.planning.policy import Ensemble
from lowtail.stages.baselines import PEERS
from lowtail.stages.serving import Served, load_served
from lowtail.stages.workers import one_core_each
from lowtail.store.files import remove
from lowtail.store.run_reader import RunReader

FOLDER, DRAFT = "export", ".part-"
NOT_EVALUATED = "not evaluated"


@dataclass(frozen=True)
class Export:
    """An exported policy."""

    path: Path  # the folder, which is an MLflow model
    verdict: str  # the run's verdict on this policy, or "not evaluated"
    warning: str | None  # set unless the verdict is "better"
    model_uri: str | None  # in the MLflow store
    tracking_problem: str | None  # why it is not there

    @property
    def onnx(self) -> Path:
        return self.path / ONNX_FILE


def export_policy(
    path: Path, name: str, given: dict[str, Any], out: Path | None, register_as: str | None
) -> Export:
    run, asked = RunReader(path), Settings.merged(given).model_dump(include=set(given))
    out = out or path / FOLDER / "-".join([name, *(f"{k}={v:g}" for k, v in asked.items())])
    _refuse_early(run, name, out, register_as)
    served = load_served(path, name, given)
    facts = _facts(run, name, served, asked)
    with one_core_each():
        model = build(ensemble_of(served), served.schema, facts)
    logged = _write(model, run, out, register_as)
    if register_as and logged.problem:
        raise LowtailError(f"{register_as} was not registered. {logged.problem}")
    return Export(out, facts["verdict"], facts["warning"], *logged)


def ensemble_of(served: Served) -> Ensemble:
    ensemble = getattr(served.choose, "__self__", None)
    if not isinstance(ensemble, Ensemble):
        raise InputError("Only a planned policy can be exported.")
    return ensemble


def _refuse_early(run: RunReader, name: str, out: Path, register_as: str | None) -> None:
    instead = "Serve it with lowtail.load_policy."
    if name in PEERS:
        raise InputError(f"{name} is a d3rlpy baseline, which cannot be exported. {instead}")
    if run.require("fit").params.get("phi"):
        raise InputError(
            f"{run.path} was fitted on a φ of your own, which ONNX cannot hold. {instead}"
        )
    if register_as is not None and not re.fullmatch(r"[\w-]+", register_as):
        raise InputError(f"Cannot register {register_as!r}. Use letters, digits, - and _.")
    if out.exists() and not _may_hold_export(out):
        raise InputError(
            f"{out} is not an empty folder or an earlier export. Choose another --out."
        )


def _may_hold_export(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    names = {each.name for each in folder.iterdir() if not each.name.startswith(DRAFT)}
    return not names or (MANIFEST in names and b"lowtail" in (folder / MANIFEST).read_bytes())


def _facts(run: RunReader, name: str, served: Served, asked: dict[str, Any]) -> dict[str, Any]:
    """What the file says of itself. A verdict holds only for the threshold and τ that it judged."""
    summary, schema = run.summary, served.schema
    threshold = None if math.isinf(served.threshold) else schema.sign * served.threshold
    tau = asked.get("tau", summary["objective"]["tau"])
    entry = summary["policies"].get(name, {})
    judged = (tau, threshold) == (summary["objective"]["tau"], entry.get("threshold"))
    verdict = entry.get("verdict", NOT_EVALUATED) if judged else NOT_EVALUATED
    warning = None
    if verdict == NOT_EVALUATED:
        warning = (
            "This policy was not evaluated, so nothing shows that it is better than current "
            "practice. To judge it, finish a run with the same settings."
        )
    elif verdict != "better":
        warning = f'The verdict on {name} is "{verdict}", not "better". {entry["reason"]}'
    return {
        "lowtail": version("lowtail"),
        "policy": name,
        "verdict": verdict,
        "warning": warning,
        "tau": tau,
        "threshold": threshold,
        "gamma": served.objective.gamma,
        "horizon": served.objective.horizon,
        "sense": schema.sense,
        "dataset_digest": run.records["fit"].dataset_digest,
    }


def _write(model: ModelProto, run: RunReader, out: Path, register_as: str | None) -> Logged:
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for abandoned in out.glob(f"{DRAFT}*"):
            remove(abandoned)
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=out) as scratch:
            draft = Path(scratch, ONNX_FILE)
            draft.write_bytes(model.SerializeToString())
            paths = {"draft": draft, "folder": out, "run": run.path.resolve()}
            return publish(Job(**paths, metadata=metadata, register_as=register_as))
    except OSError as error:
        raise LowtailError(f"Could not write to {out}: {error.strerror}.") from error
