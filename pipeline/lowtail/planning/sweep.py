"""Backward induction over every budget at once."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from lowtail.core.grid import Grid
from lowtail.core.model import Features, LowRankModel, moved
from lowtail.core.objective import Objective
from lowtail.planning.backup import LEFTOVER, SHORTFALL, Backup, Rule

STORED_VALUES = 4_000_000
"""Past this many numbers, a plan keeps only some steps' values and recomputes the others."""
CACHED_WEIGHTS = 40_000_000
SETTLED = 1e-5
"""Values that move less than this share of the grid's span in a step have converged."""


@dataclass(frozen=True)
class Plan:
    """The solution for every threshold. Tables are indexed by the number of steps that follow.

    Where the values converged, the last entry stands for every earlier step.
    """

    grid: Grid
    objective: Objective
    rule: Rule
    stride: int
    values: Tensor  # [.., K, 2, B]: every `stride`-th table of next values
    actions: Tensor  # [.., K, B] int16: the best action at each anchor
    shortfall: Tensor  # [B]: from the start, penalty included
    mean: Tensor  # [B]: the mean return of the policy that aims for each threshold

    @property
    def thresholds(self) -> Tensor:
        return self.grid.paced(self.objective.reach(self.objective.steps)).points

    def index(self, step: int) -> int:
        """The entry that serves `step`."""
        horizon, last = self.objective.horizon, len(self.actions) - 1
        return last if horizon is None else min(horizon - 1 - step, last)

    def budgets(self, threshold: float, step: int, earned: Tensor) -> Tensor:
        """What is left to earn from `step` on, in that step's own money."""
        if self.rule.neutral:
            return torch.zeros_like(earned)
        return (threshold - earned.double()) / max(self.objective.gamma**step, 1e-30)

    def anchor_actions(self, threshold: float, step: int, earned: Tensor) -> Tensor:
        """The action [K, len(earned)] at each anchor, after each sum of rewards."""
        grid = self.grid.paced(self.objective.reach(self.index(step) + 1))
        position = grid.position(self.budgets(threshold, step, earned))
        columns = position.round().clamp(0, self.grid.size - 1).long()
        return self.actions[self.index(step)][:, columns].long()


def sweep(
    model: LowRankModel,
    objective: Objective,
    grid: Grid,
    rule: Rule,
    *,
    stationary: bool = True,
    device: str = "cpu",
) -> Plan:
    """Solve V(s, b) = min_a E[γ V(s′, (b − r) / γ)] + u(s, a, b), with V(end, b) = b⁺.

    `stationary` says that the model is the same at every step, so the sweep may stop once the
    values have converged.
    """
    backup = Backup(_on(model, device), grid, objective, rule)
    current = backup.at_end(grid).expand(len(model.start), -1, -1)
    endless = objective.horizon is None
    stride = 1 if endless else math.ceil(objective.steps * current.numel() / STORED_VALUES)
    values: list[Tensor] = []
    actions: list[Tensor] = []
    for done in range(objective.steps):
        if endless:
            values, actions = [], []
        if done % stride == 0:
            values.append(current.cpu())
        following = current
        current, best = backup(following, done)
        actions.append(best.short().cpu())
        change = (current - following).abs().max()
        if stationary and not grid.pace and change < SETTLED * grid.step * grid.size:
            break
    start = torch.tensordot(model.start.double(), current.cpu().double(), 1)
    mean = backup.grid_for(objective.steps).points - start[LEFTOVER]
    tables = torch.stack(values), torch.stack(actions)
    return Plan(grid, objective, rule, stride, *tables, start[SHORTFALL], mean)


def neutral_sweep(
    model: LowRankModel,
    objective: Objective,
    rule: Rule,
    *,
    stationary: bool = True,
    device: str = "cpu",
) -> Plan:
    """Risk-neutral Rep-LCB. Every value is linear in the budget, so two budgets are enough."""
    step = max(float(model.outcomes.rewards.abs().max()), *map(abs, model.shift_range)) or 1.0
    rule = replace(rule, neutral=True)
    return sweep(model, objective, Grid(step, 0, 2), rule, stationary=stationary, device=device)


class ActionValues:
    """A plan's action values at any state, not only at the anchors."""

    def __init__(self, model: LowRankModel, plan: Plan, *, one_pass: bool = False) -> None:
        self._plan = plan
        self._backup = Backup(model, plan.grid, plan.objective, plan.rule)
        size = (len(model.outcomes.dense) + len(model.outcomes.offsets)) * 3 * plan.grid.size
        this = weakref.proxy(self)  # a cycle would keep the tables until a rare collection
        self._following = lru_cache(plan.stride + 1)(lambda index: this._recompute(index))
        self._weights = lru_cache(1 if one_pass else max(1, CACHED_WEIGHTS // size))(
            lambda index: this._backup.weights(this._following(index), index)
        )

    def __call__(self, pairs: Features, step: int, budgets: Tensor) -> Tensor:
        """The shortfall, penalty included, and the leftover of each pair: [P, 2]."""
        return self._weights(self._plan.index(step)).at(pairs, budgets, self._plan.rule)

    def _recompute(self, index: int) -> Tensor:
        stored, extra = divmod(index, self._plan.stride)
        if not extra:
            return self._plan.values[stored]
        return self._backup(self._following(index - 1), index - 1)[0]


def _on(model: LowRankModel, device: str) -> LowRankModel:
    def at(step: int) -> tuple[Features, Tensor]:
        features, usable = model.at(step)
        return moved(features, device), usable.to(device)

    return replace(moved(model, device), at=at, outcomes=moved(model.outcomes, device))
