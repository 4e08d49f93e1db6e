"""The baselines stage: d3rlpy policies, and our own policy with a part taken away."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from lowtail.config.settings import BaselineSettings, PlanSettings
from lowtail.stages.context import Context
from lowtail.stages.plan import solve
from lowtail.store.files import remove
from lowtail.store.members import UNPENALISED, write_members
from lowtail.store.records import StageResult

AFTER = ("ingest", "fit", "plan")
FOLDER = "baselines"
PEERS = ("bc", "cql", "bcq", "qr-cql")
ABLATIONS = ("risk-neutral", "unpenalised")


def params(context: Context) -> dict[str, Any]:
    asked = context.settings.baselines
    names = [name for name in (*ABLATIONS, *PEERS) if name in asked or "all" in asked]
    return context.settings.of(BaselineSettings) | {"baselines": names}


def work(context: Context, folder: Path) -> StageResult:
    """Each d3rlpy policy learns from the episodes that our first member learned from."""
    names, curves = params(context)["baselines"], dict[str, list[float]]()
    if "unpenalised" in names:
        settings = PlanSettings.model_validate(context.run.records["plan"].params | {"alpha": 0})
        write_members(folder / UNPENALISED, solve(context, settings))
    peers = [name for name in names if name in PEERS]
    for found in context.each(partial(_train, context, folder / FOLDER), peers, threads=False):
        curves |= found
    return StageResult(curves=curves, notes=[f"Baselines: {', '.join(names)}."] if names else [])


def _train(context: Context, folder: Path, name: str) -> dict[str, list[float]]:
    """Save one d3rlpy policy, and give its curves. d3rlpy changes settings of the whole process."""
    from lowtail.adapters.d3rlpy_baselines import train_baseline

    seed, updates = context.run.records["fit"].params["seed"], context.settings.baseline_updates
    task = context.training(0), context.objective, context.tau
    baseline = train_baseline(name, *task, seed, updates)
    remove(folder / name)  # what a killed worker left
    baseline.save(folder / name)
    return {f"{name}/{key}": values for key, values in baseline.curves.items()}
