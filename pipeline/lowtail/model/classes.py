"""The hypothesis classes for φ, and the choice among them on held-out episodes.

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

from lowtail.core.grid import Grid, slide
from lowtail.model.representation import Seen

Family = Literal["block", "smooth", "linear"]
STRENGTHS = (0.5, 2.0, 8.0, 32.0, 128.0)
THRESHOLDS = 24
RIDGE = 0.1
ONWARD = 3.0
"""In the held-out error, the weight of the next state beside that of the shortfalls."""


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

    def slots(self, seen: Seen) -> Tensor:
        """Each state's cell and period, as one index."""
        period = self.periods[seen.steps.clamp(max=len(self.periods) - 1)]
        return period * self.cell_count + self.cells[seen.clusters]


def whitening(features: Tensor) -> Tensor:
    """W with W Wᵀ = (Σ φφᵀ + λI)⁻¹, for φ followed by a constant that is not penalised.

    The free constant makes every pair's weights on the outcomes sum to one.
    """
    gram = sum(chunk.double().T @ chunk.double() for chunk in features.split(16_384))
    ridge = torch.full((features.shape[1],), RIDGE, dtype=torch.float64)
    ridge[-1] = 0
    factor = torch.linalg.cholesky(gram + ridge.diag())
    return torch.linalg.inv(factor).T.float().contiguous()


def with_constant(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


@dataclass(frozen=True)
class Trial:
    """Predicting the shortfall of each held-out row's backed-up value, at many thresholds."""

    seen: Seen
    actions: Tensor
    values: Tensor  # [N]: the reward, plus the value of the next state
    onward: Tensor  # [N, ...]: where the next state lies in the embedding
    features: Tensor  # [N, D] of the smooth class
    shift: Tensor  # [N]
    held_out: Tensor  # [N] bool: rows that the network never saw
    weights: Tensor  # [N]: rare actions count for more, as the planner may well choose them

    def errors(self, partitions: list[tuple[Tensor, Tensor]]) -> list[tuple[Hypothesis, float]]:
        """Each class's held-out squared error, as a share of the targets' variance."""
        low, high = torch.quantile(self.values[:100_000], torch.tensor([0.002, 0.998])).tolist()
        step = (high - low) / THRESHOLDS or 1.0
        grid = Grid(step, math.ceil(low / step), THRESHOLDS + 1)
        shift = self.shift - self.shift.median()
        shift = shift.clamp(-2 * THRESHOLDS * step, 2 * THRESHOLDS * step)
        wide = grid.less(float(shift.min()), float(shift.max()))
        plain = (grid.points.float() - self.values[:, None]).relu()
        shifted = (wide.points.float() - (self.values - shift)[:, None]).relu()
        onward = self.onward - self.onward.mean(0)
        onward = onward * (ONWARD * plain.var(0).sum() / (onward.var(0).sum() + 1e-12)).sqrt()
        plain, shifted = torch.cat([plain, onward], 1), torch.cat([shifted, onward], 1)
        truth, weights = plain[self.held_out], self.weights[self.held_out]
        total = weights @ (truth - truth.mean(0)).square().sum(1) + 1e-12

        def unshifted(table: Tensor) -> Tensor:
            rows, amounts = torch.arange(len(table)), shift[self.held_out]
            hinges = slide(table[:, None, : wide.size], wide, rows, amounts, grid, torch.zeros(1))
            return torch.cat([hinges[:, 0], table[:, wide.size :]], 1)

        white = self.features @ whitening(self.features[~self.held_out])
        smooth = unshifted(
            white[self.held_out] @ (white[~self.held_out].T @ shifted[~self.held_out])
        )
        error = weights @ (truth - smooth).square().sum(1) / total
        errors = [(Hypothesis("smooth", math.inf, *partitions[0]), float(error))]
        for cells, periods in partitions:
            pairs = Hypothesis("block", 0.0, cells, periods).slots(self.seen)
            pairs = (pairs * (int(self.actions.max()) + 1) + self.actions).unique(False, True)[1]
            pooled, _ = self._others(plain, cells[self.seen.clusters])
            counted, counts = self._others(plain, pairs)
            options: list[tuple[Family, Tensor, Tensor]] = [
                ("block", pooled, counted),
                ("smooth", smooth, unshifted(self._others(shifted, pairs)[0])),
            ]
            for family, prior, local in options:
                miss, move = truth - prior, local - prior
                a, b, c = miss.square().sum(1), (miss * move).sum(1), move.square().sum(1)
                for strength in STRENGTHS:
                    share = counts / (counts + strength)
                    error = weights @ (a - 2 * share * b + share**2 * c) / total
                    errors.append((Hypothesis(family, strength, cells, periods), float(error)))
        return errors

    def _others(self, targets: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """For each held-out row, the mean target of the others in its group, and their count."""
        own = groups[self.held_out]
        sums = targets.new_zeros(int(groups.max()) + 1, targets.shape[1])
        sums.index_add_(0, groups, targets)
        counts = torch.bincount(groups)[own].float() - 1
        means = (sums[own] - targets[self.held_out]) / counts.clamp(min=1)[:, None]
        return torch.where(counts[:, None] > 0, means, targets.mean(0)), counts
