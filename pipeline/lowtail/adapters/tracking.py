"""Mirroring a run folder to MLflow, from a side process that never holds up the work."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

from lowtail.adapters.tracking_store import Receipt, Store
from lowtail.errors import InputError
from lowtail.store.run_reader import RunReader

SYNC, FINISH = b"s", b"f"
"""The requests that the side process reads. If its input closes, it stops at once."""


class Tracker:
    """Keeps MLflow up to date with a run folder. A failure is a `problem`, never an exception.

    with Tracker(path) as tracker:
        ...  # a stage
        tracker.sync()
    print(tracker.problem or tracker.link)
    """

    def __init__(self, run_path: str | os.PathLike[str]) -> None:
        self.run_path = Path(run_path).resolve()
        self.store = Store.from_environment()
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for the finished stages to be mirrored, unless the user has interrupted."""
        try:
            if kind is None or issubclass(kind, Exception):
                self._request(FINISH)
                if self._process is not None:
                    self._process.wait()
        finally:
            if self._process is not None:
                self._process.kill()
                self._collect(self._process)

    def sync(self) -> None:
        """Have the stages that are finished mirrored. Returns at once."""
        self._request(SYNC)

    @property
    def problem(self) -> str | None:
        """Why the record in MLflow is incomplete, as soon as that is known."""
        if self._process is not None and self._process.poll() is not None:
            self._collect(self._process)
        if self._failure is None:
            return None
        return (
            f"MLflow at {self.store.name} was not brought up to date: {self._failure}. "
            "The run folder is unharmed; repeat the command to complete the record."
        )

    @property
    def link(self) -> str | None:
        """The runs table. Unless `store.is_server`, it answers while `lowtail ui` is running."""
        receipt = Receipt.read(self.run_path)
        if receipt is None or receipt.store != self.store.name or self.problem:
            return None
        return self.store.link(receipt.experiment_id)

    def _request(self, request: bytes) -> None:
        if self._process is None and self._failure is None and self._has_news():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lowtail.adapters.mirror", str(self.run_path)],
                env=self.store.environment() | {"OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
        if self._process is not None and self._process.stdin is not None:
            with suppress(OSError):  # it has stopped, and its output says why
                self._process.stdin.write(request)

    def _has_news(self) -> bool:
        try:
            run = RunReader(self.run_path)
        except InputError:  # not a run folder yet
            return False
        receipt = Receipt.read(self.run_path)
        return bool(run.records) and not (receipt and receipt.holds(run, self.store))

    def _collect(self, process: subprocess.Popen[bytes]) -> None:
        """Read the last words of the side process, which has ended."""
        said, _ = process.communicate()
        self._process = None
        if process.returncode:
            self._failure = said.decode() or f"its process ended with status {process.returncode}"
