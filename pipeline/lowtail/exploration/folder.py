"""Exploring into a locked folder that MLflow mirrors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lowtail.adapters.environments import Simulator
from lowtail.adapters.tracking import Tracker
from lowtail.config.explore import REUSED, ExploreSettings, OnlineSettings
from lowtail.errors import InputError
from lowtail.exploration.loop import Exploration
from lowtail.stages.pipeline import Listener
from lowtail.stages.workers import checked_device, one_core_each
from lowtail.store import dataset
from lowtail.store.records import EXPLORE, StageResult
from lowtail.store.rounds import LOGS, Round, drop_unfinished, read_rounds
from lowtail.store.run_folder import RunFolder, RunReader

MAY_CHANGE = ("episodes", "batch", "target", "device")
"""The settings that a resumed exploration need not share with its earlier rounds."""


@dataclass(frozen=True)
class Explored:
    """An exploration's folder, as a command left it."""

    path: Path
    summary: dict[str, Any]  # the contents of summary.json
    rounds: list[Round]
    tracking_problem: str | None

    @property
    def logs(self) -> Path:
        return self.path / LOGS


def explore_into(
    env: str,
    path: str | os.PathLike[str],
    start: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    listener: Listener,
) -> Explored:
    """Play rounds until the episodes are spent, going on from any that the folder holds."""
    known = (*ExploreSettings.model_fields, *REUSED)
    if strange := [key for key in given if key not in known]:
        raise InputError(f"explore has no setting {strange[0]!r}. It has {', '.join(known)}.")
    inherited, digest = _inherited(Path(start)) if start else ({}, None)
    settings = OnlineSettings.merged(inherited, given)
    checked_device(settings.device)
    values = {"env": env, "start": digest} | {key: getattr(settings, key) for key in known}
    params = {key: value for key, value in values.items() if key not in MAY_CHANGE}
    with (
        Simulator(env, settings.env_options) as simulator,
        RunFolder.open(path, create=True) as run,
        Tracker(path) as tracker,
        one_core_each(),
    ):
        listener.started(EXPLORE)
        exploration = Exploration(run.path, simulator, settings, _earlier(run, params))

        def work(_: Path) -> StageResult:
            for done in exploration.go_on(params, Path(start) if start else None):
                listener.progressed(done.episodes, settings.episodes)
            return _result(exploration.rounds)

        if not exploration.finished:
            run.drop(EXPLORE)
        listener.finished(*run.execute(EXPLORE, after=(), params=values, work=work))
        listener.started("tracking")
    if tracker.problem:
        listener.warn(tracker.problem)
    return Explored(run.path, run.summary, exploration.rounds, tracker.problem)


def _inherited(start: Path) -> tuple[dict[str, Any], str | None]:
    """The objective of the run that exploration starts from, and its dataset's digest."""
    run = RunReader(start)
    digest, objective = run.require("ingest").dataset_digest, dataset.read_objective(start)
    settings = {"gamma": objective.gamma, "horizon": objective.horizon or "inf"}
    return settings | {key: value for key, value in run.settings.items() if key == "tau"}, digest


def _earlier(run: RunFolder, params: dict[str, Any]) -> list[Round]:
    rounds = read_rounds(run.path)
    if run.records.keys() - {EXPLORE} and not rounds:
        raise InputError(f"{run.path} holds a run. Explore into a new or empty folder with --out.")
    for key, value in rounds[0].params.items() if rounds else ():
        if params.get(key) != value:
            raise InputError(
                f"{run.path} was explored with {key} = {value!r}, not {params.get(key)!r}. "
                "Repeat that setting to go on, or choose another --out."
            )
    drop_unfinished(run.path, rounds)
    return rounds


def _result(rounds: list[Round]) -> StageResult:
    last = rounds[-1]
    assert last.best is not None
    learned = [done.learned for done in rounds if done.learned]
    best, tau = learned[last.best - 1], last.params["tau"]
    curves: dict[str, Any] = {
        "episodes": [float(done.episodes) for done in rounds[1:]],
        "trial_cvar": [each.cvar.estimate for each in learned],
        "trial_mean": [each.mean.estimate for each in learned],
        "bonus": [each.bonus for each in learned],
        "relative_condition_number": [each.relative_condition_number for each in learned],
        "clusters": [each.clusters for each in learned],
    }
    trial = {"episodes": best.trial_episodes, "cvar": asdict(best.cvar), "mean": asdict(best.mean)}
    facts = {"episodes": last.episodes, "rounds": last.number, "best_round": last.best}
    tail = "" if tau == 1 else f"a CVaR at {tau:g} of {best.cvar.estimate:.4g} and "
    return StageResult(
        metrics={"best_round": last.best, "best_trial_cvar": best.cvar.estimate},
        curves=curves,
        summary={
            "objective": asdict(best.objective) | {"tau": tau, "sense": "reward"},
            "exploration": facts | {"env": last.params["env"], "trial": trial, "curves": curves},
        },
        notes=[
            f"Played {last.episodes:,} episodes in {last.number} rounds.",
            f"The best policy is that of round {last.best}. In its trial of "
            f"{best.trial_episodes:,} episodes it had {tail}a mean of {best.mean.estimate:.4g}.",
        ],
    )
