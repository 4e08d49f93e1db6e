"""Planning a fitted model, on the grid of budgets that its logs call for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lowtail.core.grid import Grid
from lowtail.core.objective import Objective
from lowtail.core.transitions import Array, Transitions
from lowtail.model.fitted import FittedModel
from lowtail.planning.backup import LEFTOVER, Rule
from lowtail.planning.sweep import Plan, neutral_sweep, sweep
from lowtail.planning.threshold import Plans

TIE = 0.002
"""The shortfall that a unit of mean return is worth: enough to outweigh noise in safe states."""
WORTH_MOVING = 2.5
OUTLIERS = 0.002
"""This share of the logged returns, at each end, may lie off the grid, where values are linear."""


def reward_unit(rewards: Array) -> float | None:
    """The step of the lattice that every reward lies on, if there is one."""
    values = np.unique(np.append(rewards[:100_000], 0.0))
    largest = np.abs(values).max()
    gaps = np.diff(values)
    gaps = gaps[gaps > 1e-6 * largest]
    for unit in gaps.min() / np.arange(1, 11) if len(gaps) else ():
        refined = largest / round(largest / unit)
        if np.abs(values / refined - np.round(values / refined)).max() < 1e-3:
            return float(refined)
    return None


def returns_to_go(data: Transitions, objective: Objective) -> Array:
    """The discounted sum of each row's reward and those after it, as far as the objective looks."""
    last = np.repeat(data.last_rows, np.diff(data.last_rows, prepend=-1))
    rows, total = np.arange(len(data)), np.zeros(len(data))
    block, length, covered, steps = data.rewards, 1, 0, objective.steps
    while steps:  # sums over 1, 2, 4... rows, one for each binary digit of the horizon
        if steps & 1:
            total += objective.gamma**covered * _later(block, rows + covered, last)
            covered += length
        block = block + objective.gamma**length * _later(block, rows + length, last)
        length, steps = 2 * length, steps >> 1
    return total


def return_range(data: Transitions, objective: Objective) -> float:
    return float(np.ptp(np.append(returns_to_go(data, objective), 0)))


def plan_model(
    model: FittedModel,
    data: Transitions,
    objective: Objective,
    rule: Rule,
    *,
    size: int,
    by_range: bool = False,
    device: str = "cpu",
) -> Plans:
    """Solve a model that was fitted on `data`. `by_range` scales the penalty as the paper does."""
    rule = replace(rule, alpha=rule.alpha * model.doubt)
    if by_range:
        rule = replace(rule, scale=return_range(data, objective))
    low_rank, stationary = model.low_rank, model.stationary
    neutral = neutral_sweep(low_rank, objective, rule, stationary=stationary, device=device)
    grid = budget_grid(data, objective, neutral, size, shifted=low_rank.shift_range != (0, 0))
    budgeted = sweep(low_rank, objective, grid, rule, stationary=stationary, device=device)
    return Plans(budgeted, neutral, objective.bounds(data.rewards, data.terminated)[0])


def budget_grid(
    data: Transitions, objective: Objective, neutral: Plan, size: int, shifted: bool
) -> Grid:
    """About `size` budgets, which move with the usual reward if that makes them far finer."""
    unit = reward_unit(data.rewards) if objective.gamma == 1 else None
    span, pace = _span(data, objective, neutral, 0.0), 0.0
    if objective.horizon is not None and not data.loose:
        usual = float(np.quantile(data.rewards, 0.5, method="lower"))
        narrow = _span(data, objective, neutral, usual)
        if 0 < WORTH_MOVING * (narrow[1] - narrow[0]) < span[1] - span[0]:
            span, pace = narrow, usual
    grid = Grid.covering(*span, size, unit)
    if shifted and grid.size < size / 1.5:  # a shift is off the lattice
        grid = Grid.covering(*span, size, grid.step / round(size / grid.size))
    return replace(grid, pace=pace)


def _span(
    data: Transitions, objective: Objective, neutral: Plan, pace: float
) -> tuple[float, float]:
    """The range of the returns that the logs show or the model promises, less `pace` a step."""
    forgone = objective.reach(np.maximum(objective.steps - 1 - data.steps, 0)) * data.terminated
    above = replace(data, rewards=data.rewards - pace * (1 + objective.gamma * forgone))
    low, high = np.quantile(returns_to_go(above, objective), [OUTLIERS, 1 - OUTLIERS])
    means = -neutral.values[-1][:, LEFTOVER, 0].numpy() - pace * objective.reach(
        objective.steps - 1
    )
    start = float(neutral.mean[0]) - pace * objective.reach(objective.steps)
    reach = np.append(np.quantile(means, [0.02, 0.98]), start)
    margin = 0.25 * np.abs(reach).max() + data.rewards.std()
    if data.loose or not objective.returns(data)[1].any():
        margin += 3 * data.rewards.std() * np.sqrt(objective.reach(objective.steps))
        low = min(low, reach.min() - margin)
    return float(min(low, start, 0)), float(max(high, start + margin, 0))


def _later(values: Array, rows: Array, last: Array) -> Array:
    return np.where(rows <= last, values[np.minimum(rows, last)], 0.0)
