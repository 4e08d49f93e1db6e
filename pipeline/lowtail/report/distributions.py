"""The figure of every policy's returns: one histogram a row, with the tail shaded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from numpy.typing import NDArray

from lowtail.report.canvas import INK, MUTED, ORANGE, PALE, WASH, draw, key, shorten
from lowtail.report.wording import tail, title

BINS = 40
TALLEST = 0.62
"""The share of its row that the tallest bar takes. The label has the rest."""

Floats = NDArray[np.float64]
Box = list[tuple[float, float]]


@dataclass(frozen=True)
class Histogram:
    """Shares of episodes in each bin, and the part of each share that lies in the tail."""

    centres: Floats
    shares: Floats
    tail: Floats


def histograms(quantiles: Sequence[Sequence[float]], tau: float) -> list[Histogram]:
    """On common bins, from evenly spaced quantiles that run from the worst to the best.

    A bin is a whole number of the smallest gap between values, so counts show no false comb.
    """
    values = np.unique(np.round(np.concatenate(quantiles), 9))
    gap = float(np.diff(values).min()) if len(values) > 1 else 1.0
    width = gap * max(1, math.ceil(np.ptp(values) / gap / BINS))
    start = values[0] - gap / 2
    edges = start + width * np.arange(2 + (values[-1] - start) // width)
    found = []
    for each in quantiles:
        in_tail = (tau * len(each) - np.arange(len(each))).clip(0, 1)
        shares, worst = (np.histogram(each, edges, weights=w)[0] for w in (None, in_tail))
        found.append(Histogram(edges[:-1] + width / 2, shares / len(each), worst / len(each)))
    return found


def returns_figure(
    returns: Mapping[str, Sequence[float]],
    cvars: Mapping[str, float | None],
    tau: float,
    label: str,
    cost: bool,
) -> str:
    """Each row has its own vertical scale, and a mark at its entry in `cvars`."""
    rows = histograms(list(returns.values()), tau)
    centres = rows[0].centres
    span = float(np.ptp(centres)) or 1.0
    ends = centres[0] - span / 20, centres[-1] + span / 20
    bands, bars, tails = _boxes(rows, 0.44 * span / max(len(centres) - 1, 12), ends, cost)
    layers = [(bands, WASH), (bars, PALE), (tails, ORANGE)] if tau < 1 else [(bars, PALE)]
    marks = np.array([cvars.get(name) for name in returns], float)

    def paint(axes: Axes) -> None:
        axes.set(xlim=ends, ylim=(1 - len(rows), 1), yticks=[], xlabel=label)
        axes.spines["left"].set_visible(False)
        axes.hlines(-np.arange(len(rows)), *ends, colors=PALE, linewidths=0.6, zorder=0)
        for boxes, colour in layers:
            axes.add_collection(PolyCollection(boxes, facecolors=colour, lw=0), autolim=False)
        for i, name in enumerate(returns):
            axes.text(ends[0], TALLEST + 0.05 - i, shorten(title(name), 44), weight="bold")
        axes.plot(marks, 0.8 * TALLEST - np.arange(len(rows)), "v", color=INK)
        shaded = (f"■ {tail(tau)}", ORANGE if tau < 1 else MUTED)
        key(axes, shaded, (f"▼ their average{' (CVaR)' * (tau < 1)}", INK))

    return draw(paint, height=0.82 + 0.8 * len(rows), left=0.2)


def _boxes(
    rows: list[Histogram], half: float, ends: tuple[float, float], cost: bool
) -> tuple[list[Box], list[Box], list[Box]]:
    """Bands from the bad end to the edge of each tail, the bars, and the tails' part of them."""
    bands, bars, tails = list[Box](), list[Box](), list[Box]()
    for i, row in enumerate(rows):
        for boxes, shares in (bars, row.shares), (tails, row.tail):
            heights = zip(row.centres, TALLEST * shares / row.shares.max(), strict=True)
            boxes += [_box(x - half, x + half, -i, height) for x, height in heights if height]
        held = row.centres[row.tail > 0]
        left, right = (held[0] - half, ends[1]) if cost else (ends[0], held[-1] + half)
        bands.append(_box(left, right, -i, TALLEST))
    return bands, bars, tails


def _box(left: float, right: float, base: float, height: float) -> Box:
    return [(left, base), (left, base + height), (right, base + height), (right, base)]
