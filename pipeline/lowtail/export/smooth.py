"""Action values where some member is smooth: `FeatureMap.__call__` and `Weights.at` in the graph.

A block member among them is a smooth one whose dense features are zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lowtail.core.transitions import Array
from lowtail.export import features
from lowtail.export.budgets import first_rows
from lowtail.export.graph import Value
from lowtail.export.request import Request
from lowtail.export.seeing import Sight
from lowtail.export.tables import Tables
from lowtail.planning.backup import WIDEST, Rule


class _Stored(NamedTuple):
    """Rows for each member and entry in turn. A spare last row is the neighbour of the last."""

    dense: Array  # by budget: [.., 3, D]
    bounds: Array  # by budget: [2, .., 3], the least and the most. The square is not needed after.
    counted: Array  # by cell, action and budget: [.., 3]
    blend: Array  # by cell: [2, .., A, 1], the dense part's share and the counts' squared width


def table_size(members: Sequence[Tables]) -> int:
    """How many numbers the tables hold."""
    dense = features.dense_size([each.phi for each in members])
    shapes = (each.shape for each in members)
    return sum(e * (b * (3 * dense + 6) + c * a * (3 * b + 2)) for e, c, a, b in shapes)


def action_values(
    request: Request, sight: Sight, positions: Value, members: Sequence[Tables]
) -> tuple[Value, Value]:
    """The scores and the shortfalls, each [n, A] and summed over the members."""
    stored, maps = _tabulate(members), [each.phi for each in members]
    _, cells, (actions, *_), sizes = np.transpose([each.shape for each in members])
    spacing = np.array([each.grids[0].step for each in members])
    both, pairs = features.pair_forms(sight, [phi.representation.network for phi in maps])
    dense = features.dense_features(both, pairs, sight, maps)
    dense, width = _blended(request, sight, dense, members, stored)

    exact = inside = positions.reshape(0, 0, 1, 1)
    if shifted := any(phi.shift_range != (0, 0) for phi in maps):
        exact -= features.shifts(pairs, maps, spacing)
        inside = exact.op("Relu").op("Min", (sizes - 1)[:, None, None])
    below = inside.op("Floor")
    whole = below.cast(np.int64)
    rows = whole + first_rows(request, members, sizes, np.arange(2)[None])
    moments = _dense_moments(dense, rows.pick(stored.dense), shifted, stored.dense.shape[-1])
    if any(phi.hypothesis.counted for phi in maps):
        firsts = [(m.cells[:, None] * actions + np.arange(actions)) * m.shape[3] for m in members]
        own = sight.clusters.reshape(0, 0).pick(np.add.outer(np.concatenate(firsts), np.arange(2)))
        starts = first_rows(request, members, cells * actions * sizes, np.zeros((1, 1), int))
        moments += (whole + starts + own).pick(stored.counted)

    held = moments.op("Max", rows.pick(stored.bounds[0])).op("Min", rows.pick(stored.bounds[1]))
    shares = (inside - below) * [-1, 1] + [1, 0]
    values = (shares.reshape(0, 0, 0, 1, 2) @ held).reshape(0, 0, 0, 3)
    terms = [values, _penalties(moments, shares, width, members)]
    if shifted:
        excess = (exact - inside) * spacing[:, None, None]
        terms += [excess, excess.op("Relu")]
    return _summed(terms, members[0].plan.rule)


def _blended(
    request: Request, sight: Sight, dense: Value, members: Sequence[Tables], stored: _Stored
) -> tuple[Value, Value]:
    """The dense features at their share beside the counts, and the width [n, M, A, 1]."""
    maps = [each.phi for each in members]
    if any(phi.hypothesis.counted for phi in maps):
        cells = sight.clusters.pick(np.concatenate([each.cells for each in members]))
        starts = first_rows(request, members, [each.shape[1] for each in members], np.arange(1))
        rows = (cells + starts).reshape(0, 0)
        dense *= rows.pick(stored.blend[0])
        width = (dense.reduce("SumSquare", 3) + rows.pick(stored.blend[1])).op("Sqrt")
    else:
        width = dense.reduce("L2", 3)
    if any(map(features.has_many_labels, maps)):
        width = features.widened(width, sight, maps)
    return dense, width


def _dense_moments(dense: Value, weights: Value, shifted: bool, size: int) -> Value:
    """φᵀw at the budgets on either side: [n, M, A, 2, 3]. With a shift, each action has its own."""
    if shifted:
        across = weights.reshape(0, 0, 0, 6, size).op("Transpose", perm=[0, 1, 2, 4, 3])
        dense = dense.reshape(0, 0, 0, 1, size)
    else:
        across = weights.reshape(0, 0, 6, size).op("Transpose", perm=[0, 1, 3, 2])
    return (dense @ across).reshape(0, 0, 0, 2, 3)


def _penalties(moments: Value, shares: Value, width: Value, members: Sequence[Tables]) -> Value:
    """`Rule.penalise` at the budgets on either side, each times its share: [n, M, A, 2]."""
    rules = [each.plan.rule for each in members]
    alphas = np.array([rule.alpha for rule in rules])[:, None, None]
    size = (width * alphas).op("Clip", -WIDEST, WIDEST) * shares
    if rules[0].scale is not None:
        return size * np.array([rule.scale for rule in rules])[:, None, None]
    shortfall, _, square = moments.split(1, 1, 1)
    return size * (square - shortfall * shortfall).op("Abs").op("Sqrt").reshape(0, 0, 0, 2)


def _summed(terms: list[Value], rule: Rule) -> tuple[Value, Value]:
    """From the three moments, the two penalties, and any excess budget with its positive part."""
    shortfall, leftover = [1, 0, 0, 1, 1], [0, 1, 0, 0, 0]
    if len(terms) > 2:
        shortfall, leftover = [*shortfall, rule.neutral, not rule.neutral], [*leftover, 1, 0]
    total = terms[0].concat(*terms[1:]).reduce("Sum", 1, keep=False)
    return total @ np.add(shortfall, np.multiply(rule.tie, leftover)), total @ shortfall


def _tabulate(members: Sequence[Tables]) -> _Stored:
    entries, cells, actions, sizes = np.transpose([each.shape for each in members])
    budgets, size = entries @ sizes + 1, features.dense_size([each.phi for each in members])
    dense = np.zeros((budgets, 3, size), np.float32)
    bounds = np.zeros((2, budgets, 3), np.float32)
    counted = np.zeros((np.sum(entries * cells * actions * sizes) + 1, 3), np.float32)
    blends, budget, row = [], 0, 0
    for member in members:
        hypothesis = member.phi.hypothesis
        for weights, pairs, moments in member:
            own = slice(budget, budget := budget + weights.grid.size)
            dense[own, :, : len(weights.dense)] = weights.dense.permute(2, 1, 0).numpy()
            bounds[:, own, :2] = weights.bounds.transpose(1, 2).numpy()
            rows = moments.transpose(1, 2).flatten(0, 1)
            counted[row : row + len(rows)], row = rows.numpy(), row + len(rows)
            prior = 1 - pairs.shares[:, :1].sum(1)
            blends.append(torch.stack([prior, prior / hypothesis.strength]))
    blend = torch.cat(blends, 1).view(2, -1, actions[0], 1).numpy()
    return _Stored(dense, bounds, counted, blend)
