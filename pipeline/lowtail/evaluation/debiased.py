"""The main estimate: the model's value of a policy, corrected on held-out rows.

The value J is a smooth function of μ, and μ of the rows that it was fitted on. So one more row
moves J by a known amount, its influence: how much the policy relies on the row's features, times
the error in the model's prediction for it. The held-out rows' mean influence removes the model's
error to first order, the planner's own optimism included, and their spread gives the standard
error. This is double reinforcement learning (Kallus and Uehara, 2020), with the model's occupancy
ratios as weights.

Its variance grows with how much more the policy relies on a region than the logs do, and not
exponentially with the horizon. Its bias is the error that no feature of the model can express. A
second correction, which weighs every anchor and action apart, sees that error at a higher variance.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lowtail.core.grid import Grid, beyond, slide
from lowtail.core.model import pieces
from lowtail.evaluation.flow import Flow, Moment
from lowtail.model.anchors import merge_outcomes
from lowtail.model.fitted import FeatureMap, FittedModel, Located
from lowtail.model.representation import CHUNK

KEPT_FEATURES = 12_000_000
RARE_ROWS = 3
QUANTILES = 3
GOLDEN = 0.618034
SLOPES = torch.tensor([0.0, 1.0])
"""Of the two channels below the grid. They are the shortfall E(ν − R)⁺, and −E R."""


@dataclass(frozen=True)
class HeldOut:
    """Rows that a model never saw, ready to be compared with its predictions."""

    rows: Located
    phi: FeatureMap
    kept: list[Tensor]  # the dense features of each chunk of rows, unless they are too many
    cells: Tensor  # [N, S]: the sparse features...
    shares: Tensor  # ...and their values
    outcome: Tensor  # [N]
    successors: Tensor  # [O]
    rewards: Tensor  # [O]
    spent: Tensor  # [N]: minus the discounted reward before each row
    scale: float  # training rows for each of these
    expected: Tensor | None  # [K, A]: how many of these rows to expect, if the model is stationary

    @classmethod
    def of(cls, model: FittedModel, rows: Located, earned: Tensor) -> HeldOut:
        phi, kept, rest = model.feature_map, list[Tensor](), []
        for chunk in rows.chunks(CHUNK):
            parts = phi.parts(chunk.seen, chunk.actions)
            kept += [parts.dense] * (len(rows.actions) * phi.dense_size <= KEPT_FEATURES)
            rest.append((parts.cells, parts.shares, parts.shift))
        cells, shares, shift = map(torch.cat, zip(*rest, strict=True))
        merged = merge_outcomes(rows.successors, rows.rewards - shift, len(model.outcomes.rewards))
        scale = float(phi.tallies.sum()) / len(rows.actions)
        visits = torch.bincount(rows.anchors, minlength=len(model.anchors))[:, None]
        expected = visits * model.practice(0).clamp(min=1e-3) if model.stationary else None
        return cls(rows, phi, kept, cells, shares, *merged, -earned, scale, expected)

    def dense(self) -> Iterable[Tensor]:
        """The dense features, a chunk at a time."""
        again = (self.phi.parts(each.seen, each.actions).dense for each in self.rows.chunks(CHUNK))
        return self.kept or again


@dataclass(frozen=True)
class Corrected:
    """Both channels of a policy's value. The estimate is the sum of `contributions`."""

    uncorrected: Tensor  # [2]: the model's own figure, which flatters a policy planned on it
    contributions: Tensor  # [N, 2], with `value` taken out of each start
    value: Tensor  # [2]
    by_pair: Tensor  # [N, 2]: what weighing each anchor and action apart would add to the estimate
    along: Tensor  # [N, 2]: the model's value at each held-out row, at its own step and budget


def correct(flow: Flow, held_out: HeldOut, threshold: float) -> Corrected:
    """Back up the shortfall below `threshold`, and the mean, under the policy of `flow`."""
    outcomes, rows, influence = flow.model.outcomes, held_out.rows, _Influence(held_out)

    def at_end(budgets: Tensor) -> Tensor:
        return torch.stack([(budgets + threshold).relu(), budgets]).float()

    values, along = torch.empty(0), at_end(held_out.spent).T.contiguous()
    by_pair = torch.zeros_like(along)
    for now in flow.backwards():
        end = at_end(now.following.points)[None]
        values = values if len(values) else end.expand(len(flow.model.start), -1, -1)
        tables = torch.cat([values, end])
        paid = now.discount * outcomes.rewards
        after = slide(tables, now.following, outcomes.successors, paid, now.wide, SLOPES)
        dense, sparse = outcomes.integrate(after.flatten(1))
        influence.add(now, tables, dense, sparse)
        values, kept = torch.zeros_like(values), list[Tensor]()
        for pairs, moments in _action_values(now, after, dense, sparse):
            values.index_add_(0, now.states[pairs], moments * now.chances[pairs, None])
            kept += [moments] * (held_out.expected is not None)
        if held_out.expected is not None:
            by_pair += _pair_errors(now, rows, held_out.expected, tables, torch.cat(kept))
        here = (rows.seen.steps == now.step).nonzero()[:, 0]
        along[here] = _read(values, now.grid, rows.anchors[here], held_out.spent[here])
    from_start = values[:, :, -flow.grid.first].double()
    starts, contributions = from_start[rows.anchors[rows.first]], influence.by_row().double()
    extra = (by_pair.double() - contributions) * (held_out.expected is not None)
    value = starts.mean(0) + contributions.sum(0)
    contributions[rows.first] += (starts - value) / len(starts)
    return Corrected(flow.model.start.double() @ from_start, contributions, value, extra, along)


def _action_values(
    now: Moment, after: Tensor, dense: Tensor, sparse: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of a step's pairs with their values [P, 2, B], held within those of the outcomes."""
    least, most = after.amin(0), after.amax(0)
    for rows in pieces(len(now.states), 2 * now.wide.size):
        pairs = now.pairs[rows]
        values = pairs.combine(dense, sparse).view(-1, 2, now.wide.size).clamp_(least, most)
        if now.shifted:
            every, paid = torch.arange(len(values)), now.discount * pairs.shift
            values = slide(values, now.wide, every, paid, now.grid, SLOPES)
        yield rows, values


class _Influence:
    """Adds up, over the steps, what each held-out row would change."""

    def __init__(self, held_out: HeldOut) -> None:
        self._held_out = held_out
        count, width = len(held_out.rewards), held_out.phi.dense_size
        links = held_out.cells * count + held_out.outcome[:, None]
        links, self._link_of_row = links.unique(return_inverse=True)
        self._cells, self._outcomes = links // count, links % count
        self._observed = torch.zeros(count * 2, width)
        self._predicted = torch.zeros(width * 2, width)
        self._surprise = torch.zeros(len(links), 2)

    def add(self, now: Moment, tables: Tensor, dense: Tensor, sparse: Tensor) -> None:
        """One step, given the next values `tables` and the model's weights on them."""
        held_out, size = self._held_out, now.wide.size
        paid = now.discount * held_out.rewards
        after = slide(tables, now.following, held_out.successors, paid, now.wide, SLOPES)
        dense_load, sparse_load = now.loadings(len(sparse))
        self._observed.addmm_(after.reshape(-1, size), dense_load.T)
        self._predicted.addmm_(dense.view(-1, size), dense_load.T)
        used = (sparse_load.abs().sum(1)[self._cells] > 1e-7).nonzero()[:, 0]
        cells = self._cells[used]
        error = after.index_select(0, self._outcomes[used])
        error -= sparse.view(-1, 2, size).index_select(0, cells)
        self._surprise[used] += error.mul_(sparse_load.index_select(0, cells)[:, None]).sum(-1)

    def by_row(self) -> Tensor:
        held_out, total = self._held_out, torch.empty(len(self._link_of_row), 2)
        count, width = len(held_out.rewards), held_out.phi.dense_size
        predicted = self._predicted.view(width, 2 * width)
        chunks = held_out.dense(), held_out.outcome.split(CHUNK), total.split(CHUNK)
        for dense, rows, result in zip(*chunks, strict=True):
            error = self._observed.view(count, 2, width)[rows]
            error -= (dense @ predicted).view_as(error)
            result.copy_(error.mul_(dense[:, None]).sum(-1))
        shares = held_out.shares / held_out.phi.sizes[held_out.cells]
        total += (self._surprise[self._link_of_row] * shares[..., None]).sum(1)
        return held_out.scale * total


def _pair_errors(
    now: Moment, rows: Located, expected: Tensor, tables: Tensor, values: Tensor
) -> Tensor:
    """Each row's error in its own pair's `values`, times its share of that pair's mass: [N, 2].

    The sum over budgets is taken at a few evenly spaced quantiles of the mass.
    """
    below = now.mass.abs().cumsum(1)
    mass, expected = below[:, -1], expected[now.states, now.actions]
    place = torch.full((len(tables), int(max(rows.actions.max(), now.actions.max())) + 1), -1)
    place[now.states, now.actions] = torch.where(mass > 1e-7, torch.arange(len(mass)), -1)
    pairs = place[rows.anchors, rows.actions]
    used = (pairs >= 0).nonzero()[:, 0]
    pairs = pairs[used]
    shares, rare = mass[pairs] / expected[pairs], expected < RARE_ROWS
    # A planner picks the rare pairs that happened to be logged, so fewer recur than expected.
    missing = mass[rare].sum() / (shares[rare[pairs]].sum() + 1e-12)
    shares[rare[pairs]] *= missing.clamp(1, 5)

    levels = (torch.arange(QUANTILES) + (0.5 + now.step * GOLDEN) % 1) / QUANTILES
    columns = torch.searchsorted(below, mass[:, None] * levels).clamp(max=now.grid.size - 1)[pairs]
    budgets = now.grid.points[columns] - now.discount * rows.rewards[used, None]
    after = rows.successors[used].repeat_interleave(QUANTILES)
    errors = _read(tables, now.following, after, budgets.flatten()).view(-1, QUANTILES, 2)
    errors -= values[pairs[:, None], :, columns]
    signed = (errors * now.mass[pairs[:, None], columns].sign()[..., None]).mean(1)
    return torch.zeros(len(rows.actions), 2).index_copy_(0, used, signed * shares[:, None])


def _read(values: Tensor, grid: Grid, states: Tensor, budgets: Tensor) -> Tensor:
    below, share, excess = grid.bracket(budgets)
    inside = torch.lerp(values[states, :, below], values[states, :, below + 1], share[:, None])
    return inside + beyond(excess[:, None], SLOPES)
