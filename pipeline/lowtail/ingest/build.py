"""From whole episodes of the user's rows to rows of the dataset."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.objective import Objective
from lowtail.core.schema import Feature, Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest import episodes as ep
from lowtail.ingest.actions import action_values, learn_actions, require_actions
from lowtail.ingest.allowed import read_allowed
from lowtail.ingest.boundaries import chained_rows, find_starts
from lowtail.ingest.cells import as_ids, as_numbers, blanked, refuse_formula_errors
from lowtail.ingest.dataset import COMPARE, NEXT, STATE
from lowtail.ingest.features import encode_feature, learn_feature
from lowtail.ingest.history import earlier, with_history
from lowtail.ingest.parts import PartReader, find_parts, refuse_width, unpacked
from lowtail.ingest.rewards import read_rewards
from lowtail.ingest.roles import Roles
from lowtail.ingest.table import Table


@dataclass(frozen=True)
class Reading:
    """What was learnt from all the logs. Every share of them arrives at the same."""

    schema: Schema
    objective: Objective
    notes: list[str]


def name_episodes(
    table: Table, roles: Roles, settings: IngestSettings, frozen: Schema | None = None
) -> tuple[ep.Layout, pl.Series]:
    """The episode of each row, in the files' order.

    Where no column names them they count from 0, and -1 goes on from the share before.
    """
    refuse_formula_errors(table, roles.used)
    if roles.episode:
        return ep.Layout(), as_ids(table, roles.episode, "episode")
    terminated, truncated = ep.end_flags(table, roles)
    chained = None
    if roles.next_state:
        chained = chained_rows(table, *_read_states(table, roles, terminated, frozen)[1:])
    layout, first = find_starts(table, roles, settings, terminated | truncated, chained)
    return layout, pl.Series(np.cumsum(first) - 1)


def build(
    table: Table,
    roles: Roles,
    settings: IngestSettings,
    layout: ep.Layout,
    frozen: Schema | None = None,
) -> tuple[pl.DataFrame, Reading]:
    """The dataset's rows, with categories still as indices, from a table that has EPISODE."""
    table = ep.sort_rows(table, roles)
    flags = ep.end_flags(table, roles)
    rewards = read_rewards(table, roles)
    features, states, logged_next = _read_states(table, roles, flags[0], frozen)
    episodes = ep.find_episodes(table, roles, layout)
    ep.refuse_hidden_order(table, roles, settings, episodes.first)
    objective = ep.resolve_objective(settings, episodes)
    terminated = ep.resolve_ends(table, roles, settings, episodes, flags, objective)
    schema, labels = _read_actions(table, roles, settings, features, episodes, frozen)
    actions = require_actions(table, schema, labels)
    next_states, has_next = _next_states(states, logged_next, episodes, terminated)
    if schema.history:
        row = [*states, pl.Series(actions, dtype=pl.Float64), rewards]
        before_next = earlier(row, episodes.steps, range(schema.history))
        next_states += [blanked(cells, pl.Series(~has_next)) for cells in before_next]
        states = states + earlier(row, episodes.steps, range(1, schema.history + 1))
    names = [feature.name for feature in schema.features]
    columns = {
        "episode": table[ep.EPISODE],
        "step": episodes.steps,
        **{STATE + name: cells for name, cells in zip(names, states, strict=True)},
        "action": labels[0] if len(labels) == 1 else pl.DataFrame(labels).to_struct(),
        "action_index": actions,
        "reward": rewards,
        **{NEXT + name: cells for name, cells in zip(names, next_states, strict=True)},
        "has_next": has_next,
        "terminated": terminated,
        "truncated": episodes.last & ~terminated,
        **_optional_columns(table, roles, schema, episodes, actions, labels[0]),
    }
    return pl.DataFrame(columns), Reading(schema, objective, episodes.notes)


def _read_states(
    table: Table, roles: Roles, terminated: Array, frozen: Schema | None
) -> tuple[list[Feature], list[pl.Series], list[pl.Series]]:
    """The features, their encoded columns, and those of the next state if it was logged."""
    following = dict(zip(roles.state, roles.next_state, strict=False))
    refuse_width(table, len(roles.state))
    parts = (
        frozen.present_features
        if frozen
        else [part for column in roles.state for part in find_parts(table, column)]
    )
    refuse_width(table, len(parts))
    reader, ended = PartReader(table), pl.Series(terminated)
    features, states, next_states = [], [], []
    for part in parts:
        column = table.require(part.column, "the state")
        cells = [reader.read(part, column)]
        if following:  # nothing follows a real end, whatever the logs put there
            cells.append(blanked(reader.read(part, following[column]), ended))
        feature = (
            part
            if isinstance(part, Feature)
            else learn_feature(table, part, cells, column in roles.categorical)
        )
        features.append(feature)
        states.append(encode_feature(table, feature, cells[0]))
        next_states += [encode_feature(table, feature, each) for each in cells[1:]]
    return features, states, next_states


def _read_actions(
    table: Table,
    roles: Roles,
    settings: IngestSettings,
    features: list[Feature],
    episodes: ep.Episodes,
    frozen: Schema | None,
) -> tuple[Schema, list[pl.Series]]:
    """The schema, which the actions complete, and the logged value of each action column."""
    reader = PartReader(table)
    if frozen:
        return frozen, [reader.read(part) for part in frozen.action_parts]
    parts = [part for column in roles.action for part in find_parts(table, column)]
    values = [action_values(table, reader.read(p), p.column in roles.categorical) for p in parts]
    action_parts, combinations = learn_actions(table, parts, values, roles.categorical, settings)
    schema = Schema(
        features=tuple(features),
        action_parts=action_parts,
        combinations=combinations,
        reward_name=roles.reward or "",
        sense=roles.sense,
        episode_column=roles.episode,
        step_column=roles.step,
        latest_start=ep.latest_start(table, roles, episodes),
        one_step=settings.horizon in (None, 1)
        and not episodes.layout.loose
        and episodes.longest == 1,
    )
    refuse_width(table, len(features) + settings.history * (len(features) + 2))
    if settings.history and episodes.layout.unordered:
        raise InputError("--history needs episodes, and these rows form none. Name --episode.")
    return with_history(schema, settings.history), values


def _next_states(
    states: list[pl.Series], logged: list[pl.Series], episodes: ep.Episodes, terminated: Array
) -> tuple[list[pl.Series], Array]:
    """The logged next state, or where there is none the next row of the same episode."""
    has_next = ~episodes.last
    following = [cells.shift(-1) for cells in states]
    if logged:
        given = pl.select(pl.any_horizontal(cells.is_not_null() for cells in logged)).to_series()
        has_next = (has_next | given.to_numpy()) & ~terminated
        following = [a.zip_with(given, b) for a, b in zip(logged, following, strict=True)]
    unknown = pl.Series(~has_next)
    return [blanked(cells, unknown) for cells in following], has_next


def _optional_columns(
    table: Table,
    roles: Roles,
    schema: Schema,
    episodes: ep.Episodes,
    actions: Array,
    labels: pl.Series,
) -> dict[str, pl.Series | Array]:
    columns: dict[str, pl.Series | Array] = {}
    if roles.group:
        columns["group"] = groups = as_ids(table, roles.group, "group")
        changes = groups.ne_missing(groups.shift()).to_numpy() & ~episodes.first
        table.refuse(changes, table[roles.group], "the group changes to {} inside an episode.")
    if roles.propensity:
        cells = table[roles.propensity]
        columns["propensity"] = chances = as_numbers(table, cells).cast(pl.Float64)
        problem = "{} is not a probability in (0, 1]. Correct it, or estimate them all with "
        valid = chances.is_between(0, 1, closed="right").fill_null(False)
        table.refuse(~valid, cells, problem + "--propensity none.")
    if roles.allowed:
        columns["allowed"] = allowed = read_allowed(table, schema, table[roles.allowed])
        problem = f"the action {{}} is not among those that '{roles.allowed}' allows on this row."
        table.refuse(~allowed[np.arange(len(table)), actions], labels, problem)
    for column in roles.compare:
        columns[COMPARE + column] = require_actions(table, schema, [unpacked(table, table[column])])
    return columns
