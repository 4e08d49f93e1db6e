"""Which part of the dataset an episode belongs to."""

from __future__ import annotations

import numpy as np
import polars as pl

from lowtail.core.transitions import Array

PART_ROWS = 200_000
"""About how many rows a part holds."""


def count_for(rows: int) -> int:
    return max(1, -(-rows // PART_ROWS))


def of_ids(ids: pl.Series, count: int) -> Array:
    """The bucket of each episode id: as good as random, and the same in any order of the rows."""
    keys = ids.to_numpy().astype(np.uint64) if ids.dtype == pl.Int64 else ids.hash(0).to_numpy()
    return of_keys(keys, count)


def of_keys(keys: Array, count: int) -> Array:
    return (_mixed(keys) % np.uint64(count)).astype(np.int64)


def _mixed(keys: Array) -> Array:
    """SplitMix64's output function, so that ids in a regular pattern fall in no pattern."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
