"""Playing a batch of episodes, and writing them down."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lowtail.adapters.environments import Moment, Move, Simulator, matched
from lowtail.core.transitions import Array, Transitions
from lowtail.errors import InputError
from lowtail.exploration.tables import log_rows
from lowtail.ingest.encoding import decode_states
from lowtail.ingest.names import listed
from lowtail.sim.task import Columns
from lowtail.store import dataset

UNIFORM_ACTIONS = 2


@dataclass(frozen=True)
class Collector:
    """Logs whole episodes, cut off after `steps`."""

    simulator: Simulator
    steps: int
    gamma: float

    def uniform(self, count: int, rng: np.random.Generator) -> pl.DataFrame:
        return self._play(None, np.zeros(count), self.steps, rng)

    def following(
        self, policy: Callable[[Moment], Array], count: int, rng: np.random.Generator
    ) -> pl.DataFrame:
        return self._play(policy, np.zeros(count), 0, rng)

    def exploring(
        self, policy: Callable[[Moment], Array], count: int, reach: int, rng: np.random.Generator
    ) -> pl.DataFrame:
        """Follow `policy`, but for two uniform actions at a state drawn from its occupancy.

        The step is drawn in proportion to γᵗ, among the first `reach`.
        """
        odds = self.gamma ** np.arange(reach)
        starts = rng.choice(reach, count, p=odds / odds.sum())
        return self._play(policy, starts, UNIFORM_ACTIONS, rng)

    def _play(
        self,
        policy: Callable[[Moment], Array] | None,
        starts: Array,
        length: int,
        rng: np.random.Generator,
    ) -> pl.DataFrame:
        """Each episode acts uniformly for `length` steps from its start."""
        labels = np.array(self.simulator.labels)

        def uniform(now: Moment) -> Array:
            return (starts[now.episodes] <= now.step) & (now.step < starts[now.episodes] + length)

        def choose(now: Moment) -> Array:
            drawn = rng.integers(len(labels), size=len(now.episodes))
            return drawn if policy is None else np.where(uniform(now), drawn, policy(now))

        moves = list(self.simulator.play(choose, len(starts), self.steps, self.gamma, rng))

        def joined(part: Callable[[Move], Array]) -> Array:
            return np.concatenate([part(move) for move in moves])

        log = log_rows(
            _joined([move.before.seen for move in moves]),
            _joined([move.following for move in moves]),
            episode=joined(lambda move: move.before.episodes),
            step=joined(lambda move: np.full(len(move.actions), move.before.step)),
            action=labels[joined(lambda move: move.actions)],
            reward=joined(lambda move: move.rewards).astype(float),
            terminated=joined(lambda move: move.terminated),
            truncated=joined(lambda move: move.truncated),
            propensity=np.where(joined(lambda move: uniform(move.before)), 1 / len(labels), 1.0),
        )
        return log.sort("episode", "step")


def log_of_run(run: Path, simulator: Simulator) -> pl.DataFrame:
    """A run's dataset, in the environment's columns and labels."""
    schema, shown = dataset.read_schema(run), list(_sample(simulator))
    data = Transitions.joined([dataset.read_part(run, i) for i in range(dataset.part_count(run))])
    if data.loose or schema.history:
        raise InputError(
            f"To explore from {run}, its logs must be whole episodes, ingested without --history."
        )
    sources = {column: feature for feature, column in matched(schema, shown).items()}
    if missing := [column for column in shown if column not in sources]:
        raise InputError(f"{simulator.name} shows {listed(missing)}, which {run} does not hold.")

    def columns(states: Array) -> dict[str, Any]:
        frame = decode_states(schema, states)
        return {column: frame[sources[column]] for column in shown}

    last = np.isin(np.arange(len(data)), data.last_rows)
    return log_rows(
        columns(data.states),
        columns(data.next_states),
        episode=data.episodes,
        step=data.steps,
        action=np.array(simulator.labels)[simulator.indices(schema)[data.actions]],
        reward=data.rewards,
        terminated=data.terminated,
        truncated=last & ~data.terminated,
        propensity=np.full(len(data), np.nan) if data.propensities is None else data.propensities,
    )


def _sample(simulator: Simulator) -> Columns:
    moves = simulator.play(lambda now: now.episodes, 1, 1, 1.0, np.random.default_rng(0))
    return next(moves).before.seen


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
