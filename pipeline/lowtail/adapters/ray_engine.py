"""Jobs as Ray tasks. Ray places them, and repeats those whose worker dies."""

from __future__ import annotations

import os
import pickle
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from lowtail.adapters.ray_cluster import connected, cores
from lowtail.errors import InputError, LowtailError

Job = TypeVar("Job")
Done = TypeVar("Done")
RETRIES = 3
AHEAD = 2
"""Tasks under way or waiting to be read, for each core of the cluster."""


def packed(value: object) -> bytes:
    """For the wire only. Left to Ray, arrays would arrive read-only, which torch cannot honour."""
    return connected().cloudpickle.dumps(value)


@dataclass(frozen=True)
class Parcel:
    """A function, with what a worker needs to read paths and imports as this process does."""

    function: bytes
    folder: Path
    directory: Path
    imports: tuple[str, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], folder: Path) -> Parcel:
        return cls(packed(function), folder, Path.cwd(), tuple(sys.path))

    def opened(self) -> Callable[..., Any]:
        with suppress(OSError):  # absolute paths need no directory
            os.chdir(self.directory)
        if not self.folder.is_dir():
            raise InputError(
                f"The Ray worker on {socket.gethostname()} cannot see {self.folder}. Keep the logs "
                "and the run folder on storage that every worker mounts at the same path."
            )
        sys.path += [entry for entry in self.imports if entry not in sys.path]
        return pickle.loads(self.function)


def in_tasks(folder: Path, work: Callable[[Job], Done], jobs: Iterable[Job]) -> Iterator[Done]:
    """`work` for each job, in order, on workers that see `folder`. A job may run more than once."""
    ray, running = connected(), deque[Any]()
    task = ray.remote(num_cpus=1, max_retries=RETRIES)(_perform)
    with explained():
        parcel = [ray.put(Parcel.of(work, folder))]  # in a list, it arrives as a reference
        try:
            for job in jobs:
                running.append(task.remote(parcel, packed(job)))
                if len(running) >= AHEAD * cores():
                    yield pickle.loads(ray.get(running.popleft()))
            while running:
                yield pickle.loads(ray.get(running.popleft()))
        finally:
            _abandon(ray, list(running))


def _perform(parcel: list[Any], job: bytes) -> bytes:
    return packed(_opened(parcel[0])(pickle.loads(job)))


@lru_cache(1)
def _opened(parcel: Any) -> Callable[..., Any]:
    """A worker keeps the function, and so what it has loaded, for the jobs that follow."""
    return connected().get(parcel).opened()


def _abandon(ray: Any, tasks: list[Any]) -> None:
    """Stop tasks, so that none writes to the folder after its stage has failed."""
    for task in tasks:
        ray.cancel(task, force=True)
    if tasks:
        ray.wait(tasks, num_returns=len(tasks), timeout=10, fetch_local=False)


@contextmanager
def explained() -> Iterator[None]:
    """Raise a job's error as if the job had run here, and a failure of Ray's as one message."""
    errors = connected().exceptions
    try:
        yield
    except errors.RayTaskError as error:
        raise error.cause from error
    except errors.RayError as error:
        raise failure(error) from error


def failure(error: BaseException) -> LowtailError:
    return LowtailError(
        f"Ray could not finish the work: {str(error).strip()}\n"
        "Finished stages are kept; run the command again."
    )
