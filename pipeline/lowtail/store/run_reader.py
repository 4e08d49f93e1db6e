"""Reading a run folder, with no lock and no writes."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lowtail.errors import InputError
from lowtail.store.records import EXPLORE, FORMAT, RECORDED, STAGES, StageRecord, current, summarise

PRIVATE = ".lowtail"
"""The folder of bookkeeping that also marks a run folder as ours."""

MARKER = f"{PRIVATE}/run.json"
RECORDS = "stages"
SETTINGS = "settings.json"
SUMMARY = "summary.json"


class Marker(BaseModel):
    """The format of a run folder, and a random name that tells it from any other."""

    format: int
    id: str = ""


class RunReader:
    """The finished stages of a run, as they were when the reader was made."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.id = read_marker(self.path).id
        found = (read_record(self.record_path(stage)) for stage in RECORDED)
        self.records = current(record for record in found if record is not None)
        self._verified: set[str] = set()

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        return summarise(self.records)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings last used, or none."""
        file = self.path / SETTINGS
        if not file.exists():
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged ({error}). Delete it, and run again.") from None

    def require(self, stage: str) -> StageRecord:
        """The record of a finished stage, once its files have been checked against it."""
        folder = shlex.quote(str(self.path))
        command = f"lowtail {stage} {'LOGS --out ' if stage == STAGES[0] else ''}{folder}"
        if self.records.keys() == {EXPLORE}:
            raise InputError(f"{self.path} is an exploration. First run: lowtail run {folder}/logs")
        if stage not in self.records:
            raise InputError(f"{self.path} has no finished {stage} stage. Run: {command}")
        if damaged := self.damaged_file(stage):
            raise InputError(f"{damaged} is missing or damaged. To write it again, run: {command}")
        return self.records[stage]

    def damaged_file(self, stage: str) -> Path | None:
        """The first file of a finished stage that is not as the stage wrote it."""
        if stage not in self._verified:
            for file in self.records[stage].files:
                if not file.is_intact(self.path):
                    return self.path / file.path
            self._verified.add(stage)
        return None

    def record_path(self, stage: str) -> Path:
        return self.path / RECORDS / f"{stage}.json"


def read_marker(path: Path) -> Marker:
    """The marker of a run folder that this version can read."""
    if not (path / MARKER).is_file():
        raise InputError(
            f"{path} is not a lowtail run folder. "
            f"To make one, run: lowtail run LOGS --out {shlex.quote(str(path))}"
        )
    try:
        marker = Marker.model_validate_json((path / MARKER).read_bytes())
    except ValidationError:
        raise InputError(f"{path / MARKER} is damaged. Delete it, and run again.") from None
    if marker.format > FORMAT:
        raise InputError(
            f"{path} has format {marker.format}, and this lowtail reads up to {FORMAT}. "
            "Upgrade lowtail, or choose another folder."
        )
    return marker


def read_record(file: Path) -> StageRecord | None:
    """A stage's record. One that is missing or unreadable means that the stage has not finished."""
    try:
        return StageRecord.model_validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
