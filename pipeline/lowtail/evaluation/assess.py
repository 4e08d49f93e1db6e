"""From the folds' figures to one assessment of each policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lowtail.core.risk import value_at_risk
from lowtail.core.totals import Totals
from lowtail.core.transitions import Array
from lowtail.evaluation.figures import Figure, Interval, effective_sample_size, sample_figures
from lowtail.evaluation.fold import COMPLETE, Judged

FEWEST_IN_TAIL = 10
"""An estimate that rests on fewer tail episodes than this, in effect, is not trusted."""
FEWEST_TO_BOUND = 3
"""So few tail episodes show nothing of the tail's spread."""
NOISE = 1.5
"""Two estimators that differ by fewer standard errors than this agree."""
LOST_WEIGHT = 0.1
"""Importance weights average 1, unless the policy takes actions that had no chance in the logs."""
REFIT_GAIN = 0.25
"""The share of a member's flattery that the policy which ships, fitted on more, may really earn."""
EXTRAPOLATION = 0.07
"""The share of a policy's distance from current practice that may be the model's own error."""


@dataclass(frozen=True)
class Assessment:
    """The return of one policy."""

    cvar: Figure
    mean: Figure
    returns: Array  # its distribution: increasing values...
    chances: Array  # ...and weights that sum to one
    unsupported: float = 0.0
    effective_sample_size: float | None = None
    cross_checks: dict[str, tuple[Figure, Figure]] = field(default_factory=dict)  # CVaR and mean

    def value_at_risk(self, tau: float) -> Interval:
        """The quantile, and the quantiles at as many tail episodes fewer and more as noise allows.

        The interval also moves with the CVaR's, which carries the model's error.
        """
        cvar, count = self.cvar.interval(), len(self.cvar.influence)
        reach = 1.96 * np.sqrt(tau * (1 - tau) / count)
        levels = np.clip([tau, tau - reach, tau + reach], 1e-9, 1)
        value, low, high = (value_at_risk(self.returns, level, self.chances) for level in levels)
        below, above = cvar.estimate - cvar.low, cvar.high - cvar.estimate
        return Interval(value, min(low, value - below), max(high, value + above))


def observed(totals: Totals, tau: float) -> Assessment | None:
    """Current practice, from the returns in the logs, unless cut-offs hide too many of them."""
    returns = totals.returns
    if len(returns) < COMPLETE * totals.episodes:
        return None
    weights = np.ones(len(returns))
    cvar, mean = sample_figures(returns, weights, totals.groups, totals.group_count, tau)
    if len(returns) * tau < FEWEST_TO_BOUND:
        cvar = cvar.widened(cvar.value - totals.bounds[0], mean.value - cvar.value)
    values, tallies = np.unique(returns, return_counts=True)
    return Assessment(cvar, mean, values, tallies / len(returns), 0.0, float(len(returns)))


def pooled(folds: Sequence[Judged], tau: float) -> Assessment:
    """The cross-fitted estimate, with sampling noise alone in its intervals."""
    returns = np.concatenate([fold.returns for fold in folds])
    values, index = np.unique(returns, return_inverse=True)
    signed = np.bincount(index, np.concatenate([fold.chances for fold in folds]))
    below = np.maximum.accumulate((signed.cumsum() / signed.sum()).clip(0, 1))
    return Assessment(
        _settled([fold.cvar for fold in folds], [fold.unexpressed[0] for fold in folds]),
        _settled([fold.mean for fold in folds], [fold.unexpressed[1] for fold in folds]),
        values,
        np.diff(below, prepend=0),
        float(np.mean([fold.unsupported for fold in folds])),
        *_cross_checks(folds, tau),
    )


def _settled(figures: list[Figure], unexpressed: list[Figure]) -> Figure:
    """The folds' average, moved by as much of the pair-by-pair correction as is not noise."""
    figure, extra = Figure.average(figures), Figure.average(unexpressed)
    if abs(extra.value) <= NOISE * extra.error:
        return figure
    share = 1 - (NOISE * extra.error / extra.value) ** 2
    return Figure(figure.value + share * extra.value, figure.influence + share * extra.influence)


def headline(
    folds: Sequence[Judged],
    tau: float,
    practice: Assessment,
    misfit: Array,
    bounds: tuple[float, float],
    refitted: bool,
) -> Assessment:
    """The cross-fitted estimate, with intervals that also allow for what noise does not show.

    `misfit` is by how much the same estimator exceeded current practice's CVaR and mean. The
    interval spans the estimate with and without it, and half of it more each way; the estimate is
    the lower of the two. `refitted` says that the policy which ships has seen more episodes than
    those that were judged. Episodes that take an unsupported action may earn anything in `bounds`.
    """
    plain, flattery = pooled(folds, tau), np.mean([fold.flattery for fold in folds], 0)
    figures = []
    both = (plain.cvar, practice.cvar, tau), (plain.mean, practice.mean, 1.0)
    for i, (figure, today, level) in enumerate(both):
        figure, miss = replace(figure, value=figure.value - max(misfit[i], 0)), abs(misfit[i])
        doubt = miss / 2 + EXTRAPOLATION * abs(figure.value - today.value)
        gain = REFIT_GAIN * max(flattery[i], 0) * refitted
        least, most = _unsupported_reach(plain, level, bounds)
        figures.append(figure.widened(doubt + least, doubt + miss + gain + most))
    rest = plain.unsupported, plain.effective_sample_size, plain.cross_checks
    return Assessment(figures[0], figures[1], plain.returns, plain.chances, *rest)


def misfit_of(modelled: Assessment, seen: Assessment | None) -> Array:
    """By how much the estimator exceeds current practice's CVaR and mean, beyond noise."""
    if seen is None:
        return np.zeros(2)
    gaps = modelled.cvar - seen.cvar, modelled.mean - seen.mean
    return np.array([gap.value - np.clip(gap.value, -gap.error, gap.error) for gap in gaps])


def _unsupported_reach(plain: Assessment, tau: float, bounds: tuple[float, float]) -> list[float]:
    """How far the CVaR falls if the unsupported episodes earn the least, and rises if the most."""
    below, share = plain.chances.cumsum(), plain.unsupported

    def tail_mean(cumulative: Array) -> float:
        values = np.concatenate([bounds[:1], plain.returns, bounds[1:]])
        return float(np.diff(np.minimum(cumulative, tau), prepend=0) @ values / tau)

    worst = tail_mean(np.concatenate([[share], below + share, [1]]))
    best = tail_mean(np.concatenate([[0], (below - share).clip(0), [1]]))
    usual = tail_mean(np.concatenate([[0], below, [1]]))
    return [max(0.0, usual - worst), max(0.0, best - usual)]


def _cross_checks(
    folds: Sequence[Judged], tau: float
) -> tuple[float | None, dict[str, tuple[Figure, Figure]]]:
    """Importance sampling over whole episodes, plain and doubly robust, if enough of them count."""
    parts = [fold.episodes for fold in folds if fold.episodes is not None]
    if len(parts) < len(folds):
        return None, {}
    returns, weights, robust, groups = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("returns", "weights", "robust", "groups")
    )
    size, count = effective_sample_size(weights), len(folds[0].cvar.influence)
    if size * tau < FEWEST_IN_TAIL or abs(weights.mean() - 1) > LOST_WEIGHT + 4 / size**0.5:
        return size, {}
    cvar, mean = (Figure.of(x.mean(), (x - x.mean()) / len(x), groups, count) for x in robust.T)
    sampled = sample_figures(returns, weights, groups, count, tau)
    return size, {"importance_sampling": sampled, "doubly_robust": (cvar, mean)}
