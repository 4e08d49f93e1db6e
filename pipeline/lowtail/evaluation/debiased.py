"""The main estimate: the model's value of a policy, corrected on held-out rows.

The value J is a smooth function of μ, and μ of the rows that it was fitted on. So one more row
moves J by a known amount, its influence: how much the policy relies on the row's features, times
the error in the model's prediction for it. The held-out rows' mean influence removes the model's
error to first order, the planner's own optimism included, and their spread gives the standard
error. This is double reinforcement learning (Kallus and Uehara, 2020), with the model's occupancy
ratios as weights.

Bias: error that no feature of the model can express stays. Variance: it grows with how much more
the policy relies on a region than the logs do, and not exponentially with the horizon.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lowtail.core.grid import Grid, beyond, slide
from lowtail.core.model import Features
from lowtail.evaluation.flow import Flow, Moment
from lowtail.model.anchors import merge_outcomes
from lowtail.model.fitted import FittedModel, Located

SLOPES = torch.tensor([0.0, 1.0])
"""Of the two channels below the grid. They are the shortfall E(ν − R)⁺, and −E R."""


@dataclass(frozen=True)
class HeldOut:
    """Rows that a model never saw, ready to be compared with its predictions."""

    rows: Located
    parts: Features  # [N]
    sizes: Tensor  # [C]: the training rows behind each sparse feature
    outcome: Tensor  # [N]
    successors: Tensor  # [O]
    rewards: Tensor  # [O]
    spent: Tensor  # [N]: minus the discounted reward before each row
    scale: float  # training rows for each of these

    @classmethod
    def of(cls, model: FittedModel, rows: Located, earned: Tensor) -> HeldOut:
        parts = model.feature_map.parts(rows.seen, rows.actions)
        limit = len(model.outcomes.rewards)
        merged = merge_outcomes(rows.successors, rows.rewards - parts.shift, limit)
        scale = float(model.feature_map.tallies.sum()) / len(rows.actions)
        return cls(rows, parts, model.feature_map.sizes, *merged, -earned, scale)


@dataclass(frozen=True)
class Corrected:
    """Both channels of a policy's value. The estimate is the sum of `contributions`."""

    uncorrected: Tensor  # [2]: the model's own figure, which flatters a policy planned on it
    contributions: Tensor  # [N, 2], with `value` taken out of each start
    value: Tensor  # [2]
    along: Tensor  # [N, 2]: the model's value at each held-out row, at its own step and budget


def correct(flow: Flow, held_out: HeldOut, threshold: float) -> Corrected:
    """Back up the shortfall below `threshold`, and the mean, under the policy of `flow`."""
    grid, outcomes, rows = flow.grid, flow.model.outcomes, held_out.rows
    budgets = grid.points.float()
    at_end = torch.stack([(budgets + threshold).relu(), budgets])[None]
    values = at_end.expand(len(flow.model.start), -1, -1)
    influence = _Influence(held_out)
    along = torch.stack([(held_out.spent + threshold).relu(), held_out.spent], 1).float()
    for now in flow.backwards():
        tables = torch.cat([values, at_end])
        paid = now.discount * outcomes.rewards
        after = slide(tables, grid, outcomes.successors, paid, now.wide, SLOPES)
        dense, sparse = outcomes.integrate(after.flatten(1))
        influence.add(now, grid, tables, dense, sparse)
        moments = now.pairs.combine(dense, sparse).view(-1, 2, now.wide.size)
        moments.clamp_(after.amin(0), after.amax(0))
        if now.pairs.shift.any() or now.wide != grid:
            every, paid = torch.arange(len(moments)), now.discount * now.pairs.shift
            moments = slide(moments, now.wide, every, paid, grid, SLOPES)
        values = torch.zeros_like(values).index_add_(0, now.states, moments * now.chances[:, None])
        here = (rows.seen.steps == now.step).nonzero()[:, 0]
        along[here] = _read(values, grid, rows.anchors[here], held_out.spent[here])
    from_start = values[:, :, -grid.first].double()
    starts, contributions = from_start[rows.anchors[rows.first]], influence.by_row().double()
    value = starts.mean(0) + contributions.sum(0)
    contributions[rows.first] += (starts - value) / len(starts)
    return Corrected(flow.model.start.double() @ from_start, contributions, value, along)


class _Influence:
    """Adds up, over the steps, what each held-out row would change."""

    def __init__(self, held_out: HeldOut) -> None:
        self._held_out, parts = held_out, held_out.parts
        count, width = len(held_out.rewards), parts.dense.shape[1]
        links = parts.cells * count + held_out.outcome[:, None]
        links, self._link_of_row = links.unique(return_inverse=True)
        self._cells, self._outcomes = links // count, links % count
        self._observed = torch.zeros(count * 2, width)
        self._predicted = torch.zeros(width * 2, width)
        self._surprise = torch.zeros(len(links), 2)

    def add(self, now: Moment, grid: Grid, tables: Tensor, dense: Tensor, sparse: Tensor) -> None:
        """One step, given the next values `tables` and the model's weights on them."""
        held_out, size = self._held_out, now.wide.size
        paid = now.discount * held_out.rewards
        after = slide(tables, grid, held_out.successors, paid, now.wide, SLOPES)
        dense_load, sparse_load = now.loadings(grid, len(sparse))
        self._observed.addmm_(after.reshape(-1, size), dense_load.T)
        self._predicted.addmm_(dense.view(-1, size), dense_load.T)
        used = (sparse_load.abs().sum(1)[self._cells] > 1e-7).nonzero()[:, 0]
        cells = self._cells[used]
        error = after.index_select(0, self._outcomes[used])
        error -= sparse.view(-1, 2, size).index_select(0, cells)
        self._surprise[used] += error.mul_(sparse_load.index_select(0, cells)[:, None]).sum(-1)

    def by_row(self) -> Tensor:
        held_out, parts = self._held_out, self._held_out.parts
        count, width = len(held_out.rewards), parts.dense.shape[1]
        predicted = parts.dense @ self._predicted.view(width, 2 * width)
        error = self._observed.view(count, 2, width)[held_out.outcome]
        error -= predicted.view_as(error)
        total = (error * parts.dense[:, None]).sum(-1)
        shares = parts.shares / held_out.sizes[parts.cells]
        total += (self._surprise[self._link_of_row] * shares[..., None]).sum(1)
        return held_out.scale * total


def _read(values: Tensor, grid: Grid, states: Tensor, budgets: Tensor) -> Tensor:
    below, share, excess = grid.bracket(budgets)
    inside = torch.lerp(values[states, :, below], values[states, :, below + 1], share[:, None])
    return inside + beyond(excess[:, None], SLOPES)
