"""One policy, judged on one fold of held-out episodes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowtail.core.grid import Grid
from lowtail.core.objective import Objective
from lowtail.core.risk import value_at_risk
from lowtail.core.transitions import Array, Transitions
from lowtail.evaluation.debiased import HeldOut, correct
from lowtail.evaluation.figures import Figure
from lowtail.evaluation.flow import Flow
from lowtail.evaluation.replay import Replay
from lowtail.model.fitted import FittedModel
from lowtail.planning.budgets import OUTLIERS

COMPLETE = 0.99
"""With fewer full returns than this, they do not stand for all: cut-offs spare early ends."""


def earnings_grid(budgets: Grid, data: Transitions, objective: Objective) -> Grid:
    """A grid for minus the reward so far, that holds every budget's return and the logged sums."""
    reached = objective.earned(data) + data.rewards * objective.discounts(data.steps)
    reached -= budgets.pace * objective.reach(np.minimum(data.steps + 1, objective.steps))
    low, high = np.quantile(reached, [OUTLIERS, 1 - OUTLIERS])
    low, high = min(low, float(budgets.points[0])), max(high, float(budgets.points[-1]))
    return replace(Grid.covering(-high, -low, 2 * budgets.size, budgets.step), pace=budgets.pace)


@dataclass(frozen=True)
class Episodes:
    """A policy's importance weights, for the held-out episodes that have a full return."""

    returns: Array  # [E]
    weights: Array  # [E]
    robust: Array  # [E, 2]: each episode's doubly robust term for the CVaR and for the mean
    groups: Array  # [E]


@dataclass(frozen=True)
class Judged:
    """What one fold says of one policy."""

    cvar: Figure
    mean: Figure
    unexpressed: list[Figure]  # for each: what a correction pair by pair would add
    flattery: Array  # [2]: how far the model's own CVaR and mean exceed the corrected ones
    returns: Array  # the model's distribution of the return...
    chances: Array  # ...whose weights may be slightly negative
    unsupported: float  # the chance of taking an action that the logs say too little about
    episodes: Episodes | None
    visits: list[Tensor]  # for each step, the chance of each anchor and action
    rows: int

    def __add__(self, other: Judged) -> Judged:
        """With more rows of the same fold. Importance sampling keeps to the first."""
        weights = self.rows, other.rows
        figures = ([each.cvar, each.mean, *each.unexpressed] for each in (self, other))
        cvar, mean, *rest = (Figure.average(pair, weights) for pair in zip(*figures, strict=True))
        flattery = np.average([self.flattery, other.flattery], 0, weights)
        return replace(
            self, cvar=cvar, mean=mean, unexpressed=rest, flattery=flattery, rows=sum(weights)
        )


@dataclass(frozen=True)
class Fold:
    """A model, and episodes that it never saw."""

    model: FittedModel
    data: Transitions
    objective: Objective
    grid: Grid
    group_count: int

    @cached_property
    def held_out(self) -> HeldOut:
        earned = torch.from_numpy(self.objective.earned(self.data))
        return HeldOut.of(self.model, self.model.locate(self.data), earned)

    @cached_property
    def propensities(self) -> Array:
        """The logged ones, or else the model's, which were estimated on other episodes."""
        if self.data.propensities is not None:
            return self.data.propensities
        rows, allowed = self.held_out.rows, self.data.allowed
        mask = None if allowed is None else torch.from_numpy(allowed)
        practice = self.model.feature_map.logging_policy(rows.seen, mask)
        return practice.gather(1, rows.actions[:, None])[:, 0].double().clamp(min=1e-3).numpy()

    @property
    def deterministic(self) -> bool:
        """Whether current practice seems never to take two actions in one state.

        A rule on continuous states looks random along its borders, so it is known by never
        surprising the model anywhere else.
        """
        if self.data.propensities is not None:
            return bool(self.data.propensities.min() > 1 - 1e-6)
        phi, rows = self.model.feature_map, self.held_out.rows
        if ((phi.tallies > 0).sum(1) > 1)[rows.seen.clusters].float().mean() < 0.02:
            return True
        sureness, usual = phi.logging_policy(rows.seen).max(1)
        sure = sureness > 0.9
        surprises = (usual != rows.actions)[sure].float().mean()
        return not phi.representation.exact and bool(
            sure.float().mean() > 0.8 and surprises < 0.005
        )

    def judge(self, replay: Replay, tau: float) -> Judged:
        held_out = self.held_out  # first, so that its peak of memory does not add to the flow's
        flow = Flow(self.model.low_rank, self.objective, self.grid, replay.at_anchors)
        threshold = value_at_risk(flow.returns, tau, flow.chances)
        corrected = correct(flow, held_out, threshold)
        mixing = np.array([[-1 / tau, 0], [0, -1]] if tau < 1 else [[0, 0], [-1, -1]])
        offset = np.array([threshold * (tau < 1), 0])
        value = offset + corrected.value.numpy() @ mixing
        terms = corrected.contributions.numpy() @ mixing
        groups = self.data.groups, self.group_count
        cvar, mean = (Figure.of(value[i], terms[:, i], *groups) for i in range(2))
        extra = corrected.by_pair.numpy() @ mixing
        unexpressed = [Figure.of(each.sum(), each, *groups) for each in extra.T]
        flattery = offset + corrected.uncorrected.numpy() @ mixing - value
        episodes = self._weighted(replay, offset + corrected.along.numpy() @ mixing, threshold, tau)
        law = flow.returns, flow.chances, unsupported_chance(self.model, flow)
        return Judged(cvar, mean, unexpressed, flattery, *law, episodes, flow.visits, len(terms))

    def _weighted(
        self, replay: Replay, along: Array, threshold: float, tau: float
    ) -> Episodes | None:
        """Follow each episode for as long as the policy would have acted as the logs did."""
        data, objective = self.data, self.objective
        returns, complete = objective.returns(data)
        if replay.at_rows is None or complete.mean() < COMPLETE:
            return None
        tail = threshold - np.maximum(threshold - returns, 0) / tau if tau < 1 else returns
        final, earned = np.column_stack([tail, returns]), objective.earned(data)
        weights, robust = np.ones(len(returns)), along[data.first_rows]
        running = np.flatnonzero(complete)
        for step in range(objective.steps):
            rows = data.first_rows[running] + step
            same = replay.at_rows(rows, step, earned[rows]) == data.actions[rows]
            weights[running] *= same / self.propensities[rows]
            goes_on = (rows < data.last_rows[running]) & (step + 1 < objective.steps)
            after = np.where(goes_on[:, None], along[rows + goes_on], final[running])
            robust[running] += weights[running, None] * (after - along[rows])
            running = running[same & goes_on]
            if not len(running):
                break
        groups = data.groups[data.first_rows]
        return Episodes(*(each[complete] for each in (returns, weights, robust, groups)))


def unsupported_chance(model: FittedModel, flow: Flow) -> float:
    """The chance that an episode takes an action that the logs say too little about, at most."""
    outside = (visits[~model.supported(step)].sum() for step, visits in enumerate(flow.visits))
    return min(1.0, max(0.0, float(sum(outside))))
