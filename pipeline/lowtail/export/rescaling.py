"""`model.inputs` in the graph: every member's inputs, from the encoded state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtail.core.transitions import Array
from lowtail.export.graph import Value
from lowtail.export.pieces import Pieces, look_up, within
from lowtail.export.request import Request, by_category
from lowtail.model.inputs import INDICATOR, Column, Inputs

STRANGE, ONE = -2, -1
"""The last two inputs: how many columns `Inputs.covers` rejects, and 1, which carries biases."""
SAFE_PRODUCT = 1e7
"""A double of this size still has every digit that an input needs."""
NOTHING = 0, 0.0


def input_width(members: Sequence[Inputs]) -> int:
    return max(max(1, int(inputs.starts[-1])) for inputs in members) + 2


def rescaled(request: Request, members: Sequence[Inputs]) -> Value:
    """[n, M, 1, Z]. Each input is (a column − an origin) × a slope + a level, all looked up."""
    width, step = input_width(members), len(request.places)
    sources = np.full((len(members), width), step)  # any column that is never NaN
    origins, slopes, levels = list[Pieces](), list[Pieces](), list[Pieces]()
    for member, inputs in enumerate(members):
        first, end = member * width, (member + 1) * width
        levels.append(Pieces(step, [], [(end + ONE, 1.0)], (end + ONE, 1.0)))
        for column, start in zip(inputs.columns, inputs.starts, strict=False):
            place, target = request.places[column.index], first + start
            if column.numeric:
                sources[member, start] = place
                origin, slope, _ = _segments(column)
                slopes.append(_by_segment(column, place, target, slope))
                origins += [_by_segment(column, place, target, origin)] if origin.any() else []
            levels.append(_levels(column, place, target))
            levels.append(_strangeness(column, place, end + STRANGE))
    table, result = request.table, look_up(request.table, levels, sources.size)
    if slopes:
        values = table.columns(sources.ravel())
        values = values - look_up(table, origins, sources.size) if origins else values
        result += values * look_up(table, slopes, sources.size)
    result = result.cast(np.float32)
    filled = result.op("Imputer", imputed_value_floats=[0.0], replaced_value_float=np.nan)
    return filled.reshape(0, len(members), 1, width)


def _segments(column: Column) -> tuple[Array, Array, Array]:
    """The origin, slope and level below the first knot, and above each. Origins are 0 if safe."""
    knots, levels = (np.append(each[0], each) for each in (column.knots, column.levels))
    slopes = np.pad(np.diff(column.levels) / np.diff(column.knots), 1)
    if np.abs(slopes * knots).max() > SAFE_PRODUCT:
        return knots, slopes, levels
    return 0 * knots, slopes, levels - slopes * knots


def _by_segment(column: Column, place: int, target: int, values: Array) -> Pieces:
    return Pieces(place, column.knots.tolist(), [(target, each) for each in values], NOTHING)


def _levels(column: Column, place: int, target: int) -> Pieces:
    empty = (target + column.width - 1, INDICATOR) if column.has_gaps else NOTHING
    if column.categories:
        indicators = [(target + code, INDICATOR) for code in range(column.categories)]
        return by_category(place, indicators, NOTHING, empty)
    if not column.numeric:  # it was empty throughout the logs
        return Pieces(place, [], [NOTHING], empty)
    return _by_segment(column, place, target, _segments(column)[2])._replace(empty=empty)


def _strangeness(column: Column, place: int, target: int) -> Pieces:
    usual, strange = (target, 0.0), (target, 1.0)
    empty = usual if column.has_gaps else strange
    if column.categories:
        return by_category(place, [usual] * column.categories, strange, empty)
    if not column.numeric:
        return Pieces(place, [], [strange], empty)
    return within(place, *column.familiar_range, strange, column.has_gaps)
