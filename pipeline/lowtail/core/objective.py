"""What counts as an episode's return."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtail.core.transitions import Array, Transitions

NEGLIGIBLE = 1e-3
"""With no horizon, the discount below which later rewards no longer matter."""


@dataclass(frozen=True)
class Objective:
    """The return is Σ γᵗ rₜ over the first `horizon` steps, or over all steps if that is None."""

    gamma: float
    horizon: int | None

    @property
    def steps(self) -> int:
        """How many steps decide the return."""
        if self.horizon is not None:
            return self.horizon
        return max(1, math.ceil(math.log(NEGLIGIBLE) / math.log(self.gamma)))

    def reach(self, steps: Any) -> Any:
        """Σ γᵗ over the first `steps` steps, for a number or an array."""
        return steps if self.gamma == 1 else (1 - self.gamma**steps) / (1 - self.gamma)

    def discounts(self, steps: Array) -> Array:
        """The weight of a reward at each of `steps`."""
        weights = self.gamma ** steps.astype(float)
        return weights if self.horizon is None else weights * (steps < self.horizon)

    def earned(self, data: Transitions) -> Array:
        """The discounted sum of the episode's rewards before each row, [N]."""
        paid = data.rewards * self.discounts(data.steps)
        before = np.cumsum(paid) - paid
        return before - before[np.arange(len(data)) - data.steps]

    def bounds(self, rewards: Array, terminated: Array) -> tuple[float, float]:
        """The least and the most that logged rewards could add up to within the horizon."""
        weights = self.discounts(np.arange(self.steps))
        reach = 1 / (1 - self.gamma) if self.horizon is None else weights.sum()
        onward, last = rewards[~terminated], rewards[terminated]
        limits = []
        for sign in (-1, 1):
            most = np.max(sign * onward, initial=-np.inf)
            ending = np.max(sign * last, initial=-np.inf)
            if len(onward):
                ending = max(ending, np.max(most * (weights.cumsum() - weights) + ending * weights))
            limits.append(sign * float(max(most * reach, ending)))
        return limits[0], limits[1]

    def returns(self, data: Transitions) -> tuple[Array, Array]:
        """Each episode's discounted sum, and whether that sum is its full return. Both are [E]."""
        sums = np.add.reduceat(data.rewards * self.discounts(data.steps), data.first_rows)
        last = data.last_rows
        complete = data.terminated[last] | (data.steps[last] + 1 >= self.steps)
        return sums, complete & (not data.loose or self.steps == 1)
