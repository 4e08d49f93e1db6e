"""The coverage stage: how far the logs support the planned policy."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowtail.core.schema import Schema
from lowtail.coverage.support import Condition, Region, regions, smallest_probability
from lowtail.evaluation.assess import FEWEST_IN_TAIL
from lowtail.evaluation.flow import Flow
from lowtail.stages.context import Context
from lowtail.stages.figures import describe_coverage
from lowtail.stages.plan import aim_of
from lowtail.store.records import PRIMARY, StageResult

AFTER = ("ingest", "fit", "plan")
THIN_ROWS = 100
THIN_RATIO = 3.0
"""An action is thin where the policy takes it this many times as often as the logs do."""


def params(context: Context) -> dict[str, Any]:
    return {}


def work(context: Context, folder: Path) -> StageResult:
    member, schema = context.members[0], context.schema
    aim = aim_of([member.plans], context.run.records["plan"].params, schema.sign)
    policy = partial(member.plan_for(aim.threshold).anchor_actions, aim.threshold)
    visits = Flow(member.model.low_rank, context.objective, context.grid(0), policy).visits
    number = context.span.condition_number(visits)
    found = regions(member.model, context.located, context.logs, visits)
    del context.located  # no later stage needs it
    places = [_describe(region, schema) for region in found]
    planned = np.sum([region.planned for region in found], 0)
    logged = np.sum([region.logged for region in found], 0)
    total = int(logged.sum())
    metrics: dict[str, Any] = {
        "relative_condition_number": number,
        "rank": context.span.rank,
        "smallest_logging_probability": smallest_probability(member.model, visits),
        "tail_episodes": context.tau * context.totals.episodes,
    }
    actions = [
        {"action": name, "rows": rows, "logged_share": rows / total, "policy_share": share}
        for name, rows, share in zip(schema.action_names, logged, planned, strict=True)
    ]
    thin = _thin(found, schema, total)
    details = {"spectrum": context.span.spectrum, "actions": actions, "regions": places}
    return StageResult(
        metrics=metrics,
        curves={"spectrum": context.span.spectrum.tolist()},
        summary={
            "policies": {PRIMARY: {"coverage": describe_coverage(number, context.span.rank)}},
            "coverage": metrics | details | {"thin": thin},
        },
        notes=_notes(metrics, thin),
    )


def _describe(region: Region, schema: Schema) -> dict[str, Any]:
    names, total = schema.action_names, region.planned.sum()
    return {
        "where": _where(region.conditions, schema),
        "share": total,
        "rows": region.logged.sum(),
        "policy": dict(zip(names, region.planned / (total or 1), strict=True)),
        "logged": dict(zip(names, region.logged / max(1, region.logged.sum()), strict=True)),
    }


def _where(conditions: list[Condition], schema: Schema) -> str:
    """Such as "stock is above 2 and at most 4, and segment is retail"."""
    phrases: dict[str, dict[str, str]] = {}
    remaining: dict[str, set[str]] = {}
    for condition in conditions:
        feature, holds = schema.features[condition.column], condition.holds
        shown, said = feature.show(condition.value), phrases.setdefault(feature.name, {})
        if math.isnan(condition.value):
            said["gap"] = "not measured" if holds else "measured"
        elif feature.categories is not None:
            left = {shown} if holds else set(feature.categories) - {shown}
            remaining[feature.name] = left = left & remaining.get(feature.name, left)
            gone = [each for each in feature.categories if each not in left]
            few = len(left) <= len(gone) and left
            said["label"] = " or ".join(sorted(left)) if few else "not " + " or ".join(gone)
        else:
            side = "at most" if holds else "above"
            said[side] = f"{side} {shown}"  # a later cut on the same side is the tighter one
    parts = [f"{name} is {' and '.join(sorted(said.values()))}" for name, said in phrases.items()]
    return ", and ".join(parts) or "in any state"


def _thin(found: list[Region], schema: Schema, rows: int) -> list[dict[str, Any]]:
    places: list[dict[str, Any]] = [
        {
            "where": _where(region.conditions, schema),
            "action": schema.action_names[action],
            "share": float(region.planned[action]),
            "rows": int(region.logged[action]),
            "ratio": float(region.planned[action] * rows / max(1, region.logged[action])),
        }
        for region in found
        for action in np.flatnonzero(region.planned >= 0.01)
    ]
    thin = [each for each in places if each["rows"] < THIN_ROWS or each["ratio"] >= THIN_RATIO]
    return sorted(thin, key=lambda place: -place["ratio"])[:5]


def _notes(metrics: dict[str, Any], thin: list[dict[str, Any]]) -> list[str]:
    number = metrics["relative_condition_number"]
    notes = [
        f"The policy leans up to {number:.3g} times as hard on some situations as the logs do "
        f"(the relative condition number, at rank {metrics['rank']}; 1 is current practice)."
        if math.isfinite(number)
        else "The policy takes actions that the logs never show: its coverage is unbounded.",
        "It relies on actions that current practice takes as rarely as "
        f"{metrics['smallest_logging_probability']:.1%} of the time.",
    ]
    for place in thin[:3]:
        where = place["where"] if place["where"] == "in any state" else f"where {place['where']}"
        notes.append(
            f"Thin: {place['action']} {where} is {place['share']:.0%} of the policy's decisions, "
            f"and the logs hold {place['rows']:,} such rows."
        )
    if not thin:
        notes.append("No action that the policy often takes is thin in the logs.")
    few = ", too few to judge it" * (metrics["tail_episodes"] < FEWEST_IN_TAIL)
    return [*notes, f"The tail holds about {metrics['tail_episodes']:,.0f} logged episodes{few}."]
