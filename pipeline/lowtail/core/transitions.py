"""Logged decisions as arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

Array = np.ndarray

UNSEEN = -1.0
"""The code of a category that the logs never held."""


@dataclass(frozen=True)
class Transitions:
    """One row a decision, sorted by episode and then by step.

    A state is a row of numbers: a numeric column holds its raw value, a category holds its index,
    and NaN means "not measured". Loose rows are one-step episodes that were cut off.
    """

    states: Array  # [N, F] float64
    actions: Array  # [N] int64, an index into the action labels
    rewards: Array  # [N] float64
    next_states: Array  # [N, F] float64, meaningful only where `has_next`
    has_next: Array  # [N] bool, False on every terminated row
    terminated: Array  # [N] bool: nothing follows. Any other last row was cut off.
    episodes: Array  # [N] int64, non-decreasing
    steps: Array  # [N] int64, from 0 within an episode
    groups: Array  # [N] int64: episodes that share a group share a fold
    categories: tuple[int, ...]  # for each state column, its number of categories; 0 if numeric
    action_count: int
    loose: bool = False  # the rows form no episodes, so steps and returns are unknown
    propensities: Array | None = None  # [N] float64, of the logged action
    allowed: Array | None = None  # [N, A] bool
    next_allowed: Array | None = None  # [N, A] bool, all True where unknown

    def __len__(self) -> int:
        return len(self.actions)

    def take(self, rows: Array) -> Transitions:
        """The rows that a mask or sorted indices select, which must be whole episodes."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{k: v[rows] for k, v in values.items() if isinstance(v, Array)})

    @classmethod
    def joined(cls, parts: Sequence[Transitions]) -> Transitions:
        """Parts of one log, end to end."""
        names = [f.name for f in fields(cls) if isinstance(getattr(parts[0], f.name), Array)]
        values: dict[str, Any] = {k: np.concatenate([getattr(p, k) for p in parts]) for k in names}
        return replace(parts[0], **values)

    @cached_property
    def first_rows(self) -> Array:
        """The first row of each episode, [E]."""
        return np.flatnonzero(self.steps == 0)

    @cached_property
    def last_rows(self) -> Array:
        """The last row of each episode, [E]."""
        return np.append(self.first_rows[1:], len(self)) - 1
