"""Rows that await a decision, with each one's step and reward so far."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest import episodes as ep
from lowtail.ingest.actions import require_actions
from lowtail.ingest.allowed import read_allowed
from lowtail.ingest.cells import as_ids, as_numbers
from lowtail.ingest.dataset import as_matrix
from lowtail.ingest.features import encode_table
from lowtail.ingest.history import earlier
from lowtail.ingest.parts import PartReader
from lowtail.ingest.rewards import read_rewards
from lowtail.ingest.roles import NO_COLUMN, SYNONYMS, Roles, find_roles
from lowtail.ingest.sources import read_table
from lowtail.ingest.table import PLACE, Table


@dataclass(frozen=True)
class Rows:
    """Everything is in the order of the user's rows."""

    table: pl.DataFrame
    states: Array  # [n, F]
    steps: Array  # [n] int64
    reward_so_far: Array  # [n] float64, discounted, in the user's sign
    allowed: Array | None  # [n, A] bool


def read_rows(source: object, settings: IngestSettings, schema: Schema, gamma: float) -> Rows:
    """Rows that carry `step` and `reward_so_far`, or that are episodes from their start."""
    table = read_table(source, settings)
    so_far = table.find("reward_so_far") or table.find(f"{schema.sense}_so_far")
    if so_far and (step := table.find("step")):
        states = encode_table(table, schema.features)
        steps, sums = _filled(table, step), _filled(table, so_far)
        problem = "{} is not a step. Steps are whole numbers that count from 0."
        table.refuse((steps < 0) | (steps % 1 != 0) | (steps > 2**53), table[step], problem)
    elif schema.one_step:
        states = encode_table(table, schema.features)
        steps, sums = np.zeros(len(table)), np.zeros(len(table))
    elif so_far:
        raise InputError(f"{table.name} has '{so_far}', and so needs a 'step' column, from 0.")
    else:
        states, steps, sums = _from_episodes(table, schema, gamma)
    allowed = _allowed(table, settings, schema)
    written = read_table(source, settings, as_written=True) if table.notes else table
    shown = pl.DataFrame([written[column] for column in written.columns])
    return Rows(shown, states, steps.astype(np.int64), sums, allowed)


def _filled(table: Table, column: str) -> Array:
    numbers = as_numbers(table, table[column])
    table.refuse(numbers.is_null(), table[column], "{} is never taken to be 0. Fill it in.")
    return numbers.cast(pl.Float64).to_numpy(writable=True)


def _allowed(table: Table, settings: IngestSettings, schema: Schema) -> Array | None:
    if settings.allowed == NO_COLUMN:
        return None
    if settings.allowed:
        column: str | None = table.require(settings.allowed, "the allowed actions")
    else:
        found = (table.find(name) for name in SYNONYMS["allowed"])
        column = next((c for c in found if c and c not in schema.state_columns), None)
    return read_allowed(table, schema, table[column]) if column else None


def _from_episodes(table: Table, schema: Schema, gamma: float) -> tuple[Array, Array, Array]:
    roles = _episode_roles(table, schema)
    table = table.having(table.frame.with_row_index(PLACE))
    ids = as_ids(table, roles.episode or "episode", "episode")
    table = ep.sort_rows(ep.with_episodes(table, ids), roles)
    episodes = ep.find_episodes(table, roles, ep.Layout())
    if schema.latest_start is not None and roles.step:
        order = table[ep.ORDER].to_numpy()
        table.refuse(
            np.where(episodes.first, order > schema.latest_start, np.diff(order, prepend=0) > 1),
            table[roles.step],
            "before {}, the episode's earlier rows are missing. Add them, or give "
            "every row the columns 'step' and 'reward_so_far'.",
        )
    steps, past = episodes.steps, ~episodes.last
    states = encode_table(table, schema.present_features)
    rewards, actions = np.zeros(len(table)), np.zeros(len(table))
    if past.any():
        named = IngestSettings.model_validate({schema.sense: schema.reward_name})
        rewards = read_rewards(table, find_roles(table, named), past).fill_null(0).to_numpy()
    if past.any() and schema.history:
        labels = [PartReader(table).read(part) for part in schema.action_parts]
        actions = require_actions(table, schema, labels, past).astype(float)
    if schema.history:
        row = [pl.Series(values) for values in (*states.T, actions, rewards)]
        states = np.hstack([states, as_matrix(earlier(row, steps, range(1, schema.history + 1)))])
    earned = pl.DataFrame({"episode": table[ep.EPISODE], "reward": rewards * gamma**steps})
    sums = earned.select(pl.col("reward").cum_sum().shift(fill_value=0).over("episode"))
    back = np.argsort(table[PLACE].to_numpy())
    return states[back], steps[back], sums.to_series().to_numpy()[back]


def _episode_roles(table: Table, schema: Schema) -> Roles:
    episode, step = schema.episode_column or "episode", schema.step_column
    if not table.find(episode) or (step and not table.find(step)):
        keys = f"'{episode}'" + (f" and '{step}'" if step else "")
        raise InputError(
            f"{table.name}: the policy needs each row's step and {schema.sense} so far, and never "
            "takes them to be 0. Add the columns 'step' (from 0) and 'reward_so_far', or give "
            f"each episode from its start, with {keys} and the earlier rows' {schema.sense}s."
        )
    return Roles(episode=table.find(episode), step=table.find(step or "step"))
