"""A member's plan, tabulated for every step, cell, action and budget."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowtail.core.grid import Grid
from lowtail.core.model import Features
from lowtail.core.transitions import Array
from lowtail.model.fitted import FeatureMap
from lowtail.model.representation import Seen
from lowtail.planning.backup import Backup, Weights
from lowtail.planning.policy import Member
from lowtail.planning.sweep import Plan


@dataclass(frozen=True)
class Tables:
    """A plan has an entry for each step, or fewer where its values converged."""

    member: Member
    threshold: float

    @property
    def phi(self) -> FeatureMap:
        return self.member.model.feature_map

    @property
    def plan(self) -> Plan:
        return self.member.plan_for(self.threshold)

    @cached_property
    def entries(self) -> Array:
        """The entry that serves each step. With no horizon there is one step."""
        return np.array([self.plan.index(t) for t in range(self.plan.objective.horizon or 1)])

    @cached_property
    def grids(self) -> list[Grid]:
        """Each entry's budgets. They differ in their origin alone."""
        plan, model = self.plan, self.member.model.low_rank
        backup = Backup(model, plan.grid, plan.objective, plan.rule)
        return [backup.grid_for(i + 1).less(*model.shift_range) for i in range(len(plan.actions))]

    @cached_property
    def cells(self) -> Array:
        """The cell of each cluster."""
        return np.unique(self.phi.hypothesis.cells.numpy(), return_inverse=True)[1]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The numbers of entries, cells, actions and budgets."""
        actions = self.phi.tallies.shape[1]
        return len(self.grids), int(self.cells.max()) + 1, actions, self.grids[0].size

    def __iter__(self) -> Iterator[tuple[Weights, Features, Tensor]]:
        """For each entry its weights, each cell's pairs, and their counted moments [P, 3, B]."""
        values, hypothesis = self.member.values_for(self.threshold), self.phi.hypothesis
        by_period: dict[int, Features] = {}
        for entry in range(len(self.grids)):
            step = (self.plan.objective.horizon or 1) - 1 - entry
            period = int(hypothesis.periods[min(step, len(hypothesis.periods) - 1)])
            if period not in by_period:
                by_period[period] = self._pairs(step)
            weights, pairs = values._weights(entry), by_period[period]
            counted = weights.sparse[pairs.cells] * pairs.shares[..., None, None]
            yield weights, pairs, counted.sum(1)

    def _pairs(self, step: int) -> Features:
        """φ for each cell and action. Only its sparse part is the same throughout the cell."""
        _, cells, actions, _ = self.shape
        clusters = torch.from_numpy(np.unique(self.cells, return_index=True)[1])
        hidden = torch.zeros(cells, len(self.phi.representation.projection))
        steps, familiar = torch.full((cells,), step), torch.ones(cells, dtype=torch.bool)
        seen = Seen(np.zeros((cells, 0)), steps, hidden, clusters, familiar)
        rows, chosen = torch.ones(cells, actions).nonzero(as_tuple=True)
        return self.phi(seen[rows], chosen)
