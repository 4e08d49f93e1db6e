"""Using every core: one thread for each independent job, and one core for each thread.

The tensors here are too small to share between cores, and a fixed number of cores for each
operation keeps the results the same on machines of any size.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch

from lowtail.errors import InputError

Job = TypeVar("Job")
Done = TypeVar("Done")
MOST_WORKERS = 4
SMALL_PROCESS = 1_000_000  # kB


def checked_device(device: str) -> str:
    if device != "cpu" and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU. Use --device cpu.")
    return device


@contextmanager
def one_core_each() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_threads(work: Callable[[Job], Done], jobs: Iterable[Job]) -> Iterator[Done]:
    """`work` for each job, in order. A result that has been taken is not kept."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    pool = ThreadPoolExecutor(min(MOST_WORKERS, cores or 1), initializer=_one_core)
    try:
        yield from pool.map(partial(_tidily, work), jobs)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def on_one_core(work: Callable[[Job], Done], job: Job) -> Done:
    """One job, with the same arithmetic as `in_threads` gives it."""
    [done] = in_threads(work, [job])
    return done


def _tidily(work: Callable[[Job], Done], job: Job) -> Done:
    done = work(job)
    release_memory()
    return done


def release_memory() -> None:
    """glibc keeps what a thread has freed for that thread, which doubles the memory in use.

    Pages are slow to come by again, so a small process keeps them.
    """
    if sys.platform == "linux":
        from resource import RUSAGE_SELF, getrusage

        if getrusage(RUSAGE_SELF).ru_maxrss > SMALL_PROCESS:
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _one_core() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # tiny probabilities would otherwise slow every product
