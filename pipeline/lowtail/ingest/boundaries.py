"""Where episodes start in logs that have no episode column. The rows are in the files' order."""

from __future__ import annotations

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.transitions import Array
from lowtail.ingest.cells import kind_of, totals, try_numbers
from lowtail.ingest.episodes import CLOCK_WORDS, Layout
from lowtail.ingest.names import words
from lowtail.ingest.roles import Roles, ask_for
from lowtail.ingest.runs import Run, count_distinct
from lowtail.ingest.table import Table

_SUBJECT_WORDS = {"id", "customer", "patient", "user", "account", "session", "subject", "client"}
_MOST_BREAKS = 0.2
"""Rows are loose if more than this share of next states is not the state on the next row."""


def find_starts(
    table: Table, roles: Roles, settings: IngestSettings, ends: Array, chained: Array | None
) -> tuple[Layout, Array]:
    """The layout, and which rows start an episode.

    `ends` marks the flagged rows, and `chained` those whose state is the last row's next state.
    """
    flagged, alone = bool(roles.terminated or roles.truncated), np.ones(len(table), bool)
    restarts = _restarts(table, roles)
    if restarts is not None:
        note = f"There is no episode column: an episode starts wherever '{roles.step}' restarts."
        return Layout(notes=(note,)), restarts
    if flagged:
        after_end = np.append(table.peers.before("end", bool(ends[-1])) in (None, True), ends[:-1])
        breaks = ~alone if chained is None else ~chained & ~after_end
        if table.peers.agree("breaks", (int(breaks.sum()), int((~after_end).sum())), _few_breaks):
            note = "the end flags give the boundaries, in the rows' order."
            return Layout(notes=(f"There is no episode column: {note}",)), after_end | breaks
    if chained is not None:
        note = (
            "The rows are loose transitions that form no episodes. Their states stand in for "
            "start states, and the logs hold no returns to measure."
        )
        return Layout(loose=True, unordered=True, notes=(note,)), alone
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
    return Layout(unordered=True, notes=(note,)), alone


def chained_rows(table: Table, states: list[pl.Series], logged_next: list[pl.Series]) -> Array:
    """Which rows have the state that the row before gave as its next state."""
    before = table.peers.before("next state", tuple(cells[-1] for cells in logged_next))
    same = (a.eq_missing(b.shift()) for a, b in zip(states, logged_next, strict=True))
    chained = pl.select(pl.all_horizontal(same)).to_series().to_numpy()
    return np.append(before == tuple(cells[0] for cells in states), chained[1:])


def _few_breaks(shares: list[tuple[int, int]]) -> bool:
    breaks, links = totals(shares)
    return breaks <= _MOST_BREAKS * links


def _restarts(table: Table, roles: Roles) -> Array | None:
    """The rows at which a step counter restarts, if it rises by one on all the others."""
    if not roles.step:
        return None
    cells = try_numbers(table[roles.step])[0]
    origin = table.peers.agree("first step", cells[0], _origin)
    if origin is None:
        return None
    counter, before = cells.to_numpy(), table.peers.before("step", cells[-1])
    first = counter == origin
    rises = np.diff(counter, prepend=np.nan if before is None else before) == 1
    counts = int((~first & ~rises).sum()), int(first.sum()), len(first)
    return first if table.peers.agree("restarts", counts, _regular) else None


def _origin(firsts: list[float | None]) -> float | None:
    return firsts[0] if firsts[0] in (0, 1) else None


def _regular(shares: list[tuple[int, int, int]]) -> bool:
    jumps, starts, rows = totals(shares)
    return not jumps and 1 < starts < rows


def _hides_episodes(table: Table, roles: Roles, settings: IngestSettings) -> bool:
    """Whether a table that could be a bandit log shows signs of longer episodes."""
    if settings.horizon or settings.step:
        return True
    others = [column for column in table.columns if column not in (*roles.action, roles.group)]
    if roles.step and kind_of(table, table[roles.step]) == "number":
        varies, repeats, _ = _variety(table, roles.step)
        if varies:
            return repeats
    clocks = [c for c in others if c == roles.step or words(c) & CLOCK_WORDS]
    subjects = [c for c in others if words(c) & _SUBJECT_WORDS and len(words(c) - {"id"}) <= 1]
    return any(
        _variety(table, subject)[1] and _variety(table, subject, clock)[2]
        for subject in subjects
        for clock in clocks
        if subject != clock and "feature" not in subject
    )


def _variety(table: Table, *columns: str) -> tuple[bool, bool, bool]:
    """Whether the columns' values vary, occur twice on average, and are all different."""
    hashes = np.unique(pl.DataFrame([table[column] for column in columns]).hash_rows().to_numpy())
    return table.peers.agree(
        ("variety", columns), (table.peers.run_of(hashes), len(table)), _varied
    )


def _varied(shares: list[tuple[Run, int]]) -> tuple[bool, bool, bool]:
    count, rows = count_distinct([run for run, _ in shares]), sum(rows for _, rows in shares)
    return count > 1, count <= rows / 2, count == rows
