"""The fit stage: one low-rank model for each fold, none of which sees its own fold."""

from __future__ import annotations

import hashlib
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lowtail.config.settings import FitSettings
from lowtail.core.schema import Schema
from lowtail.errors import InputError
from lowtail.model.fit import Fit, Recipe, fit
from lowtail.stages.context import Context
from lowtail.stages.workers import in_parallel
from lowtail.store.members import MODEL, write_members
from lowtail.store.records import StageResult

AFTER = ("ingest",)
REWARD_RANGE = 1e14
"""Squares of returns must fit in single precision."""


def params(context: Context) -> dict[str, Any]:
    """A supplied φ is known by its values on logged states."""
    values = context.settings.of(FitSettings)
    if context.supplied is not None:
        features = context.supplied(context.data.states[:: 1 + len(context.data) // 2000])
        values["phi"] = hashlib.sha256(features.tobytes()).hexdigest()[:16]
    return values


def work(context: Context, folder: Path) -> StageResult:
    settings, data = context.settings, context.data
    if 0 < (size := np.abs(data.rewards).max()) < 1 / REWARD_RANGE or size > REWARD_RANGE:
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
    held_out = context.split(settings.seed)

    def fit_member(index: int) -> Fit:
        rng = np.random.default_rng([settings.seed, index])
        return fit(data.take(~held_out[index]), recipe, rng)

    fits = in_parallel(fit_member, range(len(held_out)), context.progress)
    context.models = [each.model for each in fits]
    write_members(folder / MODEL, context.models)
    members = [_describe(each, context.schema) for each in fits]
    return StageResult(
        metrics={
            "log_likelihood_gain": -fmean(each.losses[-1] for each in fits),
            "held_out_error": fmean(each.errors[0][1] for each in fits),
        },
        curves={f"loss_member_{i}": each.losses for i, each in enumerate(fits)},
        summary={"fit": {"members": members}},
        notes=_notes(members, context.schema),
    )


def _describe(fitted: Fit, schema: Schema) -> dict[str, Any]:
    model, best = fitted.model, dict[str, dict[int, float]]()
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
