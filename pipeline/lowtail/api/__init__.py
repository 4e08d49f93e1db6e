"""The Python calls: the whole pipeline, and each stage alone.

Every call takes the settings of the command line as keywords, and `config=` for a TOML file of
them. Keywords win over the file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowtail.errors import InputError
from lowtail.ingest import read_settings_file
from lowtail.stages.pipeline import Listener, Result, run_stages
from lowtail.store.records import STAGES

if TYPE_CHECKING:
    from lowtail.exploration.folder import Explored

Location = str | os.PathLike[str]
QUIET = Listener()


def run(
    logs: object, out: Location | None = None, *, listener: Listener = QUIET, **settings: Any
) -> Result:
    """Every stage in order, skipping those whose inputs and settings have not changed.

    `logs` is a path, a glob, a polars, pandas or Arrow table, or a Minari or d3rlpy dataset.
    """
    return run_stages(out or default_folder(logs), STAGES, given(settings), listener, logs)


def ingest(
    logs: object, out: Location | None = None, *, listener: Listener = QUIET, **settings: Any
) -> Result:
    """The first stage alone. The later stages remember `settings`."""
    return run_stages(out or default_folder(logs), STAGES[:1], given(settings), listener, logs)


def _stage(name: str, purpose: str) -> Callable[..., Result]:
    def call(run: Location, *, listener: Listener = QUIET, **settings: Any) -> Result:
        return run_stages(run, [name], given(settings), listener)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"{purpose} Settings that are not given stay as the run last had them."
    return call


fit = _stage("fit", "Fit the low-rank models and the logging policy.")
plan = _stage("plan", "Plan for every threshold, and pick the one for tau.")
coverage = _stage("coverage", "Measure how well the logs cover the planned policy.")
baselines = _stage("baselines", "Train the policies to compare with.")
evaluate = _stage("evaluate", "Estimate every policy's return, and give a verdict.")
report = _stage("report", "Write the report page.")


def evaluate_on(
    run: Location, logs: object, *, listener: Listener = QUIET, **settings: Any
) -> dict[str, Any]:
    """Score a run's frozen policies on later logs. The result has the shape of the summary."""
    from lowtail.stages.later import judge_later_logs

    return judge_later_logs(run, logs, given(settings), listener)


def explore(
    env: str,
    out: Location | None = None,
    *,
    start: Location | None = None,
    listener: Listener = QUIET,
    **settings: Any,
) -> Explored:
    """Rep-UCB, or below a `tau` of 1 UCB-driven CVaR learning, in a Gymnasium environment.

    `env` is "Id-v0" or "module:Id-v0". `start` is a run whose dataset is the starting point.
    """
    from lowtail.exploration.folder import explore_into

    if not isinstance(env, str):
        raise InputError("env must be an environment's id. Register yours with gymnasium.register.")
    folder = out or default_folder(env.rpartition(":")[2])
    return explore_into(env, folder, start, given(settings), listener)


def given(settings: dict[str, Any]) -> dict[str, Any]:
    """The keywords, on top of the file that `config` names."""
    rest = {key: value for key, value in settings.items() if key != "config"}
    if callable(rest.get("policy")):
        rest["policy"] = [rest["policy"]]
    return (read_settings_file(settings["config"]) if settings.get("config") else {}) | rest


def default_folder(logs: object) -> Path:
    """A folder under runs/, named after the logs."""
    name = Path(logs).name.split(".")[0] if isinstance(logs, str | os.PathLike) else ""
    return Path("runs") / (re.sub(r"[^\w-]+", "-", name).strip("-") or "logs")
