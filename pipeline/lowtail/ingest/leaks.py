"""State columns that were filled in after the decision.

A policy that relies on such a column looks excellent in the logs and cannot be served. No test on
the logs alone separates every leak from a rule that the operators followed, so only exact
relations count, and an action that is merely a function of a column does not.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import polars as pl
import polars.selectors as cs

from lowtail.core.schema import Feature, Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.dataset import STATE, as_floats
from lowtail.ingest.names import words
from lowtail.ingest.roles import Roles

SAMPLE = 3000
FEWEST = 20
"""With fewer rows or episodes than this, an exact relation may be chance."""

MOST_ROWS = 600_000
"""The sample is drawn from the first parts: as many as hold SAMPLE episodes, or this many rows."""

COLUMNS = cs.starts_with(STATE) | cs.by_name(
    "episode", "step", "action", "reward", "terminated", "propensity", require_all=False
)
"""Those of the dataset that the checks read."""

_PAST = {"last", "prev", "previous", "prior", "lag", "past", "before", "old", "yesterday"}
_FORMS = {"code", "id", "index", "name", "label", "copy", "raw", "amount", "value", "mg", "ml"} | {
    "given",
    "taken",
    "chosen",
    "actual",
    "today",
    "now",
}
"""Words that, added to the action's name, name the same decision again."""


def check_leaks(frame: pl.DataFrame, schema: Schema, roles: Roles, source: str) -> list[str]:
    """Stop at a leak in a state that the program chose; warn of one that the user named."""
    features = schema.present_features
    columns = as_floats([frame[STATE + feature.name] for feature in features])
    warnings = []
    found = [*_action_leaks(frame, schema, roles, columns), *_outcome_leaks(frame, columns)]
    for index, what in dict(found).items():
        feature = features[index]
        finding = f"column '{feature.name}' gives away {what}, so it may be known only afterwards"
        if roles.state_chosen != "named":
            raise InputError(
                f"{source}: {finding}. Leave it out with --ignore '{feature.column}'. If it really "
                "is known before the decision, list the state columns with --state."
            )
        warnings.append(f"Warning: {finding}. It stays in the state because --state names it.")
    return warnings


def _spread(count: int) -> Array:
    """Up to SAMPLE indices. They are drawn at random, since a stride could match the horizon."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, SAMPLE), replace=False))


def _at(columns: pl.DataFrame, rows: Array) -> Array:
    """[F, n], with "not measured" as a value of its own."""
    return np.nan_to_num(columns[rows].to_numpy().T, nan=-np.pi)


def _distinct(values: Array) -> int:
    return len(np.unique(values))


def _varies(values: Array) -> bool:
    """Whether enough values differ from the commonest for a relation to mean something."""
    return (
        len(values) >= FEWEST and len(values) - np.unique(values, return_counts=True)[1].max() >= 5
    )


def _determines(cause: Array, effect: Array) -> bool:
    """Whether `effect` is a function of `cause`, whose values repeat enough to show it."""
    order = np.argsort(cause)
    same = np.diff(cause[order]) == 0
    return bool(same.mean() >= 0.75 and not np.diff(effect[order])[same].any())


def _relabels(one: Array, other: Array) -> bool:
    return _distinct(one) == _distinct(other) and _determines(one, other)


def _collinear(one: Array, other: Array) -> bool:
    return _distinct(one) > 2 and np.ptp(other) > 0 and abs(np.corrcoef(one, other)[0, 1]) > 0.99999


def _action_leaks(
    frame: pl.DataFrame, schema: Schema, roles: Roles, columns: pl.DataFrame
) -> Iterator[tuple[int, str]]:
    rows = _spread(frame.height)
    states, logged = _at(columns, rows), frame["action"].gather(rows)
    continuing = frame["step"].to_numpy()[rows] > 0
    changes = (states != _at(columns, np.maximum(rows - 1, 0)))[:, continuing].any(axis=1)
    # Operators may well have followed a fixed trait, the only thing that they could see, or a
    # value that the previous row already gave as its next state.
    alone = (np.ptp(states, axis=1) > 0).sum() == 1
    may_decide = (continuing.any() & ~changes) | alone | bool(roles.next_state)
    randomised = (
        "propensity" in frame.columns and (frame["propensity"].to_numpy() < 0.9).mean() > 0.5
    )
    parts = logged.struct.unnest() if len(schema.action_parts) > 1 else [logged]
    for name, labels in zip(schema.action_columns, parts, strict=True):
        ordered = labels.dtype != pl.String
        action = (labels if ordered else labels.rank("dense")).cast(pl.Float64).to_numpy()
        if not _varies(action):
            continue
        for index, (feature, values) in enumerate(
            zip(schema.present_features, states, strict=True)
        ):
            namesake = words(name) and words(feature.name) - _FORMS == words(name)
            if not words(feature.name) & _PAST and (
                ((randomised or namesake) and _determines(values, action))
                or (namesake and _separates(values, action))
                or (not may_decide[index] and _copies(feature, values, action, ordered))
            ):
                yield index, "the action on the same row"


def _copies(feature: Feature, values: Array, action: Array, ordered: bool) -> bool:
    """Whether a column is the action under other labels or in other units."""
    if ordered and np.array_equal(values, action):
        return True
    if _distinct(action) <= 2:
        return False  # a flag that triggers one of two actions is an ordinary rule
    if ordered and feature.categories is None:  # an order that tops up a stock falls as it rises
        rising = np.ptp(values) > 0 and np.corrcoef(values, action)[0, 1] > 0
        return bool(rising) and (_relabels(values, action) or _collinear(values, action))
    return _relabels(values, action)


def _separates(values: Array, action: Array) -> bool:
    """Whether each action has a range of `values` to itself."""
    switches = np.count_nonzero(np.diff(action[np.argsort(values)]))
    unshared = _distinct(values + 1j * action) == _distinct(values)
    return unshared and switches == _distinct(action) - 1 < len(action) / 4


def _outcome_leaks(frame: pl.DataFrame, columns: pl.DataFrame) -> Iterator[tuple[int, str]]:
    rewards = frame["reward"].to_numpy()
    starts = np.flatnonzero(frame["step"].to_numpy() == 0)
    picked = _spread(len(starts))
    first, last = starts[picked], np.append(starts[1:], frame.height)[picked] - 1
    returns = np.add.reduceat(rewards, starts)[picked]
    ended = frame["terminated"].gather(last).to_numpy().astype(float)
    at_first, at_middle, at_last = (_at(columns, r) for r in (first, (first + last) // 2, last))
    if columns.width == 1:
        return
    long, ragged, varied = last > first, _varies(last - first), _varies(returns)
    outcomes = [each for each in (returns, rewards[last]) if _varies(each)]
    for index, (start, middle, end) in enumerate(zip(at_first, at_middle, at_last, strict=True)):
        fixed = np.array_equal(start, end) and np.array_equal(start, middle)
        if fixed and long.any():
            exact = any(_relabels(start, o) or _collinear(start, o) for o in outcomes)
            if exact or _cuts(start, returns) or (_varies(ended) and _relabels(start, ended)):
                yield index, "the episode's outcome"
        elif len(outcomes) == 2 and np.allclose(start, returns):
            yield index, "the episode's return"
        elif varied and np.allclose(end, returns) and np.allclose(start, rewards[first]):
            yield index, "the reward on the same row"
        elif ragged and _marks_ends(columns.to_series(index), last[ended > 0], starts):
            yield index, "the end of the episode (if it is the end flag, add --terminated)"


def _cuts(flag: Array, returns: Array) -> bool:
    """Whether a flag says on which side of a line the return fell. Real groups lie well apart."""
    if _distinct(flag) != 2 or not _varies(flag) or not _separates(returns, flag):
        return False
    lower, upper = sorted((returns[flag == value] for value in np.unique(flag)), key=np.min)
    return bool(upper.min() - lower.max() < 0.05 * np.ptp(returns))


def _marks_ends(cells: pl.Series, ends: Array, starts: Array) -> bool:
    """Whether a column is 1 on the real `ends`, and 0 on every row but an episode's last."""
    if len(ends) < 5 or not (cells.gather(ends) == 1).all(ignore_nulls=False):
        return False
    return not np.delete(cells.fill_null(0).to_numpy()[:-1], starts[1:] - 1).any()
