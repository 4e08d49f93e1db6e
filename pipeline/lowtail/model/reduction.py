"""Keeping the directions of the dense features that predict something: reduced-rank regression.

Most of the smooth class's features say nothing of what follows, yet every sweep pays for them.
"""

from __future__ import annotations

import torch
from torch import Tensor

LEAST_RANK = 48
LEAST_ROWS = 40_000
"""Past this many rows the rank grows, with their fourth root."""
HINGES = 24
NEGLIGIBLE = 1e-3


def rank_for(rows: float) -> int:
    return round(LEAST_RANK * max(1, rows / LEAST_ROWS) ** 0.25)


def probes(onward: Tensor, amounts: list[Tensor], rows: Tensor) -> Tensor:
    """Functions of the outcomes [O, m] like those that a planner asks about.

    They are the columns of `onward`, and the shortfalls of each of `amounts`. Each outcome has
    `rows` rows. Half of a whitening lets small differences count, but less than large ones.
    """
    hinges = [(torch.linspace(x.min(), x.max(), HINGES) - x[:, None]).relu() for x in amounts]
    weights = (rows / rows.sum()).double()
    blocks = [each.double() - weights @ each.double() for each in (onward, *hinges)]
    tests = torch.cat(
        [each / ((weights @ each.square()).sum() + 1e-300).sqrt() for each in blocks], 1
    )
    sizes, axes = torch.linalg.eigh(tests.T * weights @ tests)
    return tests @ axes * (sizes.relu() + 1e-4 * sizes.max() + 1e-300) ** -0.25


def leading_directions(measures: Tensor, tests: Tensor, rank: int) -> Tensor:
    """An orthonormal basis of at most `rank` whitened features that best predict `tests` [O, m].

    `measures` [D, O] is their μ, and `tests` have a mean of zero. The constant stays in the span,
    so a pair's weights on the outcomes still sum to one.
    """
    constant = torch.nn.functional.normalize(measures.sum(1), dim=0)[:, None]
    directions, sizes, _ = torch.linalg.svd(measures @ tests, full_matrices=False)
    leading = directions[:, sizes > NEGLIGIBLE * sizes[0]][:, : rank - 1]
    return torch.linalg.qr(torch.cat([constant, leading], 1)).Q
