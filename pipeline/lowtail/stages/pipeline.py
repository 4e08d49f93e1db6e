"""Running stages in order, into a locked run folder that MLflow mirrors."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lowtail.adapters.ray_cluster import require_ray
from lowtail.adapters.ray_engine import in_tasks
from lowtail.adapters.tracking import Tracker
from lowtail.config.settings import Settings
from lowtail.ingest.peers import Each
from lowtail.stages import ingest
from lowtail.store.records import STAGES, StageRecord
from lowtail.store.run_folder import RunFolder


class Listener:
    """Hears how the work goes. This one says nothing."""

    def started(self, stage: str) -> None:
        """A stage begins."""

    def progressed(self, done: int, total: int) -> None:
        """It has done some of its jobs."""

    def finished(self, record: StageRecord, skipped: bool) -> None:
        """It has ended, or was up to date."""

    def warn(self, message: str) -> None:
        """Something went wrong that costs no work."""


@dataclass(frozen=True)
class Result:
    """A run folder, as a command left it."""

    path: Path
    summary: dict[str, Any]  # the contents of summary.json
    skipped: tuple[str, ...]  # the stages that were up to date
    tracking_problem: str | None  # why MLflow is not up to date

    @property
    def recommended(self) -> str | None:
        """The name of the policy to use, which is "logged" for current practice."""
        return self.summary.get("recommended")

    @property
    def report(self) -> Path:
        return self.path / "report.html"


def run_stages(
    path: str | os.PathLike[str],
    stages: Sequence[str],
    given: Mapping[str, Any],
    listener: Listener,
    source: object = None,
) -> Result:
    """Settings that are not `given` are the defaults from ingest on, and else the run's own."""
    fresh, skipped, warned = stages[0] == "ingest", [], False
    settings = Settings.merged(given)
    if settings.engine == "ray":
        require_ray()
    first = ingest.params(source, settings) if fresh else {}  # a missing file makes no folder
    with RunFolder.open(path, create=fresh) as run, Tracker(path) as tracker:
        settings = settings if fresh else Settings.merged(run.settings, given)
        runner = _Runner(run, settings, listener)
        for stage in stages:
            listener.started(stage)
            record, was_skipped = (
                runner.ingest(source, first) if stage == "ingest" else runner(stage)
            )
            run.save_settings(settings.model_dump(mode="json"))
            tracker.sync()
            listener.finished(record, was_skipped)
            skipped += [stage] * was_skipped
            if not warned and tracker.problem:
                listener.warn(tracker.problem)
                warned = True
        listener.started("tracking")
    if not warned and tracker.problem:
        listener.warn(tracker.problem)
    return Result(Path(path), run.summary, tuple(skipped), tracker.problem)


def run_untracked(path: Path, given: Mapping[str, Any], source: object) -> tuple[str, ...]:
    """Every stage, in silence and without MLflow. Gives the stages that were up to date."""
    settings = Settings.merged(given)
    first = ingest.params(source, settings)
    with RunFolder.open(path, create=True) as run:
        runner = _Runner(run, settings, Listener())
        done = [runner.ingest(source, first), *map(runner, STAGES[1:])]
        run.save_settings(settings.model_dump(mode="json"))
    return tuple(record.stage for record, skipped in done if skipped)


class _Runner:
    """Imports torch only after ingest, by when MLflow is starting up beside it."""

    def __init__(self, run: RunFolder, settings: Settings, listener: Listener) -> None:
        self._run, self._settings, self._listener = run, settings, listener
        self._context: Any = None

    def ingest(self, source: object, params: dict[str, Any]) -> tuple[StageRecord, bool]:
        each: Each = partial(in_tasks, self._run.path) if self._settings.engine == "ray" else map
        work = partial(ingest.work, source, self._settings, each=each)
        return self._run.execute("ingest", after=(), params=params, work=work)

    def __call__(self, stage: str) -> tuple[StageRecord, bool]:
        from lowtail.stages.context import Context
        from lowtail.stages.workers import one_core_each, release_memory

        run, module = self._run, import_module(f"lowtail.stages.{stage}")
        self._context = self._context or Context(run, self._settings, self._listener.progressed)
        after = [*module.AFTER, *(s for s in getattr(module, "OPTIONAL", ()) if s in run.records)]
        for name in after:
            run.require(name)
        release_memory()
        with one_core_each():
            params, work = module.params(self._context), partial(module.work, self._context)
            return run.execute(stage, after=after, params=params, work=work)
