"""Exporting a policy, to serve it without lowtail."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lowtail.api import Location, given
from lowtail.config.settings import Settings
from lowtail.stages.export import Export, export_policy


def export(
    run: Location,
    out: Location | None = None,
    name: str = "rep-lcb",
    *,
    register: str | None = None,
    **settings: Any,
) -> Export:
    """Write a policy as ONNX and as an MLflow model, and log that model.

    `name`, `tau` and `min_mean` pick the policy as in `load_policy`. `out` defaults to a folder
    under RUN/export/. `register` also makes the model a version of the registered one of that name.
    """
    settings = given(settings)
    Settings.merged(settings)  # refuses a misspelt keyword
    aim = {key: settings[key] for key in ("tau", "min_mean") if settings.get(key) is not None}
    return export_policy(Path(run), name, aim, None if out is None else Path(out), register)
