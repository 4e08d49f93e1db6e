"""The search for the threshold: CVaR_τ(R) = max_b [b − E(b − R)⁺ / τ]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtail.core.transitions import Array
from lowtail.planning.sweep import Plan

TIED = 1e-4
"""Planned CVaRs within this share of the grid's span are tied, and the mean decides."""


@dataclass(frozen=True)
class Plans:
    """One model's solutions: for every finite threshold, and for an infinite one."""

    budgeted: Plan
    neutral: Plan
    floor: float  # no policy can earn less


@dataclass(frozen=True)
class Aim:
    """A threshold, with the planner's own figures for the policy that aims for it."""

    threshold: float  # infinite for the risk-neutral policy
    planned_cvar: float
    planned_mean: float


@dataclass(frozen=True)
class Curves:
    """The planned shortfall and mean from the start, for each threshold."""

    thresholds: Array  # [B]
    shortfall: Array  # [B]
    mean: Array  # [B]
    neutral: Aim  # at τ = 1
    floor: float

    @classmethod
    def of(cls, members: Sequence[Plans]) -> Curves:
        """The average over several models' plans, on the first one's grid."""
        thresholds = members[0].budgeted.thresholds.numpy()
        shortfalls, means = [], []
        for plan in (member.budgeted for member in members):
            own = plan.thresholds.numpy()
            above = np.maximum(thresholds - own[-1], 0)
            shortfalls.append(np.interp(thresholds, own, plan.shortfall.numpy()) + above)
            means.append(np.interp(thresholds, own, plan.mean.numpy()))
        top = np.mean([(-m.neutral.shortfall[0], m.neutral.mean[0]) for m in members], 0)
        neutral, floor = Aim(math.inf, *top.tolist()), min(member.floor for member in members)
        return cls(thresholds, np.mean(shortfalls, 0), np.mean(means, 0), neutral, floor)

    def bound(self, tau: float) -> Array:
        """b − V(b) / τ for each threshold b."""
        return self.thresholds - self.shortfall / tau

    def search(self, tau: float, min_mean: float = -math.inf) -> Aim:
        """The threshold with the best planned CVaR, of those whose planned mean is high enough.

        The mean alone decides at τ = 1, where no finite threshold keeps `min_mean`, and where no
        policy lifts the tail off the floor.
        """
        bound = np.where(self.mean >= min_mean, self.bound(tau), -np.inf)
        if tau == 1:
            return self.neutral
        tied = bound >= bound.max() - TIED * np.ptp(self.thresholds)
        best = np.argmax(np.where(tied, self.mean, -np.inf))
        if math.isinf(bound[best]) or self.thresholds[best] <= self.floor:
            return Aim(math.inf, float(self.bound(tau).max()), self.neutral.planned_mean)
        return Aim(float(self.thresholds[best]), float(bound[best]), float(self.mean[best]))
