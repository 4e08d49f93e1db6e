"""Putting rows in order, and finding where episodes start and how they end."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.objective import Objective
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.cells import as_flags, as_numbers, kind_of, totals, try_numbers
from lowtail.ingest.limits import MAX_STEPS
from lowtail.ingest.names import counted, words
from lowtail.ingest.peers import Fault
from lowtail.ingest.roles import Roles
from lowtail.ingest.table import Table
from lowtail.ingest.times import as_times

EPISODE, ORDER = "lowtail:episode", "lowtail:order"
CLOCK_WORDS = {"day", "week", "month", "year", "period", "round", "visit", "turn", "stage", "hour"}


@dataclass(frozen=True)
class Layout:
    """How the rows of the logs hang together."""

    loose: bool = False
    unordered: bool = False  # each row stands alone, so the order of the rows means nothing
    notes: tuple[str, ...] = ()


@dataclass
class Episodes:
    """Consecutive runs of a table's rows."""

    first: Array  # [N] bool
    longest: int  # in all the logs, of which the table may be a share
    layout: Layout
    notes: list[str] = field(default_factory=list)

    @cached_property
    def last(self) -> Array:
        return np.append(self.first[1:], True)

    @cached_property
    def starts(self) -> Array:
        return np.flatnonzero(self.first)

    @cached_property
    def steps(self) -> Array:
        return np.arange(len(self.first)) - np.repeat(self.starts, _lengths(self.first))


def _lengths(first: Array) -> Array:
    return np.diff(np.flatnonzero(first), append=len(first))


def with_episodes(table: Table, ids: pl.Series) -> Table:
    return table.having(table.frame.with_columns(ids.alias(EPISODE)))


def sort_rows(table: Table, roles: Roles) -> Table:
    """A table that has EPISODE, by episode and step. The step is parsed as ORDER."""
    keys, frame = [table[EPISODE]], table.frame
    if roles.episode and roles.step:
        keys.append(_order(table, roles.step).alias(ORDER))
        frame = frame.hstack(keys[1:])
    if not _in_order(*keys):
        frame = frame.sort([key.name for key in keys], maintain_order=True)
    return replace(table, frame=frame, sorted_by=(EPISODE,))


def _in_order(ids: pl.Series, order: pl.Series | None = None) -> bool:
    if not ids.is_sorted():
        return False
    return order is None or bool(((order[1:] >= order[:-1]) | (ids[1:] != ids[:-1])).all())


def _order(table: Table, column: str) -> pl.Series:
    cells = table[column]
    if cells.dtype.is_integer() or cells.dtype == pl.Time:
        order = cells.to_physical()
    elif kind_of(table, cells) == "time":
        order = as_times(table, cells, order_only=True)
    else:
        order = cells.cast(pl.Int64, strict=False) if cells.dtype == pl.String else cells
        counts = order.dtype == pl.Int64 and not order.has_nulls()
        if not table.peers.everywhere("steps are whole", counts):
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


def find_episodes(table: Table, roles: Roles, layout: Layout) -> Episodes:
    """The episodes of a sorted table."""
    first = table[EPISODE].ne_missing(table[EPISODE].shift()).to_numpy()
    longest = table.peers.agree("longest", int(_lengths(first).max()), max)
    episodes = Episodes(first, longest, layout, list(layout.notes))
    if not roles.episode:
        return episodes
    if not roles.step:
        if longest > 1:
            episodes.notes.append("With no step column, each episode's rows keep their order.")
        return episodes
    gaps = np.diff(table[ORDER].to_numpy(), prepend=0)
    _refuse_repeats(table, roles.episode, roles.step, (gaps == 0) & ~first)
    within = gaps[~first]
    if skips := table.peers.agree("skips", (int((within != 1).sum()), len(within)), _rare_skips):
        episodes.notes.append(
            f"Warning: '{roles.step}' skips a value {counted(skips, 'time')}. The rows on either "
            "side were taken as consecutive steps."
        )
    return episodes


def _refuse_repeats(table: Table, episode: str, step: str, repeated: Array) -> None:
    table.peers.checks += 1
    if repeated.any():
        row = int(repeated.argmax())
        message = (
            f"{table.where(row - 1)} and {table.where(row)} both have {episode} = "
            f"{table[EPISODE][row]} and {step} = {table[step][row]}. Remove the duplicate, or "
            "name the right columns with --episode and --step (--step none keeps the order)."
        )
        raise table.peers.fail(Fault(message, kind="repeated step", rank=table.rank(row)))


def _rare_skips(shares: list[tuple[int, int]]) -> int:
    skips, gaps = totals(shares)
    return skips if skips < gaps / 2 else 0


def latest_start(table: Table, roles: Roles, episodes: Episodes) -> float | None:
    """If the step column counts from 0 or 1, the highest value at which an episode starts."""
    if not (roles.episode and roles.step):
        return None
    order = table[ORDER].to_numpy()
    starts, skips = order[episodes.starts], (np.diff(order) != 1) & ~episodes.first[1:]
    counts = int(np.isin(starts, (0, 1)).sum()), len(starts), int(skips.sum()), len(order)
    return table.peers.agree("latest start", (float(starts.max()), counts), _latest_if_counting)


def _latest_if_counting(shares: list[tuple[float, tuple[int, int, int, int]]]) -> float | None:
    early, starts, skips, rows = totals(counts for _, counts in shares)
    counting = 2 * early >= starts and 20 * skips <= rows - 1
    return max(latest for latest, _ in shares) if counting else None


def refuse_hidden_order(table: Table, roles: Roles, settings: IngestSettings, first: Array) -> None:
    """With no step column, stop if a column such as `week` disagrees with the rows' order."""
    if not roles.episode or roles.step or settings.step:
        return
    for column in (c for c in roles.state if len(words(c)) == 1 and words(c) <= CLOCK_WORDS):
        clock = try_numbers(table[column])[0]
        repeats = pl.DataFrame([table[EPISODE], clock]).is_duplicated().any()
        distinct = not table.peers.anywhere(("clock repeats", column), repeats)
        table.refuse(
            (clock.diff() < 0) & pl.Series(~first & distinct),
            table[column],
            f"{{}} comes after a later one in its episode. Add --step '{column}' to sort by it, "
            "or --step none to keep the rows' order.",
        )


def resolve_objective(settings: IngestSettings, episodes: Episodes) -> Objective:
    horizon, gamma = settings.horizon, settings.gamma
    if horizon == "inf" and gamma == 1:
        raise InputError("--horizon inf needs a discount: add --gamma below 1, such as 0.95.")
    if horizon is None and episodes.layout.loose and gamma == 1:
        raise InputError(
            "The rows form no episodes, so they do not say how far to plan. Add --horizon N, "
            "or a discount such as --gamma 0.95, or name the --episode column."
        )
    if horizon is None and not episodes.layout.loose:
        horizon = episodes.longest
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
    if episodes.layout.loose:
        return terminated
    unflagged = episodes.last & ~terminated & ~truncated
    if settings.ends:
        episodes.notes.append(f"A last row with no end flag counts as {settings.ends} (--ends).")
        return terminated | (unflagged & (settings.ends == "terminated"))
    if roles.terminated or roles.truncated:
        return terminated
    if episodes.longest == 1 and not roles.next_state:
        return episodes.last
    if objective.horizon is None:
        raise InputError(
            f"{table.name} has no end flag, so with --horizon inf it is unclear whether episodes "
            "really ended or the logging stopped. Add --ends terminated or --ends cut-off."
        )
    full = max(objective.horizon, episodes.longest)
    episodes.notes.append(
        f"There is no end flag: episodes shorter than {counted(full, 'step')} are taken to have "
        "really ended, and those that reach it to be cut off there. --ends overrides this."
    )
    return episodes.last & (episodes.steps + 1 < full)
