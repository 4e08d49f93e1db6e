"""The fit stage: one low-rank model for each fold, none of which sees its own fold."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lowtail.config.settings import FitSettings
from lowtail.core.schema import Schema
from lowtail.core.team import Team
from lowtail.errors import InputError
from lowtail.model.fit import Fit, Learned, Recipe, conclude, learn, sums_of
from lowtail.model.fitted import FittedModel
from lowtail.model.sums import Draft, Sums
from lowtail.stages.context import Context
from lowtail.store.members import MODEL, write_members
from lowtail.store.records import StageResult

AFTER = ("ingest",)
REWARD_RANGE = 1e14
"""Squares of returns must fit in single precision."""


def params(context: Context) -> dict[str, Any]:
    """A supplied φ is known by its values on logged states."""
    values = context.settings.of(FitSettings)
    if context.supplied is not None:
        states = context.logs.first.states
        features = context.supplied(states[:: 1 + len(states) // 2000])
        values["phi"] = hashlib.sha256(features.tobytes()).hexdigest()[:16]
    return values


def work(context: Context, folder: Path) -> StageResult:
    settings = context.settings
    if 0 < (size := context.totals.largest) < 1 / REWARD_RANGE or size > REWARD_RANGE:
        raise InputError(
            f"The largest {context.schema.sense} has a size of {size:.3g}, and it must lie between "
            f"{1 / REWARD_RANGE:g} and {REWARD_RANGE:g}. Change its unit, with an expression for "
            f"--{context.schema.sense}."
        )
    recipe = Recipe(
        context.objective,
        context.schema.ordered_actions,
        settings.model_class,
        settings.updates,
        context.supplied,
        context.device,
    )
    context.folds = context.split(settings.seed)

    def learn_member(team: Team, member: int) -> Learned:
        rng = np.random.default_rng([settings.seed, member])
        return learn(context.training(member), replace(recipe, team=team), rng)

    def conclude_member(job: tuple[int, Learned]) -> Fit:
        return conclude(job[1], context.training(job[0]).first, recipe)

    learned = context.together(learn_member, range(max(context.folds.max() + 1, 1)), folder)
    fits = list(context.each(conclude_member, list(enumerate(learned))))
    context.models = _counted(context, fits)
    write_members(folder / MODEL, context.models)
    members = list(map(partial(_describe, context.schema), context.models, fits))
    return StageResult(
        metrics={
            "log_likelihood_gain": -fmean(each.losses[-1] for each in fits),
            "held_out_error": fmean(each.errors[0][1] for each in fits),
        },
        curves={f"loss_member_{i}": each.losses for i, each in enumerate(fits)},
        summary={"fit": {"members": members}},
        notes=_notes(members, context.schema),
    )


def _counted(context: Context, fits: list[Fit]) -> list[FittedModel]:
    """Each member's model, with the sums of every later part added to those of the first."""
    drafts, totals = [each.draft for each in fits], [each.sums for each in fits]

    def count(index: int) -> dict[int, Sums]:
        part = context.logs[index]
        seen = {member: context.folds[part.groups] != member for member in range(len(drafts))}
        return {m: sums_of(drafts[m], part.take(rows)) for m, rows in seen.items() if rows.any()}

    for found in context.each(count, range(1, context.logs.count)):
        for member, sums in found.items():
            totals[member] += sums
    return list(map(Draft.finish, drafts, totals))


def _describe(schema: Schema, model: FittedModel, fitted: Fit) -> dict[str, Any]:
    best = dict[str, dict[int, float]]()
    for hypothesis, error in reversed(fitted.errors):
        best.setdefault(hypothesis.family, {})[hypothesis.cell_count * hypothesis.counted] = error
    columns = model.feature_map.representation.inputs.columns
    return {
        "class": model.feature_map.hypothesis.family,
        "description": model.feature_map.hypothesis.name,
        "features": len(model.outcomes.dense) + model.outcomes.sparse_size,
        "anchors": len(model.anchors),
        "columns": [schema.features[column.index].name for column in columns],
        "uses_step": not model.stationary,
        "held_out_error": fitted.errors[0][1],
        "error_by_cells": {family: sorted(errors.items()) for family, errors in best.items()},
    }


def _notes(members: list[dict[str, Any]], schema: Schema) -> list[str]:
    notes = ["Models: " + "; ".join(member["description"] for member in members) + "."]
    used = {name for member in members for name in member["columns"]}
    if unused := [feature.name for feature in schema.features if feature.name not in used]:
        more = f" and {len(unused) - 8} more" if len(unused) > 8 else ""
        notes.append(
            f"Left out, as they show no bearing on outcomes: {', '.join(unused[:8])}{more}."
        )
    if any(member["uses_step"] for member in members):
        notes.append("Outcomes change with the step, so the step is an input.")
    return notes
