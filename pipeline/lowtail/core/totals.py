"""What the logs' rewards add up to, episode by episode."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lowtail.core.objective import Objective
from lowtail.core.transitions import Array, Transitions


@dataclass(frozen=True)
class Totals:
    """All that is kept of every part at once: a few bytes an episode."""

    returns: Array  # [E]: of the episodes that have a full return
    groups: Array  # [E]
    episodes: int  # those that were cut off included
    group_count: int
    largest: float  # the size of any reward
    bounds: tuple[float, float]  # what the rewards and the horizon allow

    @classmethod
    def of(cls, parts: Iterable[Transitions], objective: Objective) -> Totals:
        returns, groups, extremes, episodes, count = [], [], [], 0, 0
        for part in parts:
            sums, complete = objective.returns(part)
            returns.append(sums[complete])
            groups.append(part.groups[part.first_rows][complete])
            episodes, count = episodes + len(sums), max(count, int(part.groups.max()) + 1)
            for ended in np.unique(part.terminated):
                rewards = part.rewards[part.terminated == ended]
                extremes += [(rewards.min(), ended), (rewards.max(), ended)]
        rewards, ends = map(np.array, zip(*extremes, strict=True))
        limits = float(np.abs(rewards).max()), objective.bounds(rewards, ends)
        return cls(np.concatenate(returns), np.concatenate(groups), episodes, count, *limits)
