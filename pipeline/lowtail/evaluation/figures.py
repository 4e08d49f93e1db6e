"""Estimates that remember how much each group of episodes moved them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from lowtail.core.risk import value_at_risk
from lowtail.core.transitions import Array


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    def within(self, least: float, most: float) -> Interval:
        return Interval(*np.clip([self.estimate, self.low, self.high], least, most).tolist())


@dataclass(frozen=True)
class Figure:
    """An estimate, each group's influence on it, and what sampling noise leaves out.

    Differences of figures are paired: the same episodes move both sides.
    """

    value: float
    influence: Array  # [groups]
    below: float = 0.0  # the truth may be this much lower, for reasons other than sampling
    above: float = 0.0

    @classmethod
    def of(cls, value: float, terms: Array, groups: Array, count: int) -> Figure:
        """From the terms, one for each row or episode, by which the estimate moves."""
        influence = np.bincount(groups, terms, count)
        present = np.bincount(groups, minlength=count) > 0
        return cls(float(value), influence - present * influence.sum() / max(1, present.sum()))

    @classmethod
    def average(cls, parts: Sequence[Figure], weights: Sequence[float] | None = None) -> Figure:
        numbers = np.average([(p.value, p.below, p.above) for p in parts], 0, weights)
        value, below, above = numbers.tolist()
        return cls(value, np.average([p.influence for p in parts], 0, weights), below, above)

    def __sub__(self, other: Figure) -> Figure:
        margins = self.below + other.above, self.above + other.below
        return Figure(self.value - other.value, self.influence - other.influence, *margins)

    def widened(self, below: float, above: float) -> Figure:
        return replace(self, below=self.below + below, above=self.above + above)

    @property
    def error(self) -> float:
        """The standard error."""
        return float(np.linalg.norm(self.influence))

    def interval(self, level: float = 0.95) -> Interval:
        """Student's interval, with as few degrees of freedom as there are groups that dominate."""
        squares = self.influence**2
        if len(squares) < 2:
            return Interval(self.value, np.nan, np.nan)
        carrying = squares.sum() ** 2 / (squares @ squares) if squares @ squares > 0 else np.inf
        freedom = max(1.0, min(2 * carrying, len(squares) - 1))
        reach = float(stdtrit(freedom, (1 + level) / 2)) * self.error
        return Interval(
            self.value, self.value - reach - self.below, self.value + reach + self.above
        )


def sample_figures(
    returns: Array, weights: Array, groups: Array, count: int, tau: float
) -> tuple[Figure, Figure]:
    """The CVaR and the mean of weighted returns, one for each episode."""
    threshold, share = value_at_risk(returns, tau, weights), weights / weights.sum()
    tail = threshold - np.maximum(threshold - returns, 0) / tau
    cvar, mean = (
        Figure.of(share @ x, share * (x - share @ x), groups, count) for x in (tail, returns)
    )
    return cvar, mean


def played_intervals(returns: Array, tau: float) -> list[Interval]:
    """The CVaR and the mean of independent episodes that a policy really played."""
    count = len(returns)
    figures = sample_figures(returns, np.ones(count), np.arange(count), count, tau)
    return [figure.interval() for figure in figures]


def effective_sample_size(weights: Array) -> float:
    """(Σw)² / Σw²: how many equal episodes these weighted ones are worth."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
