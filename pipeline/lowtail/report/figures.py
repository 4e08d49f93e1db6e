"""The figures of each stage, as the page and MLflow both show them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from lowtail.report.canvas import BLUE, INK, MUTED, ORANGE, draw, key, shorten
from lowtail.report.distributions import Floats, returns_figure
from lowtail.store.records import DISTRIBUTIONS, PRIMARY
from lowtail.store.run_reader import RunReader

PLANNED = "Planner's own figures, not estimates of performance"
WORTH_SHOWING = 0.01
"""A point joins the frontier if it gains this share of the range of planned means."""


def stage_figures(run_path: Path, stage: str) -> dict[str, str]:
    """A finished stage's figures, as SVG by name."""
    if stage not in STAGE_FIGURES:
        return {}
    run = RunReader(run_path)
    return figures_of(run, stage, run.summary["objective"]["sense"])


def figures_of(run: RunReader, stage: str, measure: str) -> dict[str, str]:
    """Those of a stage's figures that have anything to show. `measure` names the reward."""
    drawn = {name: plot(run, shorten(measure, 24)) for name, plot in STAGE_FIGURES[stage].items()}
    return {name: svg for name, svg in drawn.items() if svg}


def read_returns(run: RunReader) -> dict[str, list[float]]:
    """Each policy's quantiles from the worst to the best, or none if nothing was held out."""
    if all(file.path != DISTRIBUTIONS for file in run.records["evaluate"].files):
        return {}
    returns = json.loads((run.path / DISTRIBUTIONS).read_bytes())
    return {name: values for name, values in returns.items() if None not in values}


def undominated(tails: Floats, means: Floats) -> list[int]:
    """From the best tail on, the points that give up tail for a better mean. Higher is better."""
    kept: list[int] = []
    step = WORTH_SHOWING * np.ptp(means)
    for index in np.lexsort((-means, -tails)):
        if not kept or means[index] > means[kept[-1]] + step:
            kept.append(int(index))
    return kept


def _returns(run: RunReader, measure: str) -> str | None:
    summary, returns = run.summary, read_returns(run)
    objective = summary["objective"]
    cvars = {name: summary["policies"][name]["cvar"]["estimate"] for name in returns}
    cost = objective["sense"] == "cost"
    label = f"Total {measure} ({'lower' if cost else 'higher'} is better)"
    return returns_figure(returns, cvars, objective["tau"], label, cost) if returns else None


def _planned(run: RunReader) -> Floats:
    """The thresholds, and the planned CVaR and mean of each: [3, B]."""
    names = "threshold", "planned_cvar_by_threshold", "planned_mean_by_threshold"
    curves = np.array([run.records["plan"].curves[name] for name in names])
    return curves[:, np.isfinite(curves).all(0)]


def _search(run: RunReader, measure: str) -> str | None:
    (thresholds, tails, _), aim = _planned(run), run.summary["policies"][PRIMARY]

    def paint(axes: Axes) -> None:
        axes.plot(thresholds, tails, color=MUTED)
        axes.set(xlabel=f"Threshold for total {measure}", ylabel="Planned CVaR")
        key(axes, (PLANNED, MUTED))
        if aim["threshold"] is not None:
            axes.plot(aim["threshold"], aim["planned_cvar"], "o", color=BLUE, markersize=8)

    return draw(paint) if len(thresholds) else None


def _frontier(run: RunReader, _: str) -> str | None:
    summary, (__, tails, means) = run.summary, _planned(run)
    objective, aim = summary["objective"], summary["policies"][PRIMARY]
    if objective["tau"] == 1 or not len(tails):
        return None
    sign = -1 if objective["sense"] == "cost" else 1
    kept = undominated(sign * tails, sign * means)

    def paint(axes: Axes) -> None:
        axes.plot(tails[kept], means[kept], "o-", color=MUTED, markersize=3)
        axes.set(xlabel=f"Planned CVaR at {objective['tau']:g}", ylabel="Planned mean")
        key(axes, (PLANNED, MUTED))
        if aim["threshold"] is not None:
            axes.plot(aim["planned_cvar"], aim["planned_mean"], "o", color=BLUE, markersize=8)

    return draw(paint)


def _spectrum(run: RunReader, _: str) -> str | None:
    sizes = np.array(run.records["coverage"].curves["spectrum"])
    powers = np.log10(sizes[sizes > 0])

    def paint(axes: Axes) -> None:
        axes.plot(1 + np.arange(len(powers)), powers, "o", color=BLUE, markersize=3)
        axes.set_yticks(*_decades(powers))
        axes.locator_params("x", integer=True)
        axes.set(xlabel="Direction of the features", ylabel="Eigenvalue", xlim=(0, len(powers) + 1))

    return draw(paint, height=2.5) if len(powers) else None


def _fit(run: RunReader, _: str) -> str | None:
    colours = {"block": ORANGE, "smooth": BLUE}
    lines = [
        (family, points)
        for member in run.summary["fit"]["members"]
        for family, errors in member["error_by_cells"].items()
        if len(points := [(math.log10(n), e) for n, e in errors if n and e is not None]) > 1
    ]

    def paint(axes: Axes) -> None:
        families, curves = zip(*lines, strict=True)
        shades = [colours.get(family, INK) for family in families]
        axes.add_collection(LineCollection(curves, colors=shades, linewidths=1))
        axes.autoscale_view()
        axes.set_xticks(*_decades(np.concatenate(curves)[:, 0]))
        axes.set(xlabel="Cells into which states are grouped", ylabel="Held-out error")
        key(
            axes, *dict.fromkeys((f"— {f} class", c) for f, c in zip(families, shades, strict=True))
        )

    return draw(paint, height=2.5) if lines else None


def _decades(powers: Floats) -> tuple[range, list[str]]:
    """Ticks for an axis of logarithms. Matplotlib's own log scale is slow, and needs mathtext."""
    low, high = math.floor(powers.min() + 0.01), math.ceil(powers.max() - 0.01)
    ticks = range(low, high + 1, 1 + (high - low) // 5)
    return ticks, [f"{10.0**power:g}" for power in ticks]


STAGE_FIGURES: dict[str, dict[str, Callable[[RunReader, str], str | None]]] = {
    "fit": {"held_out_error": _fit},
    "plan": {"threshold_search": _search, "frontier": _frontier},
    "coverage": {"spectrum": _spectrum},
    "evaluate": {"returns": _returns},
}
"""Training curves are left out: MLflow plots them as metrics."""
