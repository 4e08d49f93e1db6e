"""Running stages into a folder, each whole or not at all.

A stage works in a staging folder, where its record and the next summary are also written. What
follows takes only renames and deletions, so a full disk cannot interrupt it. While a stage's files
are being moved in or out, its record sits in the pending folder; whoever next opens the run
deletes the files of every pending record. So a kill leaves each stage finished or absent.
"""

from __future__ import annotations

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lowtail.errors import InputError, LowtailError
from lowtail.store.files import digest, flush, remove, write_json
from lowtail.store.records import (
    FORMAT,
    RECORDED,
    STAGES,
    OutputFile,
    StageRecord,
    StageResult,
    current,
    summarise,
)
from lowtail.store.run_reader import (
    MARKER,
    PRIVATE,
    RECORDS,
    SETTINGS,
    SUMMARY,
    Marker,
    RunReader,
    read_marker,
    read_record,
)

__all__ = ["STAGES", "RunFolder", "RunReader", "StageRecord", "StageResult"]

Work = Callable[[Path], StageResult]
"""Fills an empty folder with a stage's files."""

_STAGING = f"{PRIVATE}/staging"
_PENDING = f"{PRIVATE}/pending"


class RunFolder(RunReader):
    """A run folder that this process alone may change. Get one from `open`."""

    @classmethod
    @contextmanager
    def open(cls, path: str | os.PathLike[str], create: bool = False) -> Iterator[RunFolder]:
        """Lock a run folder. With `create`, a missing or empty folder becomes one."""
        path = Path(path)
        lock = FileLock(path / PRIVATE / "lock", blocking=False)
        try:
            with _explained(f"Could not open {path}", InputError):
                _claim(path, create, lock)
                run = cls(path)
                run._recover()
            yield run
        finally:
            lock.release()

    @staticmethod
    def read(path: str | os.PathLike[str]) -> RunReader:
        """The finished stages of a run, with no lock."""
        return RunReader(path)

    def save_settings(self, settings: dict[str, Any]) -> None:
        with _explained(f"Could not save the settings in {self.path}"):
            write_json(self.path / SETTINGS, settings)

    def execute(
        self, stage: str, *, after: Sequence[str], params: dict[str, Any], work: Work
    ) -> tuple[StageRecord, bool]:
        """Run a stage unless it is up to date. Gives its record, and whether it was skipped."""
        if not set(after) <= set(RECORDED[: RECORDED.index(stage)]):
            raise ValueError(f"{stage} can only follow earlier stages, not {after}.")
        inputs = {name: self.require(name).outputs for name in after}
        fingerprint = digest([stage, version("lowtail"), params, inputs])
        old = self.records.get(stage)
        if old and old.fingerprint == fingerprint and not self.damaged_file(stage):
            return old, True
        draft = StageRecord(stage=stage, fingerprint=fingerprint, params=params, after=inputs)
        with _explained(f"The {stage} stage could not finish in {self.path}"):
            try:
                record = self._prepare(draft, work)
                self._commit(record)
            finally:
                remove(self.path / _STAGING)
        return record, False

    def adopt(self, other: RunReader, stages: Sequence[str]) -> None:
        """Copy those of `stages` that this run lacks from another run, so that they are skipped."""
        for stage in (stage for stage in stages if stage not in self.records):
            record, staging = other.require(stage), self.path / _STAGING
            if stage not in current([*self.records.values(), record]):
                return
            with _explained(f"Could not copy the {stage} stage to {self.path}"):
                try:
                    (staging / "files").mkdir(parents=True)
                    for file in record.files:
                        (staging / "files" / file.path).parent.mkdir(parents=True, exist_ok=True)
                        flush(
                            shutil.copyfile(other.path / file.path, staging / "files" / file.path)
                        )
                    self._commit(record)
                finally:
                    remove(staging)

    def drop(self, stage: str) -> None:
        """Remove a stage, if it is there, and every stage that read it."""
        if stage in self.records:
            with _explained(f"Could not remove the {stage} stage from {self.path}"):
                self._keep_only(current(r for r in self.records.values() if r.stage != stage))
                write_json(self.path / SUMMARY, self.summary)

    def _prepare(self, draft: StageRecord, work: Work) -> StageRecord:
        """Do the work in the staging folder, and complete the record."""
        folder = self.path / _STAGING / "files"
        folder.mkdir(parents=True)
        started, clock = time.time(), time.perf_counter()
        result = work(folder)
        written = sorted(file for file in folder.rglob("*") if file.is_file())
        for file in written:
            flush(file)
        digests = [result.dataset_digest, *(self.records[s].dataset_digest for s in draft.after)]
        outcome = {
            "dataset_digest": next(filter(None, digests), None),
            "files": [OutputFile.describe(file, folder) for file in written],
            "started": started,
            "seconds": round(time.perf_counter() - clock, 3),
        }
        return StageRecord.model_validate(dict(draft) | dict(result) | outcome)

    def _commit(self, record: StageRecord) -> None:
        """Put a prepared stage in place of the old one, and drop the stages that it outdates."""
        staging, pending = self.path / _STAGING, self.path / _PENDING / "new.json"
        records = current((self.records | {record.stage: record}).values())
        others = {stage: other for stage, other in records.items() if other is not record}
        taken = {PRIVATE, RECORDS, SETTINGS, SUMMARY}.union(*(r.entries for r in others.values()))
        if clashes := record.entries & taken:
            raise ValueError(f"The {record.stage} stage may not write {sorted(clashes)}.")
        write_json(staging / pending.name, record)
        write_json(staging / SUMMARY, summarise(records))

        self._keep_only(others)
        (staging / pending.name).replace(pending)
        for name in record.entries:
            remove(self.path / name)
            (staging / "files" / name).replace(self.path / name)
        pending.replace(self.record_path(record.stage))
        (staging / SUMMARY).replace(self.path / SUMMARY)
        self.records = records
        self._verified.add(record.stage)

    def _keep_only(self, records: dict[str, StageRecord]) -> None:
        """Delete every other stage, latest first, and the summary if it quoted one."""
        for stage in reversed(RECORDED):
            file = self.record_path(stage)
            if stage not in records and file.exists():
                remove(self.path / SUMMARY)
                file.replace(self.path / _PENDING / file.name)
        self.records = records
        for file in list((self.path / _PENDING).iterdir()):
            record = read_record(file)
            for name in record.entries if record else ():
                remove(self.path / name)
            file.unlink()

    def _recover(self) -> None:
        """Clear away whatever an interrupted run left."""
        for folder in (RECORDS, _PENDING):
            (self.path / folder).mkdir(exist_ok=True)
        remove(self.path / _STAGING)
        self._keep_only(self.records)
        if self.records:
            write_json(self.path / SUMMARY, self.summary)


def _claim(path: Path, create: bool, lock: FileLock) -> None:
    """Take the lock of a run folder, touching nothing in a folder that is not ours."""
    if not create or (path / MARKER).exists():
        read_marker(path)
    elif (
        path.exists() and (path.is_file() or any(path.iterdir())) and not (path / PRIVATE).is_dir()
    ):
        raise InputError(
            f"{path} is not a lowtail run folder, and is not empty. "
            "Choose a new or empty folder with --out."
        )
    (path / PRIVATE).mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another lowtail command is using {path}. Wait for it, or choose another folder."
        ) from None
    if not (path / MARKER).exists():
        write_json(path / MARKER, Marker(format=FORMAT, id=uuid.uuid4().hex))
    elif (marker := read_marker(path)).format < FORMAT:
        write_json(path / MARKER, Marker(format=FORMAT, id=marker.id))


@contextmanager
def _explained(failure: str, kind: type[LowtailError] = LowtailError) -> Iterator[None]:
    """Turn a refusal by the file system into one message."""
    try:
        yield
    except OSError as error:
        raise kind(
            f"{failure}: {error}. Finished stages are kept; fix that, and run the command again."
        ) from error
