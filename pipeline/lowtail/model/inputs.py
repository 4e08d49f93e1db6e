"""Raw states to well-scaled numbers, whatever their units and skew."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from lowtail.core.transitions import Array

KNOTS = 128
BLOCK = 2048
MANY_CATEGORIES = 16
"""In a column with more categories than this, each is rare."""
REACH = 0.5
"""How far past its logged range, as a share of that range, a number still counts as familiar."""
HEAVY_TAIL = 1.0
"""A column whose skewness or excess kurtosis passes this is replaced by its normal scores."""
INDICATOR = 2.0
"""The height of a 0-or-1 input, which gives an even split the spread of a standardised column."""


@dataclass(frozen=True)
class Column:
    """One state column's inputs: a monotone rescaling, or an indicator for each category.

    An empty cell sits at the column's centre and sets an indicator of its own.
    """

    index: int
    knots: Array  # increasing raw values; empty for a category
    levels: Array  # the input at each knot
    categories: int
    has_gaps: bool

    @classmethod
    def fit(cls, index: int, values: Array, categories: int) -> Column:
        seen = values[~np.isnan(values)]
        gaps = len(seen) < len(values)
        if categories or not len(seen):
            return cls(index, np.empty(0), np.empty(0), categories, gaps)
        return cls(index, *_rescaling(seen), 0, gaps)

    @property
    def numeric(self) -> bool:
        return len(self.knots) > 0

    @property
    def width(self) -> int:
        return self.numeric + self.categories + self.has_gaps

    @property
    def affine(self) -> bool:
        """Whether the column is one number that is only shifted and scaled."""
        return len(self.knots) == 2 and not self.has_gaps

    @property
    def familiar_range(self) -> tuple[float, float]:
        if not self.numeric:
            return 0, self.categories - 1
        margin = REACH * (self.knots[-1] - self.knots[0])
        return self.knots[0] - margin, self.knots[-1] + margin

    def write(self, values: Array, out: Array) -> None:
        """Fill `out` [n, width], which starts as zeros."""
        empty = np.isnan(values)
        if self.numeric:
            out[:, 0] = np.where(empty, 0, np.interp(values, self.knots, self.levels))
        elif self.categories:
            known = np.flatnonzero(values >= 0)
            out[known, values[known].astype(int)] = INDICATOR
        if self.has_gaps:
            out[:, -1] = INDICATOR * empty


@dataclass(frozen=True)
class Inputs:
    """The columns that a model reads."""

    columns: list[Column]

    @classmethod
    def fit(cls, states: Array, categories: tuple[int, ...]) -> Inputs:
        return cls([Column.fit(i, states[:, i], count) for i, count in enumerate(categories)])

    @cached_property
    def starts(self) -> Array:
        """Where each column's inputs begin, and then their number."""
        return np.cumsum([0, *(column.width for column in self.columns)])

    @property
    def numeric(self) -> Array:
        """The positions of the inputs that are rescaled numbers."""
        return self.starts[:-1][np.array([column.numeric for column in self.columns], bool)]

    @property
    def has_many_labels(self) -> bool:
        return any(column.categories > MANY_CATEGORIES for column in self.columns)

    def covers(self, states: Array) -> Array:
        """Whether each state has only logged categories and gaps, and numbers near logged ones."""
        indices, low, high, gaps = self._limits
        values = states[:, indices]
        return (((values >= low) & (values <= high)) | (np.isnan(values) & gaps)).all(1)

    def __call__(self, states: Array) -> Tensor:
        """[n, F] raw states to [n, Z] inputs. With no columns there is one constant input."""
        out = np.zeros((len(states), max(1, self.starts[-1])), np.float32)
        indices, starts, (low, high), (bottom, top) = self._affine
        for first in range(0, len(states), BLOCK):
            values = states[first : first + BLOCK].take(indices, 1).clip(low, high)
            scaled = (values - low) * ((top - bottom) / (high - low)) + bottom
            out[first : first + BLOCK, starts] = np.where(np.isnan(scaled), 0, scaled)
        for column, start in zip(self.columns, self.starts, strict=False):
            if not column.affine:
                column.write(states[:, column.index], out[:, start : start + column.width])
        return torch.from_numpy(out)

    @cached_property
    def _limits(self) -> tuple[Array, Array, Array, Array]:
        low, high = np.reshape([column.familiar_range for column in self.columns], (-1, 2)).T
        gaps = np.array([column.has_gaps for column in self.columns], bool)
        return np.array([column.index for column in self.columns], int), low, high, gaps

    @cached_property
    def _affine(self) -> tuple[Array, Array, Array, Array]:
        """The affine columns, which are most, side by side."""
        chosen = np.array([column.affine for column in self.columns], bool)
        ends = np.reshape([(c.knots, c.levels) for c in self.columns if c.affine], (-1, 2, 2))
        return self._limits[0][chosen], self.starts[:-1][chosen], ends[:, 0].T, ends[:, 1].T


def _rescaling(values: Array) -> tuple[Array, Array]:
    ordered = np.sort(values)
    if ordered[0] == ordered[-1]:
        return ordered[:1], np.zeros(1)
    small = ordered / np.abs(ordered).max()  # so that no square overflows
    standard = (small - small.mean()) / small.std()
    square = standard * standard
    if max(abs(np.mean(square * standard)), np.mean(square * square) - 3) < HEAVY_TAIL:
        return ordered[[0, -1]], standard[[0, -1]]
    evenly = ordered[np.linspace(0, len(ordered) - 1, KNOTS).astype(int)]
    knots = np.unique(evenly)
    rank = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / 2
    return knots, ndtri(rank / len(ordered)).clip(-3, 3)


@dataclass(frozen=True)
class Ramps:
    """A piecewise-linear encoding (Gorishniy et al., 2022): one ramp for each quantile bin."""

    source: Tensor  # [R] int64: the input that each ramp reads
    middle: Tensor  # [R]
    slope: Tensor  # [R]

    @classmethod
    def fit(cls, inputs: Tensor, positions: Array, bins: int) -> Ramps:
        source, low, high = [], [], []
        for position in positions if bins > 1 else ():
            values = inputs[:, position].numpy()
            edges = np.unique(values)
            if len(edges) > bins + 1:
                levels = np.linspace(0, 1, bins + 1)
                edges = np.unique(np.quantile(values, levels, method="nearest"))
            source += [position] * (len(edges) - 1)
            low += list(edges[:-1])
            high += list(edges[1:])
        lows, highs = torch.tensor(low).float(), torch.tensor(high).float()
        return cls(torch.tensor(source, dtype=torch.long), (lows + highs) / 2, 1 / (highs - lows))

    def __call__(self, inputs: Tensor) -> Tensor:
        """The inputs, followed by their ramps."""
        if not len(self.source):
            return inputs
        ramps = inputs.index_select(1, self.source).sub_(self.middle).mul_(self.slope)
        ramps.clamp_(-0.5, 0.5)
        return torch.cat([inputs, ramps], 1)
