"""Small logs for the ingest tests, and short ways to read them."""

from __future__ import annotations

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.ingest import Dataset, read_logs


def read(source: object, **settings: object) -> Dataset:
    return read_logs(source, IngestSettings(**settings))


def said(dataset: Dataset) -> str:
    return "\n".join(dataset.notes)


def plain(**changes: object) -> pl.DataFrame:
    """Episodes of 2 and 3 steps. A change of None drops the column."""
    columns = {
        "episode": [0, 0, 1, 1, 1],
        "step": [0, 1, 0, 1, 2],
        "x": [0.5, 1.5, 2.5, 3.5, 4.5],
        "action": [0, 1, 1, 0, 1],
        "reward": [1.0, 2.0, 3.0, 4.0, 5.0],
    } | changes
    return pl.DataFrame({k: v for k, v in columns.items() if v is not None}, strict=False)


def business(episodes: int = 6, seed: int = 0) -> pl.DataFrame:
    """Ragged episodes with padded ids, text, decimals, counts, flags and empty cells."""
    rng = np.random.default_rng(seed)
    rows = [
        {
            "episode": f"{episode:03d}",
            "step": step,
            "segment": ["retail", "small firm", "café"][episode % 3],
            "balance": None if (episode, step) == (1, 1) else round(rng.uniform(9, 4000), 2),
            "tickets": int(rng.integers(5)),
            "active": bool(rng.integers(2)),
            "action": ["low", "high", "none"][rng.integers(3)],
            "reward": round(rng.normal(0, 900), 2),
            "done": step == 2 and episode % 2 == 0,
        }
        for episode in range(episodes)
        for step in range(3 + episode % 2)
    ]
    return pl.DataFrame(rows)


def assert_same(one: Dataset, other: Dataset) -> None:
    assert one.schema == other.schema
    assert one.objective == other.objective
    assert one.table.schema == other.table.schema
    assert one.table.equals(other.table)
