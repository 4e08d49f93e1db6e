"""Episodes as an ordinary log, and the rows of it that the fit is given."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl

from lowtail.core.schema import ActionPart, Feature, Label, Schema
from lowtail.core.transitions import Array, Transitions
from lowtail.errors import InputError
from lowtail.ingest.encoding import encode_actions, encode_states
from lowtail.sim.task import Columns

NEXT, PROPENSITY = "next_", "propensity"
ROLES = ("episode", "step", "action", "reward", "terminated", "truncated", PROPENSITY)
COVERING = "in_d"


def log_rows(seen: Columns, following: Columns, **roles: object) -> pl.DataFrame:
    """One row a decision. `roles` gives each of `ROLES`."""
    if clash := seen.keys() & {*ROLES, COVERING}:
        raise InputError(f"The observations have a key named {clash.pop()}. Rename it.")
    first = {name: roles.pop(name) for name in ROLES[:2]}
    frame = pl.DataFrame(first | seen | roles | {NEXT + k: v for k, v in following.items()})
    return frame.with_columns(
        pl.selectors.string().exclude("action").replace("", None),
        pl.selectors.float().fill_nan(None),
    )


def state_names(log: pl.DataFrame) -> list[str]:
    return log.columns[2 : log.columns.index("action")]


def kept(log: pl.DataFrame, *, whole: bool = False) -> pl.DataFrame:
    """D and D′: the rows of the two uniform actions. Those of D are marked. `whole` is all D."""
    if whole:
        return log.with_columns(pl.lit(True).alias(COVERING))
    uniform = log.filter(pl.col(PROPENSITY) < 1)
    return uniform.with_columns(pl.col("episode").is_first_distinct().alias(COVERING))


def schema_of(log: pl.DataFrame, labels: Sequence[Label]) -> Schema:
    def feature(name: str) -> Feature:
        if log[name].dtype != pl.String:
            return Feature(name=name, column=name)
        found = pl.concat([log[name], log[NEXT + name]]).drop_nulls().unique().sort()
        return Feature(name=name, column=name, kind="text", categories=tuple(found))

    return Schema(
        features=tuple(map(feature, state_names(log))),
        action_parts=(ActionPart(name="action", column="action", labels=tuple(labels)),),
        combinations=tuple((index,) for index in range(len(labels))),
        episode_column="episode",
        step_column="step",
    )


def transitions(log: pl.DataFrame, schema: Schema) -> Transitions:
    """Rows keep their steps, though they need not make up whole episodes."""

    def array(name: str) -> Array:
        return log[name].to_numpy(writable=True)

    names = state_names(log)
    following = encode_states(schema, log.select(pl.col(NEXT + k).alias(k) for k in names))
    return Transitions(
        states=encode_states(schema, log.select(names)),
        actions=encode_actions(schema, log.select("action")),
        rewards=array("reward"),
        next_states=following,
        has_next=~array("terminated") & ~(array("truncated") & np.isnan(following).all(1)),
        terminated=array("terminated"),
        episodes=array("episode"),
        steps=array("step"),
        groups=array("episode"),
        categories=schema.category_counts,
        action_count=len(schema.combinations),
    )
