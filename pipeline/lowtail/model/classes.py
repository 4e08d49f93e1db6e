"""The hypothesis classes for φ.

Every class blends counts with a prior. A pair in a cell that holds n rows of its action takes the
share n / (n + κ) from those rows, and the rest from:

- block: the same cell under the logging policy, so thin evidence falls back on current practice;
- smooth: a ridge regression on the network's features, with the predicted reward taken out first.

With κ = ∞ the smooth class counts nothing. A linear MDP is that, with the user's features.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lowtail.model.representation import Seen

Family = Literal["block", "smooth", "linear"]
RIDGE = 0.1


@dataclass(frozen=True)
class Hypothesis:
    """One class, at one rank."""

    family: Family
    strength: float  # κ
    cells: Tensor  # the cell of each cluster
    periods: Tensor  # the period of each step, where counts are kept apart by the step

    @property
    def counted(self) -> bool:
        return math.isfinite(self.strength)

    @property
    def cell_count(self) -> int:
        return int(self.cells.max()) + 1

    @property
    def name(self) -> str:
        if not self.counted:
            return self.family
        periods = int(self.periods.max()) + 1
        timing = f" in {periods} periods" if periods > 1 else ""
        return f"{self.family}, {self.cell_count} cells{timing}, prior of {self.strength:g} rows"

    def shares_cells(self, other: Hypothesis) -> bool:
        """Whether this differs from `other` in its prior at most."""
        same = torch.equal(self.cells, other.cells) and torch.equal(self.periods, other.periods)
        return same or not self.counted

    def slots(self, seen: Seen) -> Tensor:
        """Each state's cell and period, as one index."""
        period = self.periods[seen.steps.clamp(max=len(self.periods) - 1)]
        return period * self.cell_count + self.cells[seen.clusters]


def gram(features: Tensor) -> Tensor:
    """Σ φφᵀ, in double precision."""
    total = torch.zeros(features.shape[1], features.shape[1], dtype=torch.float64)
    for chunk in map(Tensor.double, features.split(4096)):
        total.addmm_(chunk.T, chunk)
    return total


def whitening(second_moment: Tensor) -> Tensor:
    """W with W Wᵀ = (Σ φφᵀ + λI)⁻¹, for φ followed by a constant that is not penalised.

    The free constant makes every pair's weights on the outcomes sum to one.
    """
    ridge = torch.full((len(second_moment),), RIDGE, dtype=torch.float64)
    ridge[-1:] = 0
    factor = torch.linalg.cholesky(second_moment + ridge.diag())
    return torch.linalg.inv(factor).T.float().contiguous()


def with_constant(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 1), value=1.0)
