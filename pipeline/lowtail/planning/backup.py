"""One step of dynamic programming on the budgeted problem.

Two functions of the state and the budget b are carried together, as channels. For the return R
from that state on, the shortfall is E(b − R)⁺ and the leftover is E(b − R). Both obey

    V(s, b) = E[γ V(s′, (b − r) / γ)].
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lowtail.core.grid import Grid, beyond, slide
from lowtail.core.model import Features, LowRankModel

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
    """The Bellman operator of one model, for every budget at once."""

    model: LowRankModel
    grid: Grid
    gamma: float
    rule: Rule

    @cached_property
    def _slopes(self) -> Tensor:
        return self.rule.slopes(self.model.start.device)

    @cached_property
    def at_end(self) -> Tensor:
        """The values [1, 2, B] once nothing follows."""
        budgets = self.grid.points.float().to(self._slopes.device)
        return beyond(budgets, self._slopes[:, None])[None]

    def weights(self, following: Tensor) -> Weights:
        """w(b), given the values [K, 2, B] of the next step."""
        outcomes, wide = self.model.outcomes, self.grid.less(*self.model.shift_range)
        tables = torch.cat([self._discounted(following), self.at_end])
        after = slide(tables, self.grid, outcomes.successors, outcomes.rewards, wide, self._slopes)
        moments = torch.cat([after, after[:, SHORTFALL, None].square()], 1)
        dense, sparse = outcomes.integrate(moments.flatten(1))
        shape, bounds = moments.shape[1:], torch.stack([after.amin(0), after.amax(0)])
        return Weights(dense.unflatten(1, shape), sparse.unflatten(1, shape), bounds, wide)

    def __call__(self, following: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The values [K, 2, B] and the best actions [K, B] at `step`, given the next values."""
        weights, (table, usable) = self.weights(following), self.model.at(step)
        states, actions = usable.nonzero(as_tuple=True)
        pairs = table.pick(states, actions)
        moments = pairs.combine(weights.dense.flatten(1), weights.sparse.flatten(1))
        moments = moments.unflatten(1, weights.dense.shape[1:])
        values = self.rule.penalise(moments, weights.bounds, pairs.width)
        if self.model.shift_range != (0.0, 0.0):
            every = torch.arange(len(states), device=states.device)
            values = slide(values, weights.grid, every, pairs.shift, self.grid, self._slopes)
        best = _least(self.rule.score(values), states, len(following))
        return values.gather(0, best[:, None].expand(-1, 2, -1)), actions[best]

    def _discounted(self, values: Tensor) -> Tensor:
        """γ V(b / γ)."""
        if self.gamma == 1:
            return values
        below, share, excess = self.grid.bracket(self.grid.points.to(values.device) / self.gamma)
        inside = torch.lerp(values[..., below], values[..., below + 1], share)
        return self.gamma * (inside + beyond(excess, self._slopes[:, None]))


def _least(scores: Tensor, states: Tensor, count: int) -> Tensor:
    """For each state and budget, the first of its pairs with the least score: [K, B]."""
    index = states[:, None].expand_as(scores)
    least = scores.new_full((count, scores.shape[1]), torch.inf)
    least.scatter_reduce_(0, index, scores, "amin")
    position = torch.arange(len(scores), device=scores.device, dtype=scores.dtype)[:, None]
    rank = (scores - least[states]).sign_().mul_(len(scores)).add_(position)
    return least.fill_(torch.inf).scatter_reduce_(0, index, rank, "amin").long()
