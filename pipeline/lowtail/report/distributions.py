"""The figure of every policy's returns: one histogram a row, with the tail shaded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from numpy.typing import NDArray

from lowtail.report.canvas import BLUE, ORANGE, PALE, draw, key, shorten
from lowtail.report.wording import title

BINS = 40
TALLEST = 0.72
"""The share of its row that the tallest bar takes. The label has the rest."""

Floats = NDArray[np.float64]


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
        shares, tail = (np.histogram(each, edges, weights=w)[0] for w in (None, in_tail))
        found.append(Histogram(edges[:-1] + width / 2, shares / len(each), tail / len(each)))
    return found


def returns_figure(returns: Mapping[str, Sequence[float]], tau: float, label: str) -> str:
    rows = histograms(list(returns.values()), tau)
    centres, scale = rows[0].centres, TALLEST / max(row.shares.max() for row in rows)
    span = float(np.ptp(centres)) or 1.0
    half = 0.44 * span / max(len(centres) - 1, 12)

    def bars(heights: list[Floats], colour: str) -> PolyCollection:
        boxes = [
            [(x - half, -i), (x - half, y - i), (x + half, y - i), (x + half, -i)]
            for i, row in enumerate(heights)
            for x, y in zip(centres, scale * row, strict=True)
            if y > 0
        ]
        return PolyCollection(boxes, facecolors=colour, linewidths=0)

    def paint(axes: Axes) -> None:
        ends = centres[0] - 0.05 * span, centres[-1] + 0.05 * span
        axes.set(xlim=ends, ylim=(1 - len(rows), 1), yticks=[], xlabel=label)
        axes.spines["left"].set_visible(False)
        axes.hlines(-np.arange(len(rows)), *ends, colors=PALE, linewidths=0.6)
        axes.add_collection(bars([row.shares for row in rows], PALE), autolim=False)
        if tau < 1:
            axes.add_collection(bars([row.tail for row in rows], ORANGE), autolim=False)
            key(axes, (f"■ the worst {tau * 100:g}%", ORANGE), ("■ other episodes", BLUE))
        for i, name in enumerate(returns):
            axes.text(ends[0], TALLEST + 0.04 - i, shorten(title(name), 44), weight="bold")

    return draw(paint, height=0.82 + 0.75 * len(rows), left=0.2)
