"""Putting rows in order, and finding where episodes start and how they end."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.objective import Objective
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.cells import as_flags, as_ids, as_numbers, as_times, kind_of, try_numbers
from lowtail.ingest.limits import MAX_STEPS
from lowtail.ingest.names import counted, words
from lowtail.ingest.roles import Roles, ask_for
from lowtail.ingest.table import Table

EPISODE, ORDER = "lowtail:episode", "lowtail:order"
_CLOCK_WORDS = {"day", "week", "month", "year", "period", "round", "visit", "turn", "stage", "hour"}
_SUBJECT_WORDS = {"id", "customer", "patient", "user", "account", "session", "subject", "client"}
_MOST_BREAKS = 0.2
"""Rows are loose if more than this share of next states is not the state on the next row."""


@dataclass
class Episodes:
    """Consecutive runs of a table's rows."""

    first: Array  # [N] bool
    loose: bool = False
    unordered: bool = False  # each row stands alone, so the order of the rows means nothing
    notes: list[str] = field(default_factory=list)

    @cached_property
    def last(self) -> Array:
        return np.append(self.first[1:], True)

    @cached_property
    def starts(self) -> Array:
        return np.flatnonzero(self.first)

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.starts, append=len(self.first))

    @cached_property
    def steps(self) -> Array:
        return np.arange(len(self.first)) - np.repeat(self.starts, self.lengths)


def sort_rows(table: Table, roles: Roles) -> Table:
    """The rows by episode and step, with those keys parsed as EPISODE and ORDER."""
    if not roles.episode:
        return table
    keys = [as_ids(table, roles.episode, "episode").alias(EPISODE)]
    if roles.step:
        keys.append(_order(table, roles.step).alias(ORDER))
    frame = table.frame.hstack(keys)
    if not _in_order(*keys):
        frame = frame.sort([key.name for key in keys], maintain_order=True)
    return table.having(frame)


def _in_order(ids: pl.Series, order: pl.Series | None = None) -> bool:
    if not ids.is_sorted():
        return False
    return order is None or bool(((order[1:] >= order[:-1]) | (ids[1:] != ids[:-1])).all())


def _order(table: Table, column: str) -> pl.Series:
    cells = table[column]
    if cells.dtype.is_integer() or cells.dtype == pl.Time:
        order = cells.to_physical()
    elif kind_of(cells) == "time":
        order = as_times(table, cells, order_only=True)
    else:
        order = cells.cast(pl.Int64, strict=False) if cells.dtype == pl.String else cells
        if order.dtype != pl.Int64 or order.has_nulls():
            order = as_numbers(table, cells, "A step is a number, or a date such as 2024-01-31.")
    table.refuse(order.is_null(), cells, "{} gives no step. Fill it in, or remove the row.")
    return order


def end_flags(table: Table, roles: Roles) -> tuple[Array, Array]:
    """The logged terminated and truncated flags; all False where there is no such column."""
    terminated, truncated = (
        as_flags(table, table[column]).to_numpy() if column else np.zeros(len(table), bool)
        for column in (roles.terminated, roles.truncated)
    )
    return terminated, truncated


def named_episodes(table: Table, roles: Roles) -> Episodes:
    """The episodes of a sorted table that has an episode column."""
    ids = table[EPISODE]
    episodes = Episodes(ids.ne_missing(ids.shift()).to_numpy())
    if not roles.step:
        if not episodes.first.all():
            episodes.notes.append("With no step column, each episode's rows keep their order.")
        return episodes
    gaps = np.diff(table[ORDER].to_numpy(), prepend=0)
    if len(twice := np.flatnonzero((gaps == 0) & ~episodes.first)):
        row = int(twice[0])
        raise InputError(
            f"{table.where(row - 1)} and {table.where(row)} both have {roles.episode} = "
            f"{ids[row]} and {roles.step} = {table[roles.step][row]}. Remove the duplicate, or "
            "name the right columns with --episode and --step (--step none keeps the order)."
        )
    within = gaps[~episodes.first]
    if 0 < (skips := int((within != 1).sum())) < len(within) / 2:
        episodes.notes.append(
            f"Warning: '{roles.step}' skips a value {counted(skips, 'time')}. The rows on either "
            "side were taken as consecutive steps."
        )
    return episodes


def latest_start(table: Table, roles: Roles, episodes: Episodes) -> float | None:
    """If the step column counts from 0 or 1, the highest value at which an episode starts."""
    if not (roles.episode and roles.step):
        return None
    order = table[ORDER].to_numpy()
    starts, by_one = order[episodes.starts], (np.diff(order) == 1) | episodes.first[1:]
    counts = np.isin(starts, (0, 1)).mean() >= 0.5 and by_one.sum() >= 0.95 * len(by_one)
    return float(starts.max()) if counts else None


def refuse_hidden_order(table: Table, roles: Roles, settings: IngestSettings, first: Array) -> None:
    """With no step column, stop if a column such as `week` disagrees with the rows' order."""
    if roles.step or settings.step:
        return
    for column in (c for c in roles.state if len(words(c)) == 1 and words(c) <= _CLOCK_WORDS):
        clock = try_numbers(table[column])[0]
        distinct = not pl.DataFrame([table[EPISODE], clock]).is_duplicated().any()
        table.refuse(
            (clock.diff() < 0) & pl.Series(~first & distinct),
            table[column],
            f"{{}} comes after a later one in its episode. Add --step '{column}' to sort by it, "
            "or --step none to keep the rows' order.",
        )


def unnamed_episodes(
    table: Table, roles: Roles, settings: IngestSettings, ends: Array, chained: Array | None
) -> Episodes:
    """The episodes of a table with no episode column.

    `ends` marks the flagged rows, and `chained` those whose next state is the next row's state.
    """
    flagged, alone = bool(roles.terminated or roles.truncated), np.ones(len(table), bool)
    restarts = _restarts(table, roles)
    if restarts is not None:
        note = f"There is no episode column: an episode starts wherever '{roles.step}' restarts."
        return Episodes(restarts, notes=[note])
    breaks = ~alone if chained is None else ~chained & ~ends
    if flagged and breaks[:-1].sum() <= _MOST_BREAKS * (~ends[:-1]).sum():
        note = "There is no episode column: the end flags give the boundaries, in the rows' order."
        return Episodes(np.append(True, (ends | breaks)[:-1]), notes=[note])
    if chained is not None:
        note = (
            "The rows are loose transitions that form no episodes. Their states stand in for "
            "start states, and the logs hold no returns to measure."
        )
        return Episodes(alone, loose=True, unordered=True, notes=[note])
    if settings.horizon != 1 and not settings.episode and _hides_episodes(table, roles, settings):
        problem = (
            "no column names the episode, and there is no end flag or next state "
            "(if each row is a whole episode, add --horizon 1)"
        )
        raise ask_for(table, settings, problem, ["episode", "step"])
    note = (
        "There is no episode column, end flag or next state, so each row is an episode of one "
        "step. If rows follow one another, name --episode and --step."
    )
    return Episodes(alone, unordered=True, notes=[note])


def _restarts(table: Table, roles: Roles) -> Array | None:
    """The rows at which a step counter restarts, if it rises by one on all the others."""
    if not roles.step:
        return None
    counter = try_numbers(table[roles.step])[0].to_numpy()
    first = counter == counter[0]
    regular = (first | (np.diff(counter, prepend=0) == 1)).all()
    return first if regular and counter[0] in (0, 1) and 1 < first.sum() < len(first) else None


def _hides_episodes(table: Table, roles: Roles, settings: IngestSettings) -> bool:
    """Whether a table that could be a bandit log shows signs of longer episodes."""
    if settings.horizon or settings.step:
        return True
    others = [column for column in table.columns if column not in (*roles.action, roles.group)]
    if roles.step and kind_of(table[roles.step]) == "number" and table[roles.step].n_unique() > 1:
        return table[roles.step].n_unique() <= len(table) / 2
    clocks = [c for c in others if c == roles.step or words(c) & _CLOCK_WORDS]
    subjects = [c for c in others if words(c) & _SUBJECT_WORDS and len(words(c) - {"id"}) <= 1]
    return any(
        table[subject].n_unique() <= len(table) / 2
        and not pl.DataFrame([table[subject], table[clock]]).is_duplicated().any()
        for subject in subjects
        for clock in clocks
        if subject != clock and "feature" not in subject
    )


def resolve_objective(settings: IngestSettings, episodes: Episodes) -> Objective:
    horizon, gamma = settings.horizon, settings.gamma
    if horizon == "inf" and gamma == 1:
        raise InputError("--horizon inf needs a discount: add --gamma below 1, such as 0.95.")
    if horizon is None and episodes.loose and gamma == 1:
        raise InputError(
            "The rows form no episodes, so they do not say how far to plan. Add --horizon N, "
            "or a discount such as --gamma 0.95, or name the --episode column."
        )
    if horizon is None and not episodes.loose:
        horizon = int(episodes.lengths.max())
    objective = Objective(gamma, horizon if isinstance(horizon, int) else None)
    if objective.steps > MAX_STEPS:
        raise InputError(
            f"A return would span {objective.steps:,} steps, and the limit is {MAX_STEPS:,}. "
            "Check the episode column, or set a shorter --horizon or a lower --gamma."
        )
    return objective


def resolve_ends(
    table: Table,
    roles: Roles,
    settings: IngestSettings,
    episodes: Episodes,
    flags: tuple[Array, Array],
    objective: Objective,
) -> Array:
    """Which rows really end their episode, [N]. Adds the reason to the episodes' notes."""
    terminated, truncated = flags
    for column, flag in ((roles.terminated, terminated), (roles.truncated, truncated)):
        if column:
            problem = (
                "{} flags an end, but the episode has later rows. Flag only an episode's last "
                "row, or give the later rows an episode of their own."
            )
            table.refuse(flag & ~episodes.last, table[column], problem)
    if episodes.loose:
        return terminated
    unflagged = episodes.last & ~terminated & ~truncated
    if settings.ends:
        episodes.notes.append(f"A last row with no end flag counts as {settings.ends} (--ends).")
        return terminated | (unflagged & (settings.ends == "terminated"))
    if roles.terminated or roles.truncated:
        return terminated
    if episodes.first.all() and not roles.next_state:
        return episodes.last
    if objective.horizon is None:
        raise InputError(
            f"{table.name} has no end flag, so with --horizon inf it is unclear whether episodes "
            "really ended or the logging stopped. Add --ends terminated or --ends cut-off."
        )
    full = max(objective.horizon, int(episodes.lengths.max()))
    episodes.notes.append(
        f"There is no end flag: episodes shorter than {counted(full, 'step')} are taken to have "
        "really ended, and those that reach it to be cut off there. --ends overrides this."
    )
    return episodes.last & (episodes.steps + 1 < full)
