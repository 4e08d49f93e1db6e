"""One step of dynamic programming on the budgeted problem.

Two functions of the state and the budget b are carried together, as channels. For the return R
from that state on, the shortfall is E(b − R)⁺ and the leftover is E(b − R). Both obey

    V(s, b) = E[γ V(s′, (b − r) / γ)].
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lowtail.core.grid import Grid, beyond, slide
from lowtail.core.model import Features, LowRankModel, pieces
from lowtail.core.objective import Objective

SHORTFALL, LEFTOVER, SQUARE = range(3)
WIDEST = 2.0


@dataclass(frozen=True)
class Rule:
    """How actions are scored.

    The penalty is min(α √(φᵀ Σ⁻¹ φ), 2) times `scale` or, without one, times the standard deviation
    of the next shortfall. A negative α makes it a bonus.
    """

    alpha: float = 0.0
    scale: float | None = None
    tie: float = 1e-5  # the shortfall that one unit of mean return is worth
    neutral: bool = False  # the threshold is infinite, so the shortfall is the leftover

    def slopes(self, device: torch.device) -> Tensor:
        """Each channel's slope below the grid."""
        return torch.tensor([float(self.neutral), 1.0], device=device)

    def score(self, values: Tensor) -> Tensor:
        """What the policy minimises, from values [..., 2, B]."""
        return torch.add(values[..., SHORTFALL, :], values[..., LEFTOVER, :], alpha=self.tie)

    def penalise(self, moments: Tensor, bounds: Tensor, width: Tensor) -> Tensor:
        """Action values [..., 2, B], from the moments [..., 3, B] of what follows, in place.

        A signed μ can predict an expectation that no distribution has, and the planner would seek
        it out. So each is held within the outcomes' own `bounds` [2, ..., 2, B].
        """
        shortfall, values = moments[..., SHORTFALL, :], moments[..., :SQUARE, :]
        size = (self.alpha * width).clamp(-WIDEST, WIDEST)[..., None]
        if self.scale is None:
            variance = moments[..., SQUARE, :].addcmul_(shortfall, shortfall, value=-1)
            penalty = variance.abs_().sqrt_().mul_(size)
        else:
            penalty = size * self.scale
        values.clamp_(bounds[0], bounds[1])
        shortfall.add_(penalty)
        return values


@dataclass(frozen=True)
class Weights:
    """w(b) for one step, so that the moments of what follows (s, a) are φ(s, a)ᵀ w(b − shift)."""

    dense: Tensor  # [D, 3, B]
    sparse: Tensor  # [C, 3, B]
    bounds: Tensor  # [2, 2, B]: the least and the most that any outcome gives
    grid: Grid

    @cached_property
    def _dense_by_budget(self) -> Tensor:
        """For each budget, w there and at the next one: [B − 1, D, 3 × 2]."""
        return self.dense.unfold(-1, 2, 1).permute(2, 0, 1, 3).flatten(2).contiguous()

    def at(self, pairs: Features, budgets: Tensor, rule: Rule) -> Tensor:
        """Action values [P, 2] of pairs that each have a budget of their own."""
        below, share, excess = self.grid.bracket(budgets - pairs.shift)
        neighbours = self.sparse.unfold(-1, 2, 1)[pairs.cells, :, below[:, None]]
        moments = (neighbours * pairs.shares[..., None, None]).sum(1)
        if len(self.dense):
            table = self._dense_by_budget
            entries = below[:, None] * table.shape[1] + torch.arange(table.shape[1])
            moments += torch.nn.functional.embedding_bag(
                entries, table.flatten(0, 1), mode="sum", per_sample_weights=pairs.dense
            ).view_as(moments)
        bounds = self.bounds.unfold(-1, 2, 1)[:, :, below].transpose(1, 2)
        values = rule.penalise(moments, bounds, pairs.width)
        inside = torch.lerp(values[..., 0], values[..., 1], share[:, None])
        return inside + beyond(excess[:, None], rule.slopes(excess.device))


@dataclass(frozen=True)
class Backup:
    """The Bellman operator of one model, for every budget at once.

    A step is known by `left`, the number of steps that follow it.
    """

    model: LowRankModel
    grid: Grid
    objective: Objective
    rule: Rule

    @cached_property
    def _slopes(self) -> Tensor:
        return self.rule.slopes(self.model.start.device)

    def grid_for(self, steps: int) -> Grid:
        """The budgets of a table with so many steps still to pay."""
        return self.grid.paced(self.objective.reach(steps))

    def at_end(self, grid: Grid) -> Tensor:
        """The values [1, 2, B] once nothing follows."""
        return beyond(grid.points.float().to(self._slopes.device), self._slopes[:, None])[None]

    def weights(self, following: Tensor, left: int) -> Weights:
        """w(b), given the values [K, 2, B] of the next step."""
        outcomes, wide = self.model.outcomes, self.grid_for(left + 1).less(*self.model.shift_range)
        following, grid = self._discounted(following, self.grid_for(left))
        tables = torch.cat([following, self.at_end(grid)])
        after = slide(tables, grid, outcomes.successors, outcomes.rewards, wide, self._slopes)
        moments = torch.cat([after, after[:, SHORTFALL, None].square()], 1)
        dense, sparse = outcomes.integrate(moments.flatten(1))
        shape, bounds = moments.shape[1:], torch.stack([after.amin(0), after.amax(0)])
        return Weights(dense.unflatten(1, shape), sparse.unflatten(1, shape), bounds, wide)

    def __call__(self, following: Tensor, left: int) -> tuple[Tensor, Tensor]:
        """The values [K, 2, B] and the best actions [K, B], given the next values."""
        weights, grid = self.weights(following, left), self.grid_for(left + 1)
        table, usable = self.model.at(self.objective.steps - 1 - left)
        width = usable.shape[1] * weights.grid.size * 3 if usable.is_cpu else 0
        found = (self._best(table[i], usable[i], weights, grid) for i in pieces(len(usable), width))
        values, actions = map(torch.cat, zip(*found, strict=True))
        return values, actions

    def _best(
        self, table: Features, usable: Tensor, weights: Weights, grid: Grid
    ) -> tuple[Tensor, Tensor]:
        states, actions = usable.nonzero(as_tuple=True)
        pairs = table.pick(states, actions)
        moments = pairs.combine(weights.dense.flatten(1), weights.sparse.flatten(1))
        moments = moments.unflatten(1, weights.dense.shape[1:])
        values = self.rule.penalise(moments, weights.bounds, pairs.width)
        if self.model.shift_range != (0.0, 0.0):
            every = torch.arange(len(states), device=states.device)
            values = slide(values, weights.grid, every, pairs.shift, grid, self._slopes)
        best = _least(self.rule.score(values), states, len(usable))
        return values.gather(0, best[:, None].expand(-1, 2, -1)), actions[best]

    def _discounted(self, values: Tensor, grid: Grid) -> tuple[Tensor, Grid]:
        """γ V(b / γ), and the budgets that it is tabulated on."""
        gamma = self.objective.gamma
        if gamma == 1:
            return values, grid
        nearer = replace(grid, origin=gamma * grid.origin)
        below, share, excess = grid.bracket(nearer.points.to(values.device) / gamma)
        inside = torch.lerp(values[..., below], values[..., below + 1], share)
        return gamma * (inside + beyond(excess, self._slopes[:, None])), nearer


def _least(scores: Tensor, states: Tensor, count: int) -> Tensor:
    """For each state and budget, the first of its pairs with the least score: [K, B]."""
    index = states[:, None].expand_as(scores)
    least = scores.new_full((count, scores.shape[1]), torch.inf)
    least.scatter_reduce_(0, index, scores, "amin")
    position = torch.arange(len(scores), device=scores.device, dtype=scores.dtype)[:, None]
    rank = (scores - least[states]).sign_().mul_(len(scores)).add_(position)
    return least.fill_(torch.inf).scatter_reduce_(0, index, rank, "amin").long()
