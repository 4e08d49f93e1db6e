"""A run's policy, in the user's own columns, labels and sign."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import UNSEEN, Array
from lowtail.errors import InputError
from lowtail.ingest.encoding import (
    PastStep,
    decode_actions,
    encode_allowed,
    encode_states,
    encode_with_history,
)
from lowtail.planning.policy import Choices
from lowtail.stages.serving import Served, load_served


@dataclass(frozen=True)
class Decisions:
    """One entry for each row."""

    actions: Array  # the user's labels
    shortfall: Array  # by how much the episode is expected to miss the threshold, pessimistically
    runner_up: Array  # labels, or None where no second action is allowed and supported
    supported: Array  # False where the logs say too little, and the action is a fallback


class Policy:
    """Chooses actions from raw observations, the step, and the reward so far. See `load_policy`."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self.schema: Schema = served.schema
        self.objective: Objective = served.objective

    @property
    def threshold(self) -> float | None:
        """The total that each episode aims for. A policy that seeks the mean has none."""
        threshold = self._served.threshold
        return None if math.isinf(threshold) else self.schema.sign * threshold

    def act(
        self, observations: object, step: Any = None, reward_so_far: Any = None, allowed: Any = None
    ) -> Array:
        """The action for each row, as `decide` gives it."""
        states = encode_states(self.schema, observations)
        return decode_actions(
            self.schema, self._choose(states, step, reward_so_far, allowed).actions
        )

    def decide(
        self, observations: object, step: Any = None, reward_so_far: Any = None, allowed: Any = None
    ) -> Decisions:
        """Decisions for a frame of raw rows, or an array in the order of the state columns.

        `step` counts from 0, and `reward_so_far` is the discounted sum before this step. Each is a
        scalar or one value a row. `allowed` is a mask, or lists of labels.
        """
        states = encode_states(self.schema, observations)
        return self.decide_encoded(states, step, reward_so_far, allowed)

    def decide_encoded(
        self, states: Array, step: Any, reward_so_far: Any, allowed: Any
    ) -> Decisions:
        """`decide`, for states that `lowtail.ingest` has encoded."""
        choices = self._choose(states, step, reward_so_far, allowed)
        runner_up = decode_actions(self.schema, choices.runners_up).astype(object)
        runner_up[choices.runners_up < 0] = None
        novel = (states[:, np.array(self.schema.category_counts) > 0] == UNSEEN).any(1)
        actions = decode_actions(self.schema, choices.actions)
        return Decisions(actions, choices.shortfalls, runner_up, choices.supported & ~novel)

    def episode(self) -> Episode:
        """A new live episode."""
        return Episode(self)

    def _choose(self, states: Array, step: Any, reward_so_far: Any, allowed: Any) -> Choices:
        count, horizon = len(states), self.objective.horizon
        if horizon == 1:
            step, reward_so_far = (0 if x is None else x for x in (step, reward_so_far))
        steps, sums = _per_row("step", step, count), _per_row("reward_so_far", reward_so_far, count)
        wrong = (steps < 0) | (steps != np.floor(steps)) | (steps >= (horizon or 2**53))
        if wrong.any():
            span = f"from 0 to {horizon - 1}" if horizon else "from 0"
            raise InputError(f"step is {steps[wrong][0]:g}. It must be a whole number {span}.")
        mask = np.array(encode_allowed(self.schema, allowed, count))
        return self._served.decide(states, steps.astype(int), self.schema.sign * sums, mask)


class Episode:
    """Keeps the step, the sum and the history of one live episode: `act`, `record`, and repeat."""

    def __init__(self, policy: Policy) -> None:
        self.step = 0
        self.reward_so_far = 0.0
        self._policy = policy
        self._past: deque[PastStep] = deque(maxlen=policy.schema.history)
        self._pending: tuple[object, object] | None = None

    def decide(self, observation: object, allowed: Any = None) -> Decisions:
        """The decision for one observation: a dict, a one-row frame, or a sequence of values."""
        states = encode_with_history(self._policy.schema, observation, self._past)
        if len(states) != 1:
            raise InputError(f"An episode takes one observation at a time, not {len(states)}.")
        decisions = self._policy.decide_encoded(states, self.step, self.reward_so_far, allowed)
        self._pending = deepcopy(observation), decisions.actions.tolist()[0]
        return decisions

    def act(self, observation: object, allowed: Any = None) -> Any:
        """The action's label."""
        return self.decide(observation, allowed).actions.tolist()[0]

    def record(self, reward: float, action: object = None) -> None:
        """Finish the step with its reward, or cost. Give `action` if another one was taken."""
        if self._pending is None:
            raise InputError("record follows act or decide, once for each step.")
        amount, (observation, advised) = float(_per_row("reward", reward, 1)[0]), self._pending
        self._past.append(PastStep(observation, advised if action is None else action, amount))
        self.reward_so_far += self._policy.objective.gamma**self.step * amount
        self.step, self._pending = self.step + 1, None


def load_policy(
    run: str | os.PathLike[str],
    name: str = "rep-lcb",
    *,
    tau: float | None = None,
    min_mean: float | None = None,
    phi: Callable[..., Any] | str | None = None,
) -> Policy:
    """A policy of a run. `name` picks a baseline, and `tau` or `min_mean` another threshold.

    Nothing is refitted, and only the policies in the run's summary have been evaluated. A run that
    was fitted on a `phi` of your own needs it again.
    """
    given = {"tau": tau, "min_mean": min_mean, "phi": phi}
    return Policy(load_served(run, name, {k: v for k, v in given.items() if v is not None}))


def _per_row(name: str, value: Any, count: int) -> Array:
    if value is None:
        raise InputError(f"{name} is needed, and is never assumed to be 0. Pass {name}=.")
    try:
        values = np.broadcast_to(np.asarray(value, float), count).copy()
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, or one for each of the {count} rows.") from None
    if not np.isfinite(values).all():
        raise InputError(f"{name} is empty or infinite in row {np.argmin(np.isfinite(values))}.")
    return values
