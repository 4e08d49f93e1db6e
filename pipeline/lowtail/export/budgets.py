"""`Plan.budgets` in the graph, and where a budget falls on each member's grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtail.core.transitions import Array
from lowtail.export.graph import Value
from lowtail.export.request import Request
from lowtail.export.tables import Tables


@dataclass(frozen=True)
class Budgets:
    """What is left to earn. Far off a grid every action moves alike, so that part is kept apart."""

    positions: Value  # [n, M, 1]: in steps from each grid's first point
    surplus: Value  # [n, M]: the steps above each grid's top, which `positions` leaves out
    discounts: Value | None  # [n, 1]: γ to the power of the step, unless γ is 1


def budgets_of(request: Request, members: Sequence[Tables], sign: float) -> Budgets:
    plan, earned, discounts = members[0].plan, request.earned, None
    spacing = np.array([each.grids[0].step for each in members])
    lowest = np.column_stack([np.array([g.lowest for g in m.grids])[m.entries] for m in members])
    slope, level = (0.0, 0.0) if plan.rule.neutral else (-sign, members[0].threshold)
    if plan.objective.gamma < 1 and not plan.rule.neutral:
        gamma = earned.graph.lift(plan.objective.gamma, np.float64)
        discounts = gamma.op("Pow", request.true_steps)
        earned = (earned - sign * level).op("Div", discounts.op("Max", 1e-30))
        discounts, level = discounts.cast(np.float32), 0.0
    levels = (level - lowest) / spacing
    start = request.steps.pick(levels) if np.ptp(levels, axis=0).any() else levels[0]
    exact = earned.op("Gemm", [slope / spacing], start).cast(np.float32)
    low, high = np.transpose([each.phi.shift_range for each in members]) / spacing
    high += [each.grids[0].size - 1 for each in members]
    below_top = exact.op("Min", high)
    positions = below_top.op("Max", low).reshape(0, 0, 1)
    return Budgets(positions, exact - below_top, discounts)


def first_rows(
    request: Request, members: Sequence[Tables], rows: Sequence[int], at: Array
) -> Value:
    """[n, M, *at.shape]: where the step's entry starts, plus `at`.

    The table holds every entry of each member in turn, and `rows` rows for an entry.
    """
    sizes = [each * member.shape[0] for each, member in zip(rows, members, strict=True)]
    entries = np.column_stack([member.entries for member in members])
    starts = np.cumsum([0, *sizes[:-1]]) + entries * rows
    return request.steps.pick(np.add.outer(starts, at))
