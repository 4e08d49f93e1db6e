"""Functions that are constant on intervals of one column, any number of them in a single node.

The node is ONNX's ensemble of decision trees. It does a binary search in double precision and
tells NaN from a number, which would otherwise take several nodes for each kind of column.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowtail.export.graph import Value, tensor

SUM, MAX = 1, 3
Leaf = tuple[int, float]
"""The output that an interval sets, and its value."""


class Pieces(NamedTuple):
    """A leaf for each interval (edges[i − 1], edges[i]], the two unbounded ones included."""

    column: int
    edges: Sequence[float]
    leaves: Sequence[Leaf]
    empty: Leaf  # for NaN


def just_below(value: float) -> float:
    """The edge that puts `value` in the interval above it."""
    return math.nextafter(value, -math.inf)


def within(column: int, low: float, high: float, outside: Leaf, empty_is_inside: bool) -> Pieces:
    """Zero on [low, high]."""
    inside = outside[0], 0.0
    leaves = [outside, inside, outside]
    return Pieces(column, [just_below(low), high], leaves, inside if empty_is_inside else outside)


def look_up(table: Value, functions: Sequence[Pieces], width: int, combine: int = SUM) -> Value:
    """[n, width], from a table [n, columns] of doubles. An output that nothing sets is zero."""
    forest = _Forest()
    roots = [forest.plant(pieces) for pieces in functions]
    targets, weights = zip(*forest.leaves, strict=True)
    return table.op(
        "TreeEnsemble",
        n_targets=width,
        aggregate_function=combine,
        tree_roots=roots,
        leaf_targetids=[int(target) for target in targets],
        leaf_weights=tensor(weights, np.float64),
        nodes_splits=tensor(forest.splits, np.float64),
        nodes_modes=tensor(np.zeros(len(forest.splits)), np.uint8),  # each asks: x ≤ split?
        **forest.links,
    )


class _Forest:
    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.splits: list[float] = []
        self.links: dict[str, list[Any]] = defaultdict(list)

    def plant(self, pieces: Pieces) -> int:
        """The root of a new tree. Only NaN is not at most infinity."""
        numbers = self._search(pieces, 0, len(pieces.edges))
        return self._branch(pieces.column, np.inf, numbers, self._leaf(pieces.empty))[0]

    def _search(self, pieces: Pieces, first: int, last: int) -> tuple[int, bool]:
        if first == last:
            return self._leaf(pieces.leaves[first])
        middle = (first + last) // 2
        sides = self._search(pieces, first, middle), self._search(pieces, middle + 1, last)
        return self._branch(pieces.column, pieces.edges[middle], *sides)

    def _leaf(self, leaf: Leaf) -> tuple[int, bool]:
        self.leaves.append(leaf)
        return len(self.leaves) - 1, True

    def _branch(self, column: int, split: float, *sides: tuple[int, bool]) -> tuple[int, bool]:
        self.splits.append(split)
        self.links["nodes_featureids"].append(int(column))
        for side, (index, is_leaf) in zip(("true", "false"), sides, strict=True):
            self.links[f"nodes_{side}nodeids"].append(index)
            self.links[f"nodes_{side}leafs"].append(int(is_leaf))
        return len(self.splits) - 1, False
