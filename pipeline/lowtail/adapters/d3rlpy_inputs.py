"""Transitions as the numbers that d3rlpy's networks learn from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowtail.core.objective import Objective
from lowtail.core.transitions import Array, Transitions


@dataclass(frozen=True)
class Encoder:
    """Standardised numbers, a flag for each empty cell, one-hot categories, and the step.

    d3rlpy's own scaler works in float32, which flattens a column with a large offset.
    """

    categories: list[int]
    centres: list[float]  # one for each numeric column
    scales: list[float]
    gappy: list[int]  # the state columns that have empty cells in the logs
    last_step: int

    @classmethod
    def fit(cls, data: Transitions, objective: Objective) -> Encoder:
        numbers = np.ma.masked_invalid(data.states[:, np.equal(data.categories, 0)])
        scales = np.ma.filled(numbers.std(axis=0), 0)
        return cls(
            categories=list(data.categories),
            centres=np.ma.filled(numbers.mean(axis=0), 0).tolist(),
            scales=np.where(scales > 0, scales, 1).tolist(),
            gappy=np.flatnonzero(np.isnan(data.states).any(axis=0)).tolist(),
            last_step=int(objective.horizon - 1 if objective.horizon else data.steps.max()),
        )

    @property
    def width(self) -> int:
        return len(self.centres) + len(self.gappy) + sum(self.categories) + 1

    def __call__(self, states: Array, steps: Array) -> Array:
        """[n, F] and [n] to [n, width]. An unseen category is all zeros."""
        numbers = (states[:, np.equal(self.categories, 0)] - self.centres) / self.scales
        labels = [states[:, [i]] == np.arange(n) for i, n in enumerate(self.categories) if n]
        clock = 4 * np.minimum(steps, self.last_step) / max(self.last_step, 1) - 2
        parts = [np.nan_to_num(numbers), np.isnan(states[:, self.gappy]), *labels, clock[:, None]]
        return np.hstack(parts, dtype=np.float32)


def batch_arrays(
    data: Transitions, rows: Array, objective: Objective, encode: Encoder, rng: np.random.Generator
) -> dict[str, Array]:
    """The arrays of d3rlpy's `TransitionMiniBatch` for any rows, where `MDPDataset` drops some.

    Steps past the horizon wrap around, and loose rows are tried at every step. A row that was cut
    off with no next state is no end: its own state stands in for the next.
    """
    steps, ends = data.steps[rows], data.terminated[rows]
    if objective.horizon is not None:
        steps = rng.integers(objective.horizon, size=len(rows)) if data.loose else steps
        steps = steps % objective.horizon
        ends = ends | (steps + 1 == objective.horizon)
    following = np.where(data.has_next[rows, None], data.next_states[rows], data.states[rows])
    columns = {
        "actions": data.actions[rows],
        "rewards": data.rewards[rows],
        "terminals": ends,
        "intervals": np.ones(len(rows)),
        "next_actions": np.zeros(len(rows)),  # Q-learning does not read them
    }
    return {name: column[:, None].astype(np.float32) for name, column in columns.items()} | {
        "observations": encode(data.states[rows], steps),
        "next_observations": encode(following, steps + 1),
    }
