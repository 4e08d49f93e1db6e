"""The true law of a finite task.

Shapes: S hidden states, A actions, H steps, J outcomes of one decision.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from lowtail.core.transitions import Array

Outcome = tuple[float, Hashable | None, float]
"""A probability, the next state (None if the episode ends) and a reward."""

Rule = Callable[[Any, int, int], Iterable[Outcome]]
"""The outcomes of a state, an action's index and a step."""


@dataclass(frozen=True)
class Dynamics:
    """Outcome tables. Successor S stands for the end of the episode."""

    probabilities: Array  # [H, S, A, J]
    successors: Array  # [H, S, A, J] int
    rewards: Array  # [H, S, A, J], whole multiples of `unit`
    start: Array  # [S]
    gamma: float = 1.0
    unit: float = 1.0

    @classmethod
    def from_rule(
        cls,
        rule: Rule,
        states: Sequence[Hashable],
        action_count: int,
        horizon: int,
        start: Sequence[float],
        *,
        drifts: bool = False,
        gamma: float = 1.0,
        unit: float = 1.0,
    ) -> Dynamics:
        """Tabulate `rule`, with rewards rounded to `unit` and start weights normalised.

        Unless it `drifts`, the rule is asked about step 0 only.
        """
        index = {state: i for i, state in enumerate([*states, None])}
        shape = (horizon if drifts else 1, len(states), action_count)
        listed = {
            (t, s, a): [(p, index[to], r) for p, to, r in rule(states[s], a, t) if p]
            for t, s, a in product(*map(range, shape))
        }
        table = np.zeros((*shape, max(map(len, listed.values())), 3))
        for cell, outcomes in listed.items():
            table[cell][: len(outcomes)] = outcomes
        if table[..., 0].min() < 0 or not np.allclose(table[..., 0].sum(-1), 1):
            raise ValueError("The outcomes of each state and action must be a distribution.")
        full = (horizon, *table.shape[1:-1])
        return cls(
            probabilities=np.broadcast_to(table[..., 0], full),
            successors=np.broadcast_to(table[..., 1].astype(int), full),
            rewards=np.broadcast_to(np.rint(table[..., 2] / unit) * unit + 0.0, full),
            start=np.asarray(start) / np.sum(start),
            gamma=gamma,
            unit=unit,
        )

    @property
    def horizon(self) -> int:
        return len(self.probabilities)

    @property
    def end(self) -> int:
        """The successor that ends an episode, which is also the number of states."""
        return len(self.start)

    def sample(
        self, step: int, states: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """A successor and a reward for each of `states`."""
        cell = (step, states, actions, choose(self.probabilities[step, states, actions], rng))
        return self.successors[cell], self.rewards[cell]

    def mean_values(self) -> Array:
        """The risk-neutral optimal action values, [H, S, A]."""
        values = np.zeros(self.probabilities.shape[:3])
        ahead = np.zeros(self.end + 1)
        for t in reversed(range(self.horizon)):
            returns = self.rewards[t] + self.gamma * ahead[self.successors[t]]
            values[t] = (self.probabilities[t] * returns).sum(-1)
            ahead[:-1] = values[t].max(-1)
        return values


def choose(probabilities: Array, rng: np.random.Generator) -> Array:
    """One column index for each row, by inverting the distribution function."""
    cumulative = probabilities.cumsum(-1)
    return np.argmax(cumulative > rng.random((len(cumulative), 1)) * cumulative[:, -1:], axis=-1)


def walk(position: int, top: int, down: float, up: float) -> list[tuple[float, int]]:
    """Probabilities and positions after one move of a walk on 0 to `top`."""
    return [(down, max(position - 1, 0)), (1 - down - up, position), (up, min(position + 1, top))]


def mean_chaser(dynamics: Dynamics, seed: int, explore: float) -> Array:
    """A logging policy, [H, S, A], that goes for the mean with habits of its own.

    It is a softmax of the standardised optimal action values plus a fixed bias for each state and
    action, mixed with a share `explore` of uniform choices.
    """
    values = dynamics.mean_values()
    advantages = (values - values.max(-1, keepdims=True)) / (values.std(-1, keepdims=True) + 1e-9)
    habits = np.random.default_rng(seed).normal(0, 0.6, values.shape[1:])
    weights = np.exp(2 * advantages + habits)
    return (1 - explore) * weights / weights.sum(-1, keepdims=True) + explore / values.shape[-1]
