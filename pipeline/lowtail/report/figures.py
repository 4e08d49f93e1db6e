"""The figures of each stage."""

from __future__ import annotations

import io
from pathlib import Path

from matplotlib.figure import Figure

from lowtail.store.run_reader import RunReader


def stage_figures(run_path: Path, stage: str) -> dict[str, str]:
    """A finished stage's figures, as SVG by name."""
    curves = RunReader(run_path).records[stage].curves
    return {name: _line(name, values) for name, values in curves.items()}


def _line(name: str, values: list[float]) -> str:
    figure, svg = Figure(figsize=(6, 3.5)), io.StringIO()
    axes = figure.subplots()
    axes.plot(values)
    axes.set_title(name, parse_math=False)
    figure.savefig(svg, format="svg")
    return svg.getvalue()
