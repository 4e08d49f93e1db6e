"""Where the logs are thin for a policy, and where it departs from them, in the user's columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowtail.core.parts import Parts
from lowtail.core.transitions import Array, Transitions
from lowtail.model.fitted import FittedModel, Located

REGIONS = 12
SPLITTING_ROWS = 20_000
SMALLEST = 0.02
"""No region is split off with less than this share of the policy's decisions."""
RELIED_ON = 0.01
"""The rarest pairs that add up to this share of a policy's decisions are not relied on."""


@dataclass(frozen=True)
class Condition:
    """`column` is at most `value`, equals the category `value` or, with NaN, is not measured."""

    column: int
    value: float
    holds: bool


@dataclass(frozen=True)
class Region:
    """States that meet some conditions, with each action's use there."""

    conditions: list[Condition]
    planned: Array  # [A]: shares of all the policy's decisions
    logged: Array  # [A]: rows


def smallest_probability(model: FittedModel, visits: Sequence[Tensor]) -> float:
    """The least logging probability among the pairs that the policy relies on."""
    chances = torch.cat([model.practice(step)[each > 0] for step, each in enumerate(visits)])
    mass = torch.cat([each[each > 0] for each in visits])
    chances, order = chances.sort()
    return float(chances[torch.searchsorted(mass[order].cumsum(0), RELIED_ON * mass.sum())])


def regions(
    model: FittedModel, rows: Located, logs: Parts[Transitions], visits: Sequence[Tensor]
) -> list[Region]:
    """A small decision tree on the raw columns of `rows`, that tells apart what the policy does."""
    categories = logs.first.categories
    planned = torch.stack(list(visits)).sum(0).clamp(min=0).double().numpy()
    anchors, states = rows.anchors.numpy(), rows.seen.states
    per_row = (
        planned
        / planned.sum()
        / np.maximum(np.bincount(anchors, minlength=len(planned)), 1)[:, None]
    )
    columns = [column.index for column in model.feature_map.representation.inputs.columns]
    stride = 1 + len(states) // SPLITTING_ROWS
    sample, weights = states[::stride], per_row[anchors[::stride]] * stride
    leaves = [_Leaf.of([], sample, weights, columns, categories)]
    while len(leaves) < REGIONS and (leaf := max(leaves, key=lambda each: each.gain)).gain > 1e-3:
        leaves.remove(leaf)
        for holds in (True, False):
            conditions = [*leaf.conditions, Condition(leaf.column, leaf.value, holds)]
            leaves.append(_Leaf.of(conditions, sample, weights, columns, categories))
    found, count = [], planned.shape[1]
    for leaf in leaves:
        inside = _meets(leaf.conditions, states, categories)
        shares = np.bincount(anchors[inside], minlength=len(planned)) @ per_row
        found.append(Region(leaf.conditions, shares, np.zeros(count, int)))
    for part in logs:
        for region in found:
            inside = _meets(region.conditions, part.states, categories)
            region.logged[:] += np.bincount(part.actions[inside], minlength=count)
    return sorted(found, key=lambda region: -region.planned.sum())


@dataclass(frozen=True)
class _Leaf:
    """A region, and its best split by Gini impurity."""

    conditions: list[Condition]
    gain: float
    column: int
    value: float

    @classmethod
    def of(
        cls,
        conditions: list[Condition],
        states: Array,
        weights: Array,
        columns: list[int],
        categories: tuple[int, ...],
    ) -> _Leaf:
        inside = _meets(conditions, states, categories)
        states, shares = states[inside], torch.from_numpy(weights[inside]).float()
        splits = [
            Condition(column, value, True)
            for column in columns
            for value in _candidates(states[:500, column], categories[column])
        ]
        if not splits or len(conditions) >= 4:
            return cls(conditions, 0.0, 0, 0.0)
        by_column = np.asfortranarray(states)
        sides = np.stack([_meets([split], by_column, categories) for split in splits])
        left = torch.from_numpy(sides).float() @ shares
        right = shares.sum(0) - left
        gains = _purity(left) + _purity(right) - _purity(shares.sum(0))
        gains[torch.minimum(left.sum(1), right.sum(1)) < SMALLEST] = 0
        best = splits[int(gains.argmax())]
        return cls(conditions, float(gains.max()), best.column, best.value)


def _purity(weights: Tensor) -> Tensor:
    return weights.square().sum(-1) / weights.sum(-1).clamp(min=1e-12)


def _candidates(values: Array, categories: int) -> list[float]:
    seen = values[~np.isnan(values)]
    gaps = [np.nan] * (len(seen) < len(values))
    if categories or not len(seen):
        return [*np.argsort(-np.bincount(seen.astype(int)))[:8].astype(float).tolist(), *gaps]
    cuts = np.quantile(seen, np.linspace(0.1, 0.9, 7), method="lower")
    return [*np.unique(cuts).tolist(), *gaps]


def _meets(conditions: list[Condition], states: Array, categories: tuple[int, ...]) -> Array:
    inside = np.ones(len(states), bool)
    for condition in conditions:
        values, value = states[:, condition.column], condition.value
        compare = np.equal if categories[condition.column] else np.less_equal
        inside &= (
            np.isnan(values) if np.isnan(value) else compare(values, value)
        ) == condition.holds
    return inside
