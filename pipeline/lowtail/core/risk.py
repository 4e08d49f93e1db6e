"""The one definition of the tail."""

from __future__ import annotations

import numpy as np

from lowtail.core.transitions import Array


def value_at_risk(returns: Array, tau: float, weights: Array | None = None) -> float:
    """The least return that has at least a share `tau` of the weight at or below it."""
    order = np.argsort(returns, kind="stable")
    below = np.cumsum(np.ones(len(returns)) if weights is None else weights[order])
    return float(returns[order[np.argmax(below >= tau * below[-1] * (1 - 1e-12))]])


def cvar(returns: Array, tau: float, weights: Array | None = None) -> float:
    """The mean of the worst share `tau` of `returns`: max_b [b − E(b − R)⁺ / τ].

    The maximum is reached at the value at risk (Rockafellar and Uryasev, 2000). An atom there is
    split, so this is not the mean of the returns below a quantile.
    """
    threshold = value_at_risk(returns, tau, weights)
    shortfall = np.average(np.maximum(threshold - returns, 0), weights=weights)
    return float(threshold - shortfall / tau)
