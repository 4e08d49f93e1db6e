"""Functions of the budget, tabulated on an even grid."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

SNAP = 1e-3
"""A position this close to a grid point, in grid steps, is on it."""


@dataclass(frozen=True)
class Grid:
    """The budgets `step * first`, `step * (first + 1)`, and so on, counted from `origin`.

    Where every step pays about the same, the budgets that matter move by that `pace` each step. A
    grid that moves with them needs to span only the spread of returns, and not their size.
    """

    step: float
    first: int
    size: int
    origin: float = 0.0
    pace: float = 0.0

    @classmethod
    def covering(cls, low: float, high: float, size: int, unit: float | None = None) -> Grid:
        """About `size` budgets over [low, high] and zero, on the rewards' lattice if it is given.

        A lattice needs no interpolation, so it is kept even where it takes twice as many points.
        """
        low, high = min(low, 0.0), max(high, 0.0)
        step = (high - low) / size or 1.0
        if unit is not None:
            step = unit if step <= 2 * unit else unit * round(step / unit)
        first = math.floor(low / step + SNAP) - 1
        return cls(step, first, math.ceil(high / step - SNAP) - first + 2)

    @property
    def points(self) -> Tensor:
        return (torch.arange(self.size, dtype=torch.float64) + self.first) * self.step + self.origin

    @property
    def lowest(self) -> float:
        return self.first * self.step + self.origin

    def paced(self, steps: float) -> Grid:
        """The grid, moved by so many discounted steps' pay."""
        return replace(self, origin=self.origin + self.pace * steps)

    def less(self, low: float, high: float) -> Grid:
        """The grid that holds b − x, for b on this one and x in [low, high]."""
        below, above = math.ceil(high / self.step), math.ceil(-low / self.step)
        return replace(self, first=self.first - below, size=self.size + below + above)

    def position(self, budgets: Tensor) -> Tensor:
        """Where `budgets` fall, in steps from the first point."""
        exact = (budgets.double() - self.origin) / self.step - self.first
        whole = exact.round()
        return torch.where((exact - whole).abs() < SNAP, whole, exact)

    def bracket(self, budgets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The point below each budget, the share of the one above, and the budget off the grid."""
        position = self.position(budgets)
        inside = position.clamp(0, self.size - 1)
        below = inside.floor().clamp(max=self.size - 2)
        return below.long(), (inside - below).float(), ((position - inside) * self.step).float()


def beyond(excess: Tensor, slopes: Tensor) -> Tensor:
    """What `excess` budget off the grid adds: slope 1 above the grid, and `slopes` below it."""
    return excess.clamp(min=0) + excess.clamp(max=0) * slopes


def slide(
    tables: Tensor, source: Grid, rows: Tensor, amounts: Tensor, target: Grid, slopes: Tensor
) -> Tensor:
    """Read `tables[rows[i]]` at b − `amounts[i]`, for each budget b of `target`.

    `tables` is [R, C, B] on `source`, and the result is [len(rows), C, B] on `target`, which has
    the same step. `slopes` [C] continues each channel below the grid.
    """
    start = source.position(target.lowest - amounts.double())
    inside = start.clamp(-target.size, source.size)
    whole = inside.floor().long()
    share = (inside - whole).float()[:, None, None]
    between = bool(share.any())
    width = target.size + between
    left, right = max(0, -int(whole.min())), max(0, int(whole.max()) + width - source.size)
    if left or right:
        reach = torch.arange(-left, right + 1, device=tables.device) * source.step
        margin = beyond(reach, slopes[:, None])
        below, above = tables[..., :1] + margin[:, :left], tables[..., -1:] + margin[:, left + 1 :]
        tables = torch.cat([below, tables, above], -1)
    values = tables.unfold(-1, width, 1)[rows, :, whole + left]
    if between:
        values = torch.lerp(values[..., :-1], values[..., 1:], share)
    excess = ((start - inside) * source.step).float()
    return values + beyond(excess[:, None], slopes)[..., None] if excess.any() else values


def spread(
    mass: Tensor, source: Grid, rows: Tensor | None, amounts: Tensor, target: Grid, row_count: int
) -> Tensor:
    """Move `mass[i]` from each budget b to b − `amounts[i]` in row `rows[i]`: undoes `slide`.

    `mass` is [len(rows), B] on `source`, and the result is [row_count, B] on `target`. Mass that
    leaves the grid stays at its edge. With no `rows`, each keeps its place.
    """
    start = target.position(source.lowest - amounts.double())
    whole = start.floor()
    share = (start - whole).float()[:, None]
    if share.any():
        lower = torch.nn.functional.pad(mass * (1 - share), (0, 1))
        lower[:, 1:].addcmul_(mass, share)
        mass = lower
    columns = (whole.long()[:, None] + torch.arange(mass.shape[1])).clamp_(0, target.size - 1)
    shifted = mass.new_zeros(len(mass), target.size).scatter_add_(1, columns, mass)
    if rows is None:
        return shifted
    return mass.new_zeros(row_count, target.size).index_add_(0, rows, shifted)
