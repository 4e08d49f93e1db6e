"""Making an ONNX policy an MLflow model, and logging it. MLflow runs in a side process."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from lowtail.adapters.tracking_store import Store
from lowtail.errors import LowtailError

ONNX_FILE, MANIFEST = "policy.onnx", "MLmodel"


class Job(BaseModel):
    """What to publish."""

    draft: Path  # the ONNX file, alone in a scratch folder within `folder`
    folder: Path
    run: Path
    metadata: dict[str, Any]
    register_as: str | None


class Logged(NamedTuple):
    """The model's URI in the store, or else why it is not there."""

    uri: str | None
    problem: str | None


def publish(job: Job) -> Logged:
    """Move the model's files into their folder, and only then talk to the store."""
    store = Store.from_environment()
    done = subprocess.run(
        [sys.executable, "-P", "-m", "lowtail.adapters.mlflow_model_writer"],
        input=job.model_dump_json().encode(),
        env=store.environment() | {"MLFLOW_UV_AUTO_DETECT": "false"},  # or it copies a uv.lock
        capture_output=True,
        check=False,
    )
    said = done.stdout.decode(errors="replace")
    if not done.returncode:
        return Logged(said, None)
    reason = said or f"its process ended with status {done.returncode}"
    if job.draft.exists():
        raise LowtailError(f"Could not write the MLflow model in {job.folder}: {reason}.")
    return Logged(
        None,
        f"MLflow at {store.name} was not brought up to date: {reason}. "
        f"The files in {job.folder} are complete; repeat the command to complete the record.",
    )
