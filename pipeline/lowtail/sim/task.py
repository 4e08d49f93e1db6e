"""A simulated task: it writes logs, plays policies for real, and knows the best answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowtail.core.transitions import Array
from lowtail.sim.dynamics import Dynamics, choose
from lowtail.sim.solver import optimal_cvar, policy_cvar

Columns = dict[str, Array]
"""A table. An empty cell is NaN in a numeric column and "" in a text column."""

Observe = Callable[[Array, np.random.Generator], Columns]
"""What is seen of a batch of hidden states."""

Actor = Callable[[Columns, int, Array], Array]
"""State columns, the step and the discounted reward so far, to action labels."""

WANDER = 0.9
"""The correlation of a wandering column with itself one step earlier."""


class _Moment(NamedTuple):
    """The episodes that are still running, just before a decision."""

    step: int
    episodes: Array
    states: Array
    seen: Columns
    earned: Array


class _Move(NamedTuple):
    """One decision in each running episode, and what came of it."""

    before: _Moment
    actions: Array
    rewards: Array
    ended: Array
    seen_next: Columns


@dataclass(frozen=True)
class Task:
    """A finite MDP seen through `observe`, with the policy that writes its logs.

    The true figures are for policies that see the hidden state. Every task's observations give
    it away nearly or wholly, so they bound what a learner can reach.
    """

    dynamics: Dynamics
    observe: Observe
    labels: Array  # [A], the actions as the logs name them
    logging_policy: Array  # [H, S, A]
    tau: float
    episodes: int  # in a log of the usual size
    wandering: int = 0  # autocorrelated columns that mean nothing
    logs_next_state: bool = True

    @property
    def horizon(self) -> int:
        return self.dynamics.horizon

    @property
    def gamma(self) -> float:
        return self.dynamics.gamma

    def best_cvar(self, tau: float | None = None) -> float:
        """The best CVaR over history-dependent policies that take only logged actions."""
        return optimal_cvar(self.dynamics, self.logging_policy > 0, tau or self.tau)

    def logged_cvar(self, tau: float | None = None) -> float:
        """The true CVaR of the logging policy. At `tau` 1 it is the mean."""
        return policy_cvar(self.dynamics, self.logging_policy, tau or self.tau)

    def risk_neutral_cvar(self, tau: float | None = None) -> float:
        """The true CVaR of the policy with the best mean."""
        greedy = np.eye(len(self.labels))[self.dynamics.mean_values().argmax(-1)]
        return policy_cvar(self.dynamics, greedy, tau or self.tau)

    def log(self, seed: int = 0, episodes: int | None = None) -> Columns:
        """Episodes of the logging policy, one row a decision, sorted by episode and step."""
        rng = np.random.default_rng([seed, 0])

        def decide(now: _Moment) -> Array:
            return choose(self.logging_policy[now.step, now.states], rng)

        parts = [self._rows(move) for move in self._play(decide, episodes or self.episodes, rng)]
        table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(table["episode"], kind="stable")
        return {name: column[order] for name, column in table.items()}

    def returns(self, actor: Actor, seed: int = 0, episodes: int = 100_000) -> Array:
        """The true returns of `actor`, [E], on other random numbers than the log of that seed."""

        def decide(now: _Moment) -> Array:
            return self._indices(np.asarray(actor(now.seen, now.step, now.earned)))

        totals = np.zeros(episodes)
        for move in self._play(decide, episodes, np.random.default_rng([seed, 1])):
            totals[move.before.episodes] += self.gamma**move.before.step * move.rewards
        return totals

    def begin(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """First hidden states, and the values of their wandering columns."""
        states = rng.choice(self.dynamics.end, count, p=self.dynamics.start)
        return states, rng.normal(size=(count, self.wandering))

    def move(
        self, steps: Any, states: Array, noise: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array, Array]:
        """The next states and wandering values, the rewards, and the ends, where states stay."""
        successors, rewards = self.dynamics.sample(steps, states, actions, rng)
        ended = successors == self.dynamics.end
        noise = WANDER * noise + np.sqrt(1 - WANDER**2) * rng.normal(size=noise.shape)
        return np.where(ended, states, successors), noise, rewards, ended

    def see(self, states: Array, noise: Array, rng: np.random.Generator) -> Columns:
        return self.observe(states, rng) | {f"trend_{i}": x for i, x in enumerate(noise.T)}

    def _play(
        self, decide: Callable[[_Moment], Array], count: int, rng: np.random.Generator
    ) -> Iterator[_Move]:
        states, noise = self.begin(count, rng)
        now = _Moment(0, np.arange(count), states, self.see(states, noise, rng), np.zeros(count))
        while now.step < self.horizon and len(now.episodes):
            actions = decide(now)
            successors, noise, rewards, ended = self.move(now.step, now.states, noise, actions, rng)
            seen, live = self.see(successors, noise, rng), ~ended
            yield _Move(now, actions, rewards, ended, seen)
            earned = now.earned + self.gamma**now.step * rewards
            seen, noise = {name: column[live] for name, column in seen.items()}, noise[live]
            now = _Moment(now.step + 1, now.episodes[live], successors[live], seen, earned[live])

    def _rows(self, move: _Move) -> Columns:
        now = move.before
        following = move.seen_next if self.logs_next_state else {}
        return {
            "episode": now.episodes,
            "step": np.full(len(now.episodes), now.step),
            **now.seen,
            "action": self.labels[move.actions],
            "reward": move.rewards,
            **{f"next_{name}": column for name, column in following.items()},
            "terminated": move.ended,
            "truncated": ~move.ended & (now.step == self.horizon - 1),
        }

    def _indices(self, labels: Array) -> Array:
        matches = labels[:, None] == self.labels
        known = matches.any(axis=1)
        if not known.all():
            raise ValueError(f"{labels[~known][0]!r} is not one of {self.labels.tolist()}.")
        return matches.argmax(axis=1)
