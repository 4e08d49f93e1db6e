"""Whether the model gives back the shape of current practice's returns, and what to do if not.

Lasting differences between episodes that the state does not show leave the mean right and the
spread far too small. Every policy would then seem to lose the worst outcomes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lowtail.core.risk import cvar
from lowtail.core.transitions import Array
from lowtail.evaluation.assess import Assessment

LEVELS = (np.arange(2000) + 0.5) / 2000
SLIGHT = 0.1
"""Quantiles that differ by this many standard deviations on average, beyond noise, agree."""


@dataclass(frozen=True)
class ShapeCheck:
    """Current practice as the model has it, and as the logs do."""

    modelled: Assessment
    seen: Assessment
    resolution: float

    @property
    def spreads(self) -> list[float]:
        """The standard deviations: observed, and then modelled."""
        return [float(quantiles(each, LEVELS).std()) for each in (self.seen, self.modelled)]

    @property
    def gap(self) -> float:
        """The mean distance between like quantiles."""
        return float(abs(quantiles(self.seen, LEVELS) - quantiles(self.modelled, LEVELS)).mean())

    @property
    def passed(self) -> bool:
        noise = 2 / (self.seen.effective_sample_size or 1) ** 0.5
        return self.gap <= max(self.resolution / 2, (SLIGHT + noise) * self.spreads[0])

    def corrected(self, policy: Assessment, tau: float) -> Assessment:
        """Quantile mapping: each return becomes the observed one of the same rank under practice.

        The CVaR's interval is stretched to reach the mapped distribution's.
        """
        if self.passed:
            return policy
        own, model = quantiles(policy, LEVELS), self.modelled
        less, no_more = _below(policy, own), _below(policy, own, "right")
        place = (LEVELS - less) / (no_more - less)
        ranks = (1 - place) * _below(model, own) + place * _below(model, own, "right")
        beyond = own - own.clip(*quantiles(model, LEVELS[[0, -1]]))
        mapped = quantiles(self.seen, ranks.clip(LEVELS[0], LEVELS[-1])) + beyond
        returns, counts = np.unique(mapped, return_counts=True)
        lead = policy.cvar.value - cvar(mapped, tau)
        figure = replace(policy.cvar, below=max(policy.cvar.below, lead))
        return replace(policy, cvar=figure, returns=returns, chances=counts / len(mapped))


def quantiles(of: Assessment, levels: Array) -> Array:
    return of.returns[np.searchsorted(of.chances.cumsum(), levels).clip(max=len(of.returns) - 1)]


def _below(of: Assessment, values: Array, side: str = "left") -> Array:
    """The chance of less than each value or, on the right side, of no more."""
    return np.append(0, of.chances.cumsum())[np.searchsorted(of.returns, values, side)]  # type: ignore[call-overload]
