"""Figures and the verdict in words, for the terminal and the page alike."""

from __future__ import annotations

from typing import Any


def number(value: float | None) -> str:
    """Four significant figures, with no exponent for large numbers."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value + 0.0:.4g}"


def figure(interval: dict[str, float | None], with_interval: bool = True) -> str:
    """Such as "5.6 (4.1 to 6.8)"."""
    if not with_interval or interval["estimate"] is None:
        return number(interval["estimate"])
    return (
        f"{number(interval['estimate'])} ({number(interval['low'])} to {number(interval['high'])})"
    )


def headline(summary: dict[str, Any]) -> str:
    """The verdict in a sentence."""
    name, policies, tau = summary["recommended"], summary["policies"], summary["objective"]["tau"]
    if name == "logged":
        if policies["rep-lcb"]["verdict"] == "worse":
            return "Keep current practice: the planned policy is worse."
        return "Keep current practice: these logs cannot tell whether any policy is better."
    by_mean = policies[name]["decided_by"] == "mean" or tau == 1
    key = "mean" if by_mean else "cvar"
    which = "episodes" if by_mean else f"the worst {tau * 100:g}% of episodes"
    verb = "cost" if summary["objective"]["sense"] == "cost" else "earn"
    return (
        f"{name} is better than current practice: {which} {verb} {figure(policies[name][key])} "
        f"on average, against {figure(policies['logged'][key], False)} today."
    )
