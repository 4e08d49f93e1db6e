"""Earlier rows as part of the state."""

from __future__ import annotations

import polars as pl

from lowtail.core.schema import Feature, Schema
from lowtail.core.transitions import Array
from lowtail.ingest.cells import blanked


def with_history(schema: Schema, history: int) -> Schema:
    """`schema` with the state, action and reward of `history` earlier steps as features."""
    action = " + ".join(schema.action_columns)
    row = (
        *schema.features,
        Feature(name=action, column=action, kind="text", categories=tuple(schema.action_names)),
        Feature(name=schema.reward_name, column=schema.reward_name),
    )
    features = list(schema.features)
    for lag in range(1, history + 1):
        for feature in row:
            name = f"{feature.name}[t-{lag}]"
            while any(name == other.name for other in features[-len(row) :]):
                name += "'"  # the action or the reward is a state column too
            fresh = {"name": name, "column": name, "path": (), "member": None, "lag": lag}
            features.append(feature.model_copy(update=fresh))
    return schema.model_copy(update={"features": tuple(features), "history": history})


def earlier(row: list[pl.Series], steps: Array, lags: range) -> list[pl.Series]:
    """The columns of `row` at each lag, empty before an episode's start."""
    return [blanked(cells.shift(lag), pl.Series(steps < lag)) for lag in lags for cells in row]
