"""True CVaR, by backward induction on the budgeted problem. Shares no code with the planner."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import sparse

from lowtail.core.transitions import Array
from lowtail.sim.dynamics import Dynamics

DISCOUNTED_BUDGETS = 8001
"""Discounted rewards lie on no lattice, so budgets are interpolated on this many points."""


def policy_cvar(dynamics: Dynamics, policy: Array, tau: float) -> float:
    """The CVaR of a policy that gives each action's probability, [H, S, A]."""
    return _cvar(dynamics, tau, lambda t, q: np.einsum("sa,sab->sb", policy[t], q))


def optimal_cvar(dynamics: Dynamics, allowed: Array, tau: float) -> float:
    """The best CVaR of any history-dependent policy that keeps to `allowed`, [H, S, A]."""
    return _cvar(dynamics, tau, lambda t, q: q.min(1, where=allowed[t, ..., None], initial=np.inf))


def _cvar(dynamics: Dynamics, tau: float, decide: Callable[[int, Array], Array]) -> float:
    """max_b [b − V₀(b) / τ], where Vₜ(s, b) is `decide` applied to E Vₜ₊₁(s′, b − γᵗ r).

    Without a discount every budget that matters is on the grid, and the answer is exact.
    """
    budgets = _budgets(dynamics)
    shortfalls = np.tile(np.maximum(budgets, 0), (dynamics.end + 1, 1))
    for t in reversed(range(dynamics.horizon)):
        shortfalls[:-1] = decide(t, _backup(dynamics, t, shortfalls, budgets))
    return float(np.max(budgets - dynamics.start @ shortfalls[:-1] / tau))


def _backup(dynamics: Dynamics, t: int, shortfalls: Array, budgets: Array) -> Array:
    """Each action's expected shortfall at step `t`, [S, A, B]."""
    states, actions, width = dynamics.probabilities[t].shape
    listed = np.column_stack([dynamics.successors[t].ravel(), dynamics.rewards[t].ravel()])
    outcomes, columns = np.unique(listed, axis=0, return_inverse=True)
    after = np.empty((len(outcomes), len(budgets)))
    for row, (successor, reward) in zip(after, outcomes, strict=True):
        left = budgets - dynamics.gamma**t * reward
        beyond = np.maximum(left - budgets[-1], 0)
        row[:] = np.interp(left, budgets, shortfalls[int(successor)]) + beyond
    cells = (np.arange(len(listed)) // width, columns.ravel())
    kernel = sparse.csr_array((dynamics.probabilities[t].ravel(), cells))
    return (kernel @ after).reshape(states, actions, -1)


def _budgets(dynamics: Dynamics) -> Array:
    """A grid over every possible remaining return. Below it V is 0, and above it V has slope 1."""
    low, high = -_largest_return(dynamics, -1), _largest_return(dynamics, 1)
    count = round((high - low) / dynamics.unit) + 1 if dynamics.gamma == 1 else DISCOUNTED_BUDGETS
    return np.linspace(low, high, count)


def _largest_return(dynamics: Dynamics, sign: int) -> float:
    """The most that `sign` times the rewards can add up to, from any step and state."""
    ahead, largest = np.zeros(dynamics.end + 1), 0.0
    for t in reversed(range(dynamics.horizon)):
        totals = sign * dynamics.gamma**t * dynamics.rewards[t] + ahead[dynamics.successors[t]]
        ahead[:-1] = totals.max((1, 2), where=dynamics.probabilities[t] > 0, initial=-np.inf)
        largest = max(largest, float(ahead.max()))
    return largest
