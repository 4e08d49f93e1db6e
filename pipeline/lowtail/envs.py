"""The simulated tasks as Gymnasium environments. Importing this module registers them.

An id is the task's name, as in `lowtail/CombinationLock-v0`. `task_seed=` sets a task's random
structure, and the lock also takes `horizon=` and `actions=`.
"""

from __future__ import annotations

import string
from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from lowtail.core.transitions import Array
from lowtail.sim import TASKS, Columns, Task, gamblers_ruin, placebo
from lowtail.sim.lock import combination_lock

MAKERS: dict[str, Callable[..., Task]] = TASKS | {
    "placebo": placebo,
    "gamblers_ruin": gamblers_ruin,
    "combination_lock": combination_lock,
}
LARGEST = float(np.finfo(np.float32).max)
SAMPLES_A_STATE = 50


class Measurement(spaces.Space[float | None]):
    """A number, or None where it was not measured."""

    is_np_flattenable = False

    def sample(self, mask: Any = None) -> float | None:
        return None if self.np_random.random() < 0.5 else self.np_random.normal()

    def contains(self, x: Any) -> bool:
        return x is None or isinstance(x, float)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Measurement)


class TaskVectorEnv(gym.vector.VectorEnv):
    """Many episodes in step. One that has ended starts again on the next call."""

    def __init__(self, num_envs: int, name: str, task_seed: int = 0, **options: Any) -> None:
        self.task, self.num_envs = MAKERS[name](task_seed, **options), num_envs
        self.metadata = {"action_labels": self.task.labels.tolist(), "render_modes": []}
        self.single_action_space = spaces.Discrete(len(self.task.labels))
        self.action_space = batch_space(self.single_action_space, num_envs)
        every = np.repeat(np.arange(self.task.dynamics.end), SAMPLES_A_STATE)
        noise = np.zeros((len(every), self.task.wandering))
        self.single_observation_space = _space(
            self.task.see(every, noise, np.random.default_rng(0))
        )

    @cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._states, self._noise = self.task.begin(self.num_envs, self.np_random)
        self._steps, self._over = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._observations(), {}

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        task, fresh = self.task, self._over
        self._steps[fresh] = 0
        self._states, self._noise, rewards, ended = task.move(
            self._steps, self._states, self._noise, np.asarray(actions), self.np_random
        )
        self._states[fresh], self._noise[fresh] = task.begin(fresh.sum(), self.np_random)
        self._steps += ~fresh
        ended &= ~fresh
        self._over = ended | (self._steps == task.horizon)
        return self._observations(), rewards * ~fresh, ended, self._over & ~ended, {}

    def _observations(self) -> Any:
        seen = self.task.see(self._states, self._noise, self.np_random)
        if isinstance(self.single_observation_space, spaces.Box):
            return np.column_stack(list(seen.values())).astype(np.float32)
        return {k: v if v.dtype.kind == "U" else v.astype(float) for k, v in seen.items()}


class TaskEnv(gym.Env[Any, int]):
    """One episode at a time."""

    def __init__(self, name: str, task_seed: int = 0, **options: Any) -> None:
        self._batch = batch = TaskVectorEnv(1, name, task_seed, **options)
        self.task, self.metadata = batch.task, batch.metadata
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        return _first(self.observation_space, self._batch.reset()[0]), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        seen, rewards, ended, cut_off, _ = self._batch.step(np.array([action]))
        observation = _first(self.observation_space, seen)
        return observation, float(rewards[0]), bool(ended[0]), bool(cut_off[0]), {}


def _space(seen: Columns) -> spaces.Space[Any]:
    """A vector where the columns are obs_0, obs_1 and so on, and else the columns by name."""
    if list(seen) == [f"obs_{i}" for i in range(len(seen))]:
        return spaces.Box(-LARGEST, LARGEST, (len(seen),))
    return spaces.Dict([(name, _column_space(values)) for name, values in seen.items()])


def _column_space(values: Array) -> spaces.Space[Any]:
    if values.dtype.kind == "U":
        return spaces.Text(values.dtype.itemsize, min_length=0, charset=string.printable)
    return (
        Measurement() if np.isnan(values).any() else spaces.Box(-LARGEST, LARGEST, (), np.float64)
    )


def _first(space: spaces.Space[Any], batch: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _first(part, batch[name]) for name, part in space.items()}
    if isinstance(space, spaces.Box):
        return np.array(batch[0])
    return None if batch[0] != batch[0] else batch[0].item()


for _name in MAKERS:
    gym.register(
        f"lowtail/{_name.title().replace('_', '')}-v0",
        entry_point=f"{__name__}:TaskEnv",
        vector_entry_point=f"{__name__}:TaskVectorEnv",
        kwargs={"name": _name},
    )
