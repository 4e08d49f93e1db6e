"""Exact ranks and counts over sorted arrays that together need not fit in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from lowtail.core.transitions import Array
from lowtail.ingest.scratch import replacing

Run = Array | Path
"""A sorted array, or the file that holds it."""

_MAGNITUDE = np.int64(2**63 - 1)


def save_run(values: Array, path: Path) -> Path:
    with replacing(path) as file:
        np.save(file, values, allow_pickle=False)
    return path


def opened(run: Run) -> Array:
    return np.load(run, mmap_mode="r", allow_pickle=False) if isinstance(run, Path) else run


def at_ranks(runs: Sequence[Run], ranks: Array) -> Array:
    """The values that one sorted array of them all would hold at `ranks`, found by bisection."""
    if len(runs) == 1:
        return np.array(opened(runs[0])[ranks])
    ends = np.sort(np.concatenate([opened(run)[[0, -1]] for run in runs]))[[0, -1]]
    floats = ends.dtype.kind == "f"
    low, high = (np.full(len(ranks), end) for end in (_keys(ends) if floats else ends))
    while (low < high).any():
        middle = (low & high) + ((low ^ high) >> 1)
        values = _keys(middle).view(np.float64) if floats else middle
        enough = sum(np.searchsorted(opened(run), values, "right") for run in runs) > ranks
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
    return _keys(low).view(np.float64) + 0.0 if floats else low


def _keys(values: Array) -> Array:
    """The bits of floats as integers in the same order, and back."""
    bits = values.view(np.int64)
    return bits ^ ((bits >> 63) & _MAGNITUDE)


def by_range(runs: Sequence[Run]) -> Iterator[tuple[list[slice], Array]]:
    """Runs of 64-bit hashes, a range of values at a time: each run's slice, and the hashes."""
    bounds = np.array([(i << 64) // len(runs) for i in range(len(runs))], np.uint64)
    cuts = [np.append(np.searchsorted(hashes, bounds), len(hashes)) for hashes in map(opened, runs)]
    for starts, stops in pairwise(np.array(cuts).T):
        slices = list(map(slice, starts, stops))
        pairs = zip(runs, slices, strict=True)
        yield slices, np.concatenate([np.array(opened(run)[part]) for run, part in pairs])


def count_distinct(runs: Sequence[Run]) -> int:
    """Of runs of hashes, each without repeats."""
    return sum(len(np.unique(hashes)) for _, hashes in by_range(runs))
