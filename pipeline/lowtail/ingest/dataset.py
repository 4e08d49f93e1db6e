"""The ingested logs as tables, and a table as `Transitions`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array, Transitions

STATE, NEXT, COMPARE = "state:", "next:", "compare:"
"""Prefixes of the table's columns. docs/dataset-format.md describes them all."""

GROUP_INDEX = "group_index"


def part_path(folder: Path, index: int) -> Path:
    return folder / f"part-{index:05d}.parquet"


@dataclass(frozen=True)
class PartRecord:
    rows: int
    episodes: int
    digest: str


@dataclass(frozen=True)
class Ingested:
    """Logs that were understood and written as parts, and an account of how."""

    schema: Schema
    objective: Objective
    loose: bool
    summary: dict[str, Any]
    notes: list[str]
    parts: list[PartRecord]
    groups: int


def as_floats(columns: list[pl.Series]) -> pl.DataFrame:
    """Encoded or labelled columns, with each category as its index."""
    return pl.DataFrame(
        [
            (cells if cells.dtype.is_float() else cells.to_physical())
            .cast(pl.Float64)
            .alias(str(i))
            for i, cells in enumerate(columns)
        ]
    )


def as_matrix(columns: list[pl.Series]) -> Array:
    """[N, F] floats, NaN where empty."""
    return as_floats(columns).to_numpy(order="c", writable=True)


def state_matrix(table: pl.DataFrame, schema: Schema, prefix: str = STATE) -> Array:
    return as_matrix([table[prefix + feature.name] for feature in schema.features])


def to_transitions(
    table: pl.DataFrame, schema: Schema, loose: bool, first_episode: int = 0
) -> Transitions:
    """`table` is a whole dataset, or a part that has `first_episode` episodes before it."""

    def array(column: str) -> Array:
        return table[column].to_numpy(writable=True)

    steps = array("step")
    episodes = first_episode + np.cumsum(steps == 0) - 1
    allowed = next_allowed = None
    if "allowed" in table.columns:
        allowed = array("allowed")
        next_allowed = np.roll(allowed, -1, axis=0) | np.roll(steps == 0, -1)[:, None]
    groups = episodes
    if GROUP_INDEX in table.columns:
        groups = array(GROUP_INDEX)
    elif "group" in table.columns:
        groups = table["group"].rank("dense").cast(pl.Int64).to_numpy() - 1
    return Transitions(
        states=state_matrix(table, schema),
        actions=array("action_index"),
        rewards=schema.sign * array("reward") + 0.0,  # no negative zeros
        next_states=state_matrix(table, schema, NEXT),
        has_next=array("has_next"),
        terminated=array("terminated"),
        episodes=episodes,
        steps=steps,
        groups=groups,
        categories=schema.category_counts,
        action_count=len(schema.combinations),
        loose=loose,
        propensities=array("propensity") if "propensity" in table.columns else None,
        allowed=allowed,
        next_allowed=next_allowed,
    )
