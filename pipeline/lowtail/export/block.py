"""Action values where every member is a block model: one look-up in a table of finished values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtail.export.budgets import first_rows
from lowtail.export.graph import Value
from lowtail.export.request import Request
from lowtail.export.seeing import Sight
from lowtail.export.tables import Tables


def table_size(members: Sequence[Tables]) -> int:
    """How many numbers the table holds."""
    return sum(2 * int(np.prod(each.shape)) for each in members)


def action_values(
    request: Request, sight: Sight, positions: Value, members: Sequence[Tables]
) -> tuple[Value, Value]:
    """The scores [n, A], and a table that starts with the shortfalls: sums over the members."""
    actions, shapes = members[0].shape[2], [each.shape for each in members]
    table = np.zeros((table_size(members) // (2 * actions) + 1, 2, actions), np.float32)
    filled = 0  # the row past the end is the neighbour of the last, and never has any weight
    for member in members:
        for weights, pairs, moments in member:
            values = member.plan.rule.penalise(moments, weights.bounds, pairs.width)
            rows = values.unflatten(0, (-1, actions)).permute(0, 3, 2, 1).flatten(0, 1)
            table[filled : filled + len(rows)] = rows.numpy()
            filled += len(rows)
    cells = sight.clusters.pick(np.concatenate([each.cells * each.shape[3] for each in members]))
    starts = first_rows(request, members, [c * b for _, c, _, b in shapes], np.arange(2))
    corners = (cells + positions.cast(np.int64) + starts).pick(table)
    shares = (positions.op("Mod", 1, fmod=1) - [1, 0]).op("Abs").reshape(0, 1, 2 * len(members))
    total = shares @ corners.reshape(0, 2 * len(members), 2 * actions)
    total = total.reshape(0, 2 * actions)
    return total @ np.kron([[1], [members[0].plan.rule.tie]], np.eye(actions)), total
