"""Runs over a grid of settings, which share the stages that their settings leave alike."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lowtail.api import QUIET, Location, default_folder, given
from lowtail.config.settings import SECTIONS, Settings
from lowtail.errors import InputError
from lowtail.stages.pipeline import Listener, Result, run_stages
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
    results: list[Result] = []
    for before, point, name in zip([None, *points], points, names, strict=False):
        if before is not None:
            changed = min(_first_stage(key) for key in keys if point[key] != before[key])
            with RunFolder.open(root / name, create=True) as run:
                run.adopt(RunFolder.read(results[-1].path), STAGES[:changed])
        results.append(run_stages(root / name, STAGES, base | point, listener, logs))
    return results


def _first_stage(key: str) -> int:
    stages = (stage for stage, section in SECTIONS.items() if key in section.model_fields)
    return STAGES.index(next(stages, STAGES[0]))
