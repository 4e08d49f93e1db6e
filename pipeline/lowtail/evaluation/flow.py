"""Running a fixed policy forward through a model.

The state carries the budget of a threshold of zero, which is minus the discounted reward so far. So
the mass that reaches the end, budget by budget, is the distribution of the return.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowtail.core.grid import Grid, spread
from lowtail.core.model import Features, LowRankModel, pieces
from lowtail.core.objective import Objective

EXTINCT = 1e-5
"""Once less than this discounted share of episodes is running, the rest is treated as ended."""


@dataclass(frozen=True)
class Moment:
    """One step of a policy: the pairs that it may take, and the mass on each."""

    step: int
    discount: float
    states: Tensor  # [P]
    actions: Tensor  # [P]
    pairs: Features  # [P]
    chances: Tensor  # [P, B] or [P, 1]: of the pair's action, at its state
    mass: Tensor  # [P, B]
    grid: Grid
    wide: Grid  # the budgets once the shift is paid
    following: Grid  # those of the next step

    @cached_property
    def shifted(self) -> bool:
        return self.wide != self.grid or bool(self.pairs.shift.any())

    def loadings(self, sparse_size: int) -> tuple[Tensor, Tensor]:
        """Σ mass × φ for each budget of `wide`: the dense part [D, B] and the sparse one [C, B]."""
        dense = torch.zeros(self.pairs.dense.shape[1], self.wide.size)
        sparse = torch.zeros(sparse_size, self.wide.size)
        for rows in pieces(len(self.states), self.wide.size):
            pairs, mass = self.pairs[rows], self.mass[rows]
            if self.shifted:
                amounts = self.discount * pairs.shift
                mass = spread(mass, self.grid, None, amounts, self.wide, len(mass))
            for cells, shares in zip(pairs.cells.T, pairs.shares.T, strict=True):
                sparse.index_add_(0, cells, mass * shares[:, None])
            dense.addmm_(pairs.dense.T, mass)
        return dense, sparse


class Flow:
    """Where a policy spends its time, and the distribution of its return."""

    def __init__(
        self,
        model: LowRankModel,
        objective: Objective,
        grid: Grid,
        policy: Callable[[int, Tensor], Tensor],
    ) -> None:
        self.model, self.objective, self.grid, self._policy = model, objective, grid, policy
        outcomes, count = model.outcomes, len(model.start)
        running, ended = torch.zeros(count, grid.size), dict[Grid, Tensor]()
        running[:, -grid.first] = model.start
        self._running: list[Tensor] = []
        self.visits: list[Tensor] = []  # for each step, the chance of each anchor and action
        for step in range(objective.steps):
            self._running.append(running)
            now = self._moment(step)
            visits = torch.zeros_like(model.at(step)[1], dtype=torch.float32)
            self.visits.append(visits.index_put_((now.states, now.actions), now.mass.sum(1)))
            reached = outcomes.weigh(*now.loadings(outcomes.sparse_size))
            paid = now.discount * outcomes.rewards
            landed = spread(reached, now.wide, outcomes.successors, paid, now.following, count + 1)
            running, ended[now.following] = landed[:-1], ended.get(now.following, 0) + landed[-1]
            if now.discount * running.abs().sum() < EXTINCT:
                break
        ended[now.following] += running.sum(0)
        self.returns, which = np.unique(
            [-each.points.numpy() for each in ended], return_inverse=True
        )
        self.chances = np.bincount(which.ravel(), torch.cat(list(ended.values())).numpy())

    def backwards(self) -> Iterator[Moment]:
        """Every step, the last first."""
        return map(self._moment, reversed(range(len(self._running))))

    def _moment(self, step: int) -> Moment:
        grid, following = (self.grid.paced(-self.objective.reach(t)) for t in (step, step + 1))
        running, choice = self._running[step], self._policy(step, -grid.points)
        table, usable = self.model.at(step)
        if choice.is_floating_point():
            states, actions = (choice > 1e-4).nonzero(as_tuple=True)
            chances = choice[states, actions] / (choice * (choice > 1e-4)).sum(1)[states]
            chances = chances[:, None]
        else:
            taken = torch.zeros_like(usable).scatter_(1, choice, True)
            states, actions = taken.nonzero(as_tuple=True)
            chances = (choice[states] == actions[:, None]).float()
        discount = self.objective.gamma**step
        wide = grid.less(*(discount * bound for bound in self.model.shift_range))
        pairs, mass = table.pick(states, actions), running.index_select(0, states).mul_(chances)
        return Moment(step, discount, states, actions, pairs, chances, mass, grid, wide, following)
