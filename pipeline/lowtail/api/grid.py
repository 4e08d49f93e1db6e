"""Runs over a grid of settings, which share the stages that their settings leave alike."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lowtail.adapters.ray_cluster import require_ray
from lowtail.adapters.ray_engine import in_tasks
from lowtail.api import QUIET, Location, default_folder, given
from lowtail.config.settings import SECTIONS, Settings
from lowtail.errors import InputError
from lowtail.stages.pipeline import Listener, Result, run_stages, run_untracked
from lowtail.store.records import STAGES
from lowtail.store.run_folder import RunFolder

MOST_RUNS = 1000


def sweep(
    logs: object,
    grid: Mapping[str, Sequence[Any]],
    out: Location | None = None,
    *,
    listener: Listener = QUIET,
    **settings: Any,
) -> list[Result]:
    """One run for each combination in `grid`, such as {"tau": [0.05, 0.2], "seed": [0, 1]}.

    Each is an ordinary run folder under `out`. The verdicts are each run's own: picking the best of
    many runs by its estimate flatters it.
    """
    root, base = Path(out or f"{default_folder(logs)}-sweep"), given(settings)
    keys = sorted(grid, key=_first_stage)
    product = itertools.islice(itertools.product(*(grid[key] for key in keys)), MOST_RUNS + 1)
    points = [dict(zip(keys, values, strict=True)) for values in product]
    names = [
        re.sub(r"[^\w.=,+-]+", "_", ",".join(f"{k}={v}" for k, v in p.items())) for p in points
    ]
    if not keys or not 0 < len(points) <= MOST_RUNS or len(set(names)) < len(names):
        raise InputError(
            f"A sweep needs 1 to {MOST_RUNS} distinct points, as in --vary tau=0.1,0.2."
        )
    for point in points:
        Settings.merged(base, point)
    runs = [_Run(root / names[0], base | points[0])]
    for (before, point), name in zip(itertools.pairwise(points), names[1:], strict=True):
        shared = min(_first_stage(key) for key in keys if point[key] != before[key])
        donor = next((run.path for run in reversed(runs) if run.shared < shared), None)
        runs.append(_Run(root / name, base | point, shared, donor))
    if Settings.merged(base).engine == "ray":
        return _on_ray(runs, logs, listener)
    return [run_stages(run.prepared(), STAGES, run.settings, listener, logs) for run in runs]


class _Run(NamedTuple):
    """A point of the grid. Its first `shared` stages are those of the earlier run `donor`."""

    path: Path
    settings: dict[str, Any]
    shared: int = 0
    donor: Path | None = None

    def prepared(self) -> Path:
        if self.donor is not None:
            with RunFolder.open(self.path, create=True) as run:
                run.adopt(RunFolder.read(self.donor), STAGES[: self.shared])
        return self.path


def _on_ray(runs: list[_Run], logs: object, listener: Listener) -> list[Result]:
    """Runs that share equally many stages are tasks side by side. A lone one has the cluster.

    Only this process writes to MLflow.
    """

    def whole(run: _Run) -> tuple[str, ...]:
        return run_untracked(run.prepared(), run.settings | {"engine": "local"}, logs)

    require_ray()
    results, root = {}, runs[0].path.parent
    for shared in sorted({run.shared for run in runs}):
        first, *others = wave = [run for run in runs if run.shared == shared]
        if not others:
            path = first.prepared()
            results[path] = run_stages(path, STAGES, first.settings, listener, logs)
            continue
        with RunFolder.open(first.path, create=True):  # the workers look for `root`
            listener.started("sweep")
        for run, skipped in zip(wave, in_tasks(root, whole, wave), strict=True):
            mirrored = run_stages(run.path, STAGES[-1:], run.settings, listener)
            results[run.path] = replace(mirrored, skipped=skipped)
    return [results[run.path] for run in runs]


def _first_stage(key: str) -> int:
    stages = (stage for stage, section in SECTIONS.items() if key in section.model_fields)
    return STAGES.index(next(stages, STAGES[0]))
