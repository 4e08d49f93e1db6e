"""Playing policies in a Gymnasium environment, many episodes at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lowtail.core.schema import Label, Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.encoding import encode_states
from lowtail.ingest.names import listed
from lowtail.sim.task import Columns

COPIES = 32
"""Of an environment that steps one episode at a time."""
WAVE = 4096
"""Episodes at once, in an environment that has a vector form of its own."""


@dataclass(frozen=True)
class Moment:
    """The episodes that are still running, just before a decision."""

    step: int
    episodes: Array
    seen: Columns
    earned: Array  # the discounted reward so far


@dataclass(frozen=True)
class Move:
    """One decision in each running episode, and what came of it."""

    before: Moment
    actions: Array  # indices into the labels
    rewards: Array
    following: Columns
    terminated: Array
    truncated: Array


class Simulator:
    """An environment with discrete actions, whose observations are seen as named columns."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name, self._options = name, dict(options)
        if name.startswith("lowtail/"):
            import_module("lowtail.envs")
        try:
            with warnings.catch_warnings(action="ignore"):
                single = gym.make(name, **self._options)
        except (gym.error.Error, ImportError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot make the environment {name}: {str(error).partition(' was raised')[0]}\n"
                "Give a registered Id-v0, or module:Id-v0, and its keywords with --env-options."
            ) from None
        single.close()
        assert single.spec is not None
        if not isinstance(single.action_space, spaces.Discrete):
            raise InputError(
                f"{name} has the actions {single.action_space}, and lowtail needs Discrete ones. "
                "Wrap it so that each choice is one number."
            )
        self._spec, self._space = single.spec, single.observation_space
        self._first, count = int(single.action_space.start), int(single.action_space.n)
        numbers = range(self._first, self._first + count)
        self.labels: list[Label] = list(single.metadata.get("action_labels", numbers))
        self.time_limit = single.spec.max_episode_steps
        self._envs: gym.vector.VectorEnv | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._envs is not None:
            self._envs.close()

    def play(
        self,
        choose: Callable[[Moment], Array],
        count: int,
        steps: int,
        gamma: float,
        rng: np.random.Generator,
    ) -> Iterator[Move]:
        """`count` episodes, numbered from 0, and cut off after `steps`."""
        width = min(count, WAVE) if self._spec.vector_entry_point else COPIES
        for first in range(0, count, width or 1):
            envs, earned = self._vector(width), np.zeros(width)
            seen = _columns(self._space, envs.reset(seed=int(rng.integers(2**62)))[0])
            live, step = np.arange(min(width, count - first)), 0
            while len(live):
                now = Moment(step, first + live, _rows(seen, live), earned[live])
                actions = np.zeros(width, int)
                actions[live] = choose(now)
                observations, *outcome, _ = envs.step(actions + self._first)
                rewards, ended, cut_off = (np.asarray(each)[live] for each in outcome)
                seen, step = _columns(self._space, observations), step + 1
                if not np.isfinite(rewards).all():
                    raise InputError(f"{self.name} gave a reward that is NaN or infinite.")
                cut_off = (cut_off | (step == steps)) & ~ended
                yield Move(now, actions[live], 1.0 * rewards, _rows(seen, live), ended, cut_off)
                earned[live] += gamma**now.step * rewards
                live = live[~ended & ~cut_off]

    def indices(self, schema: Schema) -> Array:
        """This environment's index for each action of a run."""
        known = {str(label): index for index, label in enumerate(self.labels)}
        if strange := [name for name in schema.action_names if name not in known]:
            raise InputError(
                f"{self.name} has no action {strange[0]}. It has {listed(known)}. To name its "
                'actions as the logs do, list the names in its metadata["action_labels"].'
            )
        return np.array([known[name] for name in schema.action_names])

    def _vector(self, width: int) -> gym.vector.VectorEnv:
        if self._envs is None or self._envs.num_envs != width:
            self.__exit__()
            self._envs = gym.make_vec(self.name, width, **self._options)
        return self._envs


def matched(schema: Schema, shown: Collection[str]) -> dict[str, str]:
    """The environment's column for each present feature: by name or, for numbers, in order."""
    names = [feature.name for feature in schema.present_features]
    if set(shown) >= set(names):
        return dict(zip(names, names, strict=True))
    if len(shown) != len(names) or any(each.kind == "text" for each in schema.present_features):
        raise InputError(
            f"The environment shows {listed(shown)}, but the run's state is {listed(names)}. "
            "It needs those names or, if they are numbers, as many in that order."
        )
    return dict(zip(names, shown, strict=True))


def present_states(schema: Schema, seen: Columns) -> Array:
    """Observations, encoded as a run's present features."""
    schema = schema.model_copy(update={"features": schema.present_features})
    columns = [seen[name] for name in matched(schema, seen).values()]
    numbers = all(column.dtype.kind != "U" for column in columns)
    return encode_states(schema, np.array(columns, float if numbers else object).T)


def _rows(seen: Columns, rows: Array) -> Columns:
    return {name: column[rows] for name, column in seen.items()}


def _columns(space: spaces.Space[Any], batch: Any) -> Columns:
    """A Dict's keys name its columns. Any other space gives obs_0, obs_1 and so on."""
    if not isinstance(space, spaces.Dict):
        return {f"obs_{i}": column for i, column in enumerate(_flat(space, batch))}
    parts = {key: _flat(part, batch[key]) for key, part in space.items()}
    return {
        key if len(columns) == 1 else f"{key}_{i}": column
        for key, columns in parts.items()
        for i, column in enumerate(columns)
    }


def _flat(space: spaces.Space[Any], batch: Any) -> list[Array]:
    if isinstance(space, spaces.Dict):
        return [column for key, part in space.items() for column in _flat(part, batch[key])]
    if isinstance(space, spaces.Tuple):
        return [column for pair in zip(space, batch, strict=True) for column in _flat(*pair)]
    try:
        values = np.array(batch, str if isinstance(space, spaces.Text) else space.dtype or float)
    except (TypeError, ValueError):
        raise InputError(f"Observations in {space} do not fit in columns. Flatten them.") from None
    return list(values.reshape(len(values), -1).T)
