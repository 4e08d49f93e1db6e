"""Which state columns matter, and whether the dynamics drift with the step.

A column matters if it bears on the reward, on the end, or on the next value of a column that
matters. Each test compares a cross-moment with its spread over batches of whole episodes, so
columns that change slowly within an episode are not mistaken for signal.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from lowtail.core.transitions import Array, Transitions
from lowtail.model.clusters import distinct, group_means, halved, k_means, nearest
from lowtail.model.inputs import MANY_CATEGORIES, Inputs

BATCHES = 32
FALSE_ALARM = 0.01
"""The chance that a column of pure noise is kept, in one round of tests."""
ACTION_GROUPS = 6
DRIFT = 0.03
"""The least correlation with the step that is worth giving up one model for all steps."""
COARSE_ROWS, FINE_ROWS = 60, 4


def relevant_columns(data: Transitions, inputs: Inputs) -> Inputs:
    """`inputs` without the columns that show no bearing on any outcome.

    A column of many categories is kept untested, since each is too rare to test.
    """
    if len(inputs.columns) < 2 or len(np.unique(data.groups)) < BATCHES:
        return inputs
    tests = _Tests(data)
    wide = {i for i, column in enumerate(inputs.columns) if column.categories > MANY_CATEGORIES}
    alone = [Inputs([column]) for column in inputs.columns]
    now = {i: single(data.states) for i, single in enumerate(alone) if i not in wide}
    targets, kept, fresh = _immediate(data), set(wide), set(wide)
    while now:
        if fresh:
            onward = [_onward(data, alone[i])[:, :MANY_CATEGORIES] for i in sorted(fresh)]
            targets = torch.cat([targets, *onward], 1)
        fresh = _passing(tests, now, targets)
        fresh |= _passing(tests, {i: now[i] for i in now.keys() - fresh}, targets, _bands)
        if not kept - wide:
            fresh |= _interacting(tests, data, now.keys() - fresh, now)
        if not fresh:
            break
        kept |= fresh
        now, targets = {i: x for i, x in now.items() if i not in fresh}, targets[:, :0]
    return Inputs([inputs.columns[i] for i in sorted(kept)])


def drifts(data: Transitions, inputs: Inputs, rng: np.random.Generator) -> bool:
    """Whether the step tells anything about the outcome that the state and action do not.

    Within a coarse cell the step can stand in for the state, so a finding is checked among the
    few nearest rows.
    """
    if len(np.unique(data.groups)) < BATCHES or not data.steps.any():
        return False
    states, steps = inputs(data.states), torch.from_numpy(data.steps).float()[:, None]
    first, cells = distinct(states)
    if not (repeat := len(first) <= len(states) / 10):
        count = 1 + len(states) // (COARSE_ROWS * data.action_count)
        cells = nearest(states, k_means(states, count, rng))
    pairs = (cells * data.action_count + torch.from_numpy(data.actions)).unique(False, True)[1]
    clock, tests = torch.cat([steps, _bands(steps)], 1), _Tests(data)
    outcomes = (
        (_immediate(data), np.ones(len(data), bool)),
        (inputs(data.next_states)[:, :64], data.has_next),
    )

    def within(groups: Tensor) -> bool:
        for targets, rows in outcomes:
            both = _unexplained(torch.cat([clock, targets], 1), numbers, groups, rows)
            left, right = both.tensor_split([clock.shape[1]], 1)
            if tests.dependent(left, right, least=DRIFT).any():
                return True
        return False

    numbers = states[:, inputs.numeric]
    return within(pairs) and (repeat or within(halved(states, pairs, FINE_ROWS)))


class _Tests:
    """Cross-moments within groups of actions, and over all of them, batch by batch."""

    def __init__(self, data: Transitions) -> None:
        batch = np.unique(data.groups, return_inverse=True)[1] % BATCHES
        count = min(ACTION_GROUPS, data.action_count)
        self.kind = torch.from_numpy(data.actions * count // data.action_count)
        key = self.kind * BATCHES + torch.from_numpy(batch)
        self._order, self._count = key.argsort(stable=True), count
        self._sizes = torch.bincount(key, minlength=count * BATCHES).tolist()

    def centred(self, values: Tensor) -> Tensor:
        return values - group_means(values, self.kind, self._count)[self.kind]

    def dependent(self, left: Tensor, right: Tensor, least: float = 0.0) -> Tensor:
        """For each column of `left`, whether it is correlated with any of `right`."""
        left, right = (self.centred(x)[self._order] for x in (left, right))
        parts = zip(left.split(self._sizes), right.split(self._sizes), strict=True)
        moments = torch.stack([a.T @ b for a, b in parts]).unflatten(0, (self._count, BATCHES))
        moments = torch.cat([moments, moments.sum(0, keepdim=True)])
        total = moments.sum(1).abs()
        bar = -stdtrit(BATCHES - 1, FALSE_ALARM / (8 * right.shape[1] * len(moments)))
        noise = moments.std(1).clamp(min=1e-3) * BATCHES**0.5
        size = torch.outer(left.norm(dim=0), right.norm(dim=0)) / self._count**0.5
        return ((total > bar * noise) & (total > least * size)).any(0).any(1)


def _passing(
    tests: _Tests,
    columns: dict[int, Tensor],
    targets: Tensor,
    basis: Callable[[Tensor], Tensor] = torch.as_tensor,
) -> set[int]:
    if not columns:
        return set()
    bases = [basis(x) for x in columns.values()]
    found = tests.dependent(torch.cat(bases, 1), targets).split([x.shape[1] for x in bases])
    return {i for i, hits in zip(columns, found, strict=True) if hits.any()}


def _interacting(
    tests: _Tests, data: Transitions, undecided: set[int], now: dict[int, Tensor]
) -> set[int]:
    """The columns whose product with another bears on the reward, though neither does alone."""
    if not undecided:
        return set()
    others = tests.centred(torch.cat(list(now.values()), 1))
    reward = tests.centred(_immediate(data)[:, :1])
    return _passing(tests, {i: tests.centred(now[i]) * reward for i in undecided}, others)


def _bands(values: Tensor) -> Tensor:
    """Indicators of the first column's low end, middle and high end."""
    edges = np.quantile(values[:, 0].numpy(), [0.1, 0.3, 0.7, 0.9]).tolist()
    x = values[:, 0]
    return torch.stack([x <= edges[0], (x > edges[1]) & (x <= edges[2]), x >= edges[3]], 1).float()


def _immediate(data: Transitions) -> Tensor:
    """The reward, its tails, and the end."""
    reward = torch.from_numpy((data.rewards - data.rewards.mean()) / (data.rewards.std() or 1))
    reward = reward.float()[:, None]
    return torch.cat([reward, _bands(reward), torch.from_numpy(data.terminated)[:, None]], 1)


def _onward(data: Transitions, inputs: Inputs) -> Tensor:
    """The part of the columns' next values that their present ones do not explain."""
    states = inputs(data.states)
    one_group = torch.zeros(len(data), dtype=torch.long)
    numbers = states[:, inputs.numeric]
    return _unexplained(inputs(data.next_states), numbers, one_group, data.has_next)


def _unexplained(values: Tensor, numbers: Tensor, groups: Tensor, rows: Array) -> Tensor:
    """Residuals from group means and a linear trend in `numbers`; zeros outside `rows`."""
    count, used = int(groups.max()) + 2, torch.from_numpy(rows)
    groups = torch.where(used, groups, count - 1)
    both = torch.cat([numbers, values], 1)
    both = (both - group_means(both, groups, count)[groups]) * used[:, None]
    x, y = both[:, : numbers.shape[1]], both[:, numbers.shape[1] :]
    residual = y - x @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)
    return residual * (residual.square().mean(0) > 1e-6)
