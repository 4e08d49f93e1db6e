"""Matplotlib, set up to draw quickly and repeatably, with text kept as text."""

from __future__ import annotations

import io
import re
import unicodedata
import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

INK, MUTED, BLUE, PALE, ORANGE = "#1c2430", "#5b6675", "#1f5fa8", "#a9bfd9", "#c8531b"
WASH = "#fbe6da"
WIDTH = 4.8
"""Inches. Text stays legible when a phone shrinks a figure this wide."""

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lowtail",
    "text.parse_math": False,
    "text.usetex": False,
    "text.color": INK,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans"],
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}
_ABOVE: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def draw(paint: Callable[[Axes], None], height: float = 2.9, left: float = 0.9) -> str:
    """One pair of axes as an <svg> element. Sizes are in inches."""
    bottom, top, right, svg = 0.52, 0.3, 0.2, io.StringIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the browser has the fonts
        figure = Figure(figsize=(WIDTH, height))
        size = (WIDTH - left - right) / WIDTH, (height - bottom - top) / height
        axes = figure.add_axes((left / WIDTH, bottom / height, *size))
        for axis, most in (axes.xaxis, 5), (axes.yaxis, 4):
            axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(FuncFormatter(_tick))
        axes.xaxis.set_label_coords(0.5, -0.3 / (height * size[1]))  # spares measuring the ticks
        axes.yaxis.set_label_coords(-(left - 0.2) / (WIDTH * size[0]), 0.5)
        axes.set_title("", y=1)  # as does a title with a fixed place
        paint(axes)
        FigureCanvasSVG(figure).print_svg(svg, metadata=_NO_METADATA)
    element = svg.getvalue()[svg.getvalue().index("<svg") :]
    return re.sub(r'<g id="[^"]*"', "<g", element)  # they would repeat within a page


def key(axes: Axes, *entries: tuple[str, str]) -> None:
    """Labels in their own colours, in a row above the axes. It costs far less than a legend."""
    for place, (text, colour) in enumerate(entries):
        axes.annotate(text, (1.16 * place / len(entries), 1), (0, 7), color=colour, **_ABOVE)


def shorten(text: str, width: int) -> str:
    """A user's label on one line of about `width` Latin letters, in characters that XML allows."""
    shown = "".join(letter if letter.isprintable() else " " for letter in text)
    ends = accumulate(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in shown)
    count = sum(end <= width for end in ends)
    return shown if count == len(shown) else f"{shown[: count - 1]}…"


def _tick(value: float, _: int) -> str:
    for size, suffix in (1e9, "bn"), (1e6, "M"):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{round(value, 12) + 0.0:,g}"
