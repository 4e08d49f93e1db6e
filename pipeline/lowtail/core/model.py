"""A low-rank MDP, P(y | s, a) = φ(s, a)ᵀ μ(y), in the finite form that planning needs.

An outcome y is a reward and a successor, jointly. Successors are K anchor states, or the end.
φ has a dense part and a sparse one, and either may be empty: a table of counts is all sparse, and
a linear MDP is all dense.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

Record = TypeVar("Record", bound=Any)
NUMBERS_A_PIECE = 400_000


def pieces(count: int, width: int) -> list[slice]:
    """Even runs of `count` rows, each of `width` numbers, that stay in the processor's cache."""
    runs = max(1, min(count, math.ceil(count * width / NUMBERS_A_PIECE)))
    return [slice(count * i // runs, count * (i + 1) // runs) for i in range(runs)]


def moved(record: Record, device: str | torch.device) -> Record:
    """A copy of a dataclass with its tensors on `device`."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return replace(record, **{k: v.to(device) for k, v in values.items() if isinstance(v, Tensor)})


@dataclass(frozen=True)
class Features:
    """φ(s, a) for some pairs, with what the logs say of each. Leading shapes are [n, A] or [P]."""

    dense: Tensor  # [..., D]
    cells: Tensor  # [..., S] int64: the positions of the sparse part's entries
    shares: Tensor  # [..., S]: their values
    shift: Tensor  # [...]: the reward that is known from (s, a); outcomes hold only the rest
    width: Tensor  # [...]: √(φᵀ Σ⁻¹ φ)

    def __getitem__(self, rows: slice) -> Features:
        return Features(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Features]) -> Features:
        return cls(*(torch.cat([getattr(p, field.name) for p in parts]) for field in fields(cls)))

    def pick(self, states: Tensor, actions: Tensor) -> Features:
        """The listed pairs of an [n, A] table."""
        pairs = states * self.shift.shape[1] + actions
        tables = (getattr(self, field.name).flatten(0, 1) for field in fields(self))
        return Features(*(table.index_select(0, pairs) for table in tables))

    def unflatten(self, shape: tuple[int, ...]) -> Features:
        """The table of a list that holds every pair, in order."""
        return Features(*(getattr(self, field.name).unflatten(0, shape) for field in fields(self)))

    def combine(self, dense: Tensor, sparse: Tensor) -> Tensor:
        """φᵀw, for weights w given as a dense part [D, m] and a sparse part [C, m]."""
        if not self.cells.shape[-1]:
            return self.dense @ dense
        cells, shares = self.cells.flatten(0, -2), self.shares.flatten(0, -2)
        total = embedding_bag(cells, sparse, mode="sum", per_sample_weights=shares)
        if len(dense):
            total.addmm_(self.dense.flatten(0, -2), dense)
        return total.view(*self.shift.shape, -1)


@dataclass(frozen=True)
class Outcomes:
    """μ: the outcomes, and each feature's measure over them. The dense measure may be signed."""

    successors: Tensor  # [O] int64: an anchor, or K for the end
    rewards: Tensor  # [O], less the pair's shift
    dense: Tensor  # [D, O]
    offsets: Tensor  # [C + 1] int64: the sparse measure, as compressed rows
    indices: Tensor  # int64
    shares: Tensor

    def integrate(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """w = Σ_y μ(y) f(y) for each column f of `values` [O, m]: parts [D, m] and [C, m]."""
        sparse = embedding_bag(
            self.indices,
            values,
            self.offsets,
            mode="sum",
            per_sample_weights=self.shares,
            include_last_offset=True,
        )
        return self.dense @ values, sparse

    def weigh(self, dense: Tensor, sparse: Tensor) -> Tensor:
        """The mass [O, m] on each outcome, from the mass on each feature: undoes `integrate`."""
        cells, offsets, shares = self._by_outcome
        reached = embedding_bag(cells, sparse, offsets, mode="sum", per_sample_weights=shares)
        return reached.addmm_(self.dense.T, dense)

    @property
    def sparse_size(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def _by_outcome(self) -> tuple[Tensor, Tensor, Tensor]:
        outcomes, order = self.indices.sort(stable=True)
        offsets = torch.searchsorted(outcomes, torch.arange(len(self.rewards)))
        return torch.repeat_interleave(self.offsets.diff())[order], offsets, self.shares[order]


@dataclass(frozen=True)
class LowRankModel:
    """Everything that the planner knows of a task."""

    # For a step: φ at every anchor and action, and which of those pairs may be chosen. Both [K, A].
    at: Callable[[int], tuple[Features, Tensor]]
    outcomes: Outcomes
    start: Tensor  # [K]: the distribution of the first state
    shift_range: tuple[float, float] = (0.0, 0.0)  # bounds every shift, at any state
