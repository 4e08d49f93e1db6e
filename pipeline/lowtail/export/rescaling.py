"""`model.inputs` in the graph: every member's inputs, from the encoded state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtail.export.graph import Value
from lowtail.export.pieces import Pieces, look_up, within
from lowtail.export.request import Request, by_category
from lowtail.model.inputs import INDICATOR, Column, Inputs

STRANGE, ONE = -2, -1
"""The last two inputs: how many columns `Inputs.covers` rejects, and 1, which carries biases."""


def input_width(members: Sequence[Inputs]) -> int:
    return max(max(1, int(inputs.starts[-1])) for inputs in members) + 2


def rescaled(request: Request, members: Sequence[Inputs]) -> Value:
    """[n, M, 1, Z]. Each input is a column times a slope plus a level, both looked up."""
    width, step = input_width(members), len(request.places)
    sources = np.full((len(members), width), step)  # any column that is never NaN
    slopes, levels = list[Pieces](), list[Pieces]()
    for member, inputs in enumerate(members):
        first, end = member * width, (member + 1) * width
        levels.append(Pieces(step, [], [(end + ONE, 1.0)], (end + ONE, 1.0)))
        for column, start in zip(inputs.columns, inputs.starts, strict=False):
            place = request.places[column.index]
            if column.numeric:
                sources[member, start] = place
                slopes.append(_slopes(column, place, first + start))
            levels.append(_levels(column, place, first + start))
            levels.append(_strangeness(column, place, end + STRANGE))
    table, result = request.table, look_up(request.table, levels, sources.size)
    if slopes:
        result += table.columns(sources.ravel()) * look_up(table, slopes, sources.size)
    result = result.cast(np.float32)
    filled = result.op("Imputer", imputed_value_floats=[0.0], replaced_value_float=np.nan)
    return filled.reshape(0, len(members), 1, width)


def _gradients(column: Column) -> list[float]:
    return [0.0, *(np.diff(column.levels) / np.diff(column.knots)), 0.0]


def _slopes(column: Column, place: int, target: int) -> Pieces:
    leaves = [(target, slope) for slope in _gradients(column)]
    return Pieces(place, column.knots.tolist(), leaves, (target, 0.0))


def _levels(column: Column, place: int, target: int) -> Pieces:
    nothing = 0, 0.0
    empty = (target + column.width - 1, INDICATOR) if column.has_gaps else nothing
    if column.categories:
        indicators = [(target + code, INDICATOR) for code in range(column.categories)]
        return by_category(place, indicators, nothing, empty)
    if not column.numeric:  # it was empty throughout the logs
        return Pieces(place, [], [nothing], empty)
    levels = [column.levels[0], *(column.levels - _gradients(column)[1:] * column.knots)]
    return Pieces(place, column.knots.tolist(), [(target, level) for level in levels], empty)


def _strangeness(column: Column, place: int, target: int) -> Pieces:
    usual, strange = (target, 0.0), (target, 1.0)
    empty = usual if column.has_gaps else strange
    if column.categories:
        return by_category(place, [usual] * column.categories, strange, empty)
    if not column.numeric:
        return Pieces(place, [], [strange], empty)
    return within(place, *column.familiar_range, strange, column.has_gaps)
