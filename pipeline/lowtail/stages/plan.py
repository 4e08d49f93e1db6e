"""The plan stage: one pessimistic sweep for each member, and the search for the threshold."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowtail.config.settings import PlanSettings
from lowtail.errors import InputError
from lowtail.evaluation.assess import observed
from lowtail.planning.backup import Rule
from lowtail.planning.budgets import TIE, plan_model
from lowtail.planning.policy import Member
from lowtail.planning.threshold import Aim, Curves, Plans
from lowtail.stages.context import Context
from lowtail.stages.figures import describe_return
from lowtail.store.members import PLAN, write_members
from lowtail.store.records import LOGGED, PRIMARY, StageResult

AFTER = ("ingest", "fit")
FRONTIER = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1.0)


def params(context: Context) -> dict[str, Any]:
    return context.settings.of(PlanSettings)


def solve(context: Context, settings: PlanSettings) -> list[Plans]:
    """Every member's plans."""
    rule = Rule(alpha=settings.alpha, tie=TIE)

    def plan(index: int) -> Plans:
        plans = plan_model(
            *(context.models[index], context.training(index).first, context.objective, rule),
            size=settings.budgets,
            by_range=settings.penalty == "range",
            device=context.device,
        )
        context.models[index].rest()
        return plans

    floor = context.totals.bounds[0]
    return [replace(each, floor=floor) for each in context.each(plan, range(len(context.models)))]


def aim_of(
    plans: Sequence[Plans], settings: Mapping[str, Any], sign: float, *, strict: bool = False
) -> Aim:
    """The threshold that plan settings ask for. A mean out of reach is an error if `strict`."""
    least = -math.inf if settings["min_mean"] is None else sign * settings["min_mean"]
    aim = Curves.of(plans).search(settings["tau"], least)
    if strict and aim.planned_mean < least:
        raise InputError(
            f"No policy has a planned mean of {sign * least:g}: the best is "
            f"{sign * aim.planned_mean:.4g}. Ask for less with --min-mean."
        )
    return aim


def work(context: Context, folder: Path) -> StageResult:
    settings, sign = context.settings, context.schema.sign
    plans = solve(context, settings)
    curves, aim = Curves.of(plans), aim_of(plans, params(context), sign, strict=True)
    context.members = list(map(Member, context.models, plans))
    write_members(folder / PLAN, plans)
    policies = {}
    if (practice := observed(context.totals, settings.tau)) is not None:
        policies[LOGGED] = describe_return(practice, settings.tau, context.totals.bounds, sign)
    policies[PRIMARY] = in_user_sign(aim, sign)
    levels = sorted({*FRONTIER, settings.tau})
    frontier = [{"tau": tau} | in_user_sign(curves.search(tau), sign) for tau in levels]
    return StageResult(
        metrics=policies[PRIMARY],
        curves={
            "threshold": sign * curves.thresholds,
            "planned_cvar_by_threshold": sign * curves.bound(settings.tau),
            "planned_mean_by_threshold": sign * curves.mean,
        },
        summary={"objective": {"tau": settings.tau}, "policies": policies, "frontier": frontier},
        notes=[_note(aim, sign)],
    )


def in_user_sign(aim: Aim, sign: float) -> dict[str, Any]:
    return {name: sign * value for name, value in vars(aim).items()}


def _note(aim: Aim, sign: float) -> str:
    if math.isinf(aim.threshold):
        return "The policy seeks the best mean: no finite threshold does more for this tail."
    side = "above" if sign > 0 else "below"
    return f"The policy aims to keep each episode's total {side} {sign * aim.threshold:.4g}."
