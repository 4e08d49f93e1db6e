"""What is known about a finished stage, and the summary that the records add up to."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator

from lowtail.store.files import checksum, digest, plain

FORMAT = 2
"""The version of the run folder. A folder of format 1 is a valid one of format 2."""
SUMMARY_FORMAT = 1

STAGES = ("ingest", "fit", "plan", "coverage", "baselines", "evaluate", "report")
EXPLORE = "explore"
RECORDED = (*STAGES, EXPLORE)
"""Whatever leaves a record in a folder."""

PRIMARY, LOGGED = "rep-lcb", "logged"
"""The names of the planned policy and of current practice."""

DISTRIBUTIONS = "distributions.json"

_Plain = BeforeValidator(plain)
_Point = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class StageResult(BaseModel):
    """What a stage reports, beside the files that it writes.

    NumPy values are welcome. A non-finite number becomes None, or NaN within a curve.
    """

    model_config = ConfigDict(frozen=True)

    metrics: Annotated[dict[str, float | None], _Plain] = {}
    curves: Annotated[dict[str, list[_Point]], _Plain] = {}
    summary: Annotated[dict[str, Any], _Plain] = {}  # deep-merged into summary.json
    notes: list[str] = []
    policies: Annotated[dict[str, dict[str, float | str | None]], _Plain] = {}
    dataset_digest: str | None = None  # if None, that of the stages which this one reads


class OutputFile(BaseModel):
    """A file that a stage wrote."""

    path: str  # within the run folder, with forward slashes
    size: int
    checksum: str

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        strictest = PureWindowsPath(path)  # knows drives and both kinds of slash
        if strictest.anchor or not strictest.parts or ".." in strictest.parts:
            raise ValueError("must lie inside the run folder")
        return path

    @classmethod
    def describe(cls, file: Path, root: Path) -> OutputFile:
        path = file.relative_to(root).as_posix()
        return cls(path=path, size=file.stat().st_size, checksum=checksum(file))

    def is_intact(self, root: Path) -> bool:
        file = root / self.path
        return file.is_file() and self.describe(file, root) == self


class StageRecord(StageResult):
    """A finished stage: what went in, and what came out."""

    stage: str
    fingerprint: str
    params: Annotated[dict[str, Any], _Plain] = {}
    after: dict[str, str] = {}  # the `outputs` of each stage that this one read
    started: float = 0.0  # seconds since the epoch
    seconds: float = 0.0
    files: list[OutputFile] = []

    @property
    def outputs(self) -> str:
        """A checksum of everything that a later stage could read from this one."""
        return digest(self.model_dump(include={*StageResult.model_fields, "files"}))

    @property
    def entries(self) -> set[str]:
        """The names that this stage owns at the top of the run folder."""
        return {PurePosixPath(file.path).parts[0] for file in self.files}


def current(records: Iterable[StageRecord]) -> dict[str, StageRecord]:
    """In stage order, the records whose inputs are all still there and unchanged."""
    by_stage = {record.stage: record for record in records}
    kept: dict[str, StageRecord] = {}
    outputs: dict[str, str] = {}
    for stage in RECORDED:
        record = by_stage.get(stage)
        if record is not None and record.after.items() <= outputs.items():
            kept[stage], outputs[stage] = record, record.outputs
    return kept


def summarise(records: dict[str, StageRecord]) -> dict[str, Any]:
    """The contents of summary.json. Where fragments disagree, the later stage wins."""
    summary: dict[str, Any] = {"format": SUMMARY_FORMAT}
    for record in records.values():
        summary = _merge(summary, record.summary)
    return summary | {"seconds": {stage: record.seconds for stage, record in records.items()}}


def _merge(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {key: _merge(base.get(key), value) for key, value in update.items()}
