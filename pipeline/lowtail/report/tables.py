"""The rows of the page's tables, from the summary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lowtail.store.records import LOGGED, PRIMARY

UNKNOWN = dict.fromkeys(("estimate", "low", "high"))
NOTICEABLE = 0.05
"""A change in an action's share that is worth a reader's time."""
MOST_CHANGES = 3

_FIGURES = ("cvar", "mean", "var", "cvar_difference", "mean_difference")
_ABSENT = dict.fromkeys(_FIGURES, UNKNOWN) | {
    "verdict": None,
    "reason": "",
    "valid": True,
    "source": None,
    "effective_sample_size": None,
    "worst_outcome_chance": None,
    "coverage": {"status": "unknown", "relative_condition_number": None},
    "cross_checks": {},
    "rollouts": None,
}
_ABOUT = {
    LOGGED: "The decisions in the logs.",
    PRIMARY: "Planned to improve the worst outcomes, with caution where the logs are thin.",
    "risk-neutral": "Planned in the same way, but for the average of all episodes.",
    "unpenalised": "The planned policy without its caution.",
    "bc": "Behaviour cloning: imitates current practice.",
    "cql": "Conservative Q-learning: a standard method that aims at the average.",
    "bcq": "Batch-constrained Q-learning: a standard method that keeps to common actions.",
    "qr-cql": "Conservative Q-learning that acts on its own estimate of the worst outcomes.",
}


@dataclass(frozen=True)
class Bar:
    """An interval, its estimate and zero, as percentages of a table cell's width."""

    low: float
    estimate: float
    high: float
    zero: float


@dataclass(frozen=True)
class Change:
    """An action's share of the decisions in one place."""

    action: str
    logged: float
    policy: float


def policy_rows(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Current practice first. Every row has every key, whatever the logs allowed."""
    entries = summary["policies"]
    return {
        name: _ABSENT
        | entries[name]
        | {"name": name, "about": _ABOUT.get(name, "Your own policy.")}
        for name in sorted(entries, key=lambda name: name != LOGGED)
    }


def difference_bars(rows: dict[str, dict[str, Any]], key: str) -> dict[str, Bar]:
    """The valid differences in the figure `key`, on one scale that holds zero."""
    found = {
        name: [row[f"{key}_difference"][end] for end in ("low", "estimate", "high")]
        for name, row in rows.items()
        if row["valid"]
    }
    known = {name: [*ends, 0.0] for name, ends in found.items() if None not in ends}
    values = [value for ends in known.values() for value in ends]
    least, most = min(values, default=0), max(values, default=0)
    return {
        name: Bar(*(round(4 + 92 * (x - least) / (most - least or 1), 1) for x in ends))
        for name, ends in known.items()
    }


def departures(regions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The places that the policy reaches, with those where it changes most decisions first."""
    rows = []
    for region in (region for region in regions if region["share"]):
        changes = [Change(a, share, region["policy"][a]) for a, share in region["logged"].items()]
        changes.sort(key=lambda each: -abs(each.policy - each.logged))
        more = [each for each in changes if each.policy - each.logged >= NOTICEABLE]
        less = [each for each in changes if each.logged - each.policy >= NOTICEABLE]
        moved = region["share"] * sum(abs(each.policy - each.logged) for each in changes)
        if more or less:  # what one action gains, many may each lose a little of
            more = more or [max(changes, key=lambda each: each.policy - each.logged)]
            less = less or [min(changes, key=lambda each: each.policy - each.logged)]
        rows.append(
            region | {"more": more[:MOST_CHANGES], "less": less[:MOST_CHANGES], "moved": moved}
        )
    return sorted(rows, key=lambda row: (not row["more"], -row["moved"]))
