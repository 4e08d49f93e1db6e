"""Figures and the verdict in words, for the terminal and the page alike."""

from __future__ import annotations

import math
from typing import Any

from lowtail.store.records import LOGGED, PRIMARY


def number(value: float | None) -> str:
    """Four significant figures, with no exponent for large numbers."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value + 0.0:.4g}"


def rough(value: float | None) -> str:
    """Three significant figures, for a diagnostic."""
    return number(value if value is None or abs(value) >= 1000 else float(f"{value:.3g}"))


def percent(share: float | None) -> str:
    """A share, which never rounds to all or nothing unless it is."""
    if share is None:
        return "unknown"
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.995 <= share < 1 - 1e-6:
        return "over 99%"
    return f"{share:.1%}" if 0 < share < 0.095 else f"{max(share, 0):.0%}"


def parts(interval: dict[str, float | None], signed: bool = False) -> tuple[str, str]:
    """Such as "5.6" and "4.1 to 6.8": only as many digits as the interval's width can bear."""
    estimate, low, high = (interval[key] for key in ("estimate", "low", "high"))
    width = 0.0 if low is None or high is None else high - low

    def show(value: float | None) -> str:
        if value is None or width < 1e-6:
            return "+" * (signed and (value or 0) > 0) + number(value)
        places = max(0, 1 - math.floor(math.log10(width)))
        if round(value, places) == 0:  # which side of zero it lies on may decide a verdict
            places += 2
        if round(value, places) == 0:
            return "0"
        return f"{value:{'+' * signed},.{places}f}"

    return show(estimate), "" if estimate is None else f"{show(low)} to {show(high)}"


def figure(interval: dict[str, float | None], with_interval: bool = True) -> str:
    """Such as "5.6 (4.1 to 6.8)"."""
    estimate, reach = parts(interval)
    return f"{estimate} ({reach})" if with_interval and reach else estimate


def tail(tau: float) -> str:
    """The episodes that the CVaR averages."""
    return "all episodes" if tau == 1 else f"the worst {tau * 100:g}% of episodes"


def title(name: str) -> str:
    """A policy's name, for a reader who does not know ours."""
    return {LOGGED: "current practice", PRIMARY: "the planned policy"}.get(name, name)


def deciding_figure(entry: dict[str, Any]) -> str:
    """The key of the figure on which a policy's verdict rests."""
    return str(entry.get("decided_by", "cvar"))


def headline(summary: dict[str, Any], measure: str | None = None) -> str:
    """The verdict in a sentence. `measure` is the user's name for the reward."""
    name, policies, objective = summary["recommended"], summary["policies"], summary["objective"]
    if name == LOGGED:
        if policies[PRIMARY]["verdict"] == "worse":
            return "Keep current practice: the planned policy is worse."
        return "Keep current practice: these logs cannot tell whether any policy is better."
    key = deciding_figure(policies[name])
    who = f"The planned policy ({name})" if name == PRIMARY else name
    which = tail(1 if key == "mean" else objective["tau"])
    return (
        f"{who} is better than current practice: over {which}, total "
        f"{measure or objective['sense']} averages {figure(policies[name][key])}, "
        f"against {figure(policies[LOGGED][key], False)} today."
    )
