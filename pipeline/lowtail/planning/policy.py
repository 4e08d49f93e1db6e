"""The policy that ships: the average of several members, each fitted on part of the logs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lowtail.core.transitions import Array
from lowtail.model.clusters import distinct
from lowtail.model.fitted import FeatureMap, FittedModel
from lowtail.model.representation import Seen
from lowtail.planning.backup import SHORTFALL
from lowtail.planning.sweep import ActionValues, Plan
from lowtail.planning.threshold import Plans

PAIRS_A_CHUNK = 8192


@dataclass(frozen=True)
class Member:
    """A model, and its plans."""

    model: FittedModel
    plans: Plans
    one_pass: bool = False  # each step is asked about once, so nothing is kept for later

    def plan_for(self, threshold: float) -> Plan:
        return self.plans.neutral if math.isinf(threshold) else self.plans.budgeted

    def values_for(self, threshold: float) -> ActionValues:
        return self._values[math.isinf(threshold)]

    @cached_property
    def _values(self) -> list[ActionValues]:
        plans = self.plans.budgeted, self.plans.neutral
        return [ActionValues(self.model.low_rank, plan, one_pass=self.one_pass) for plan in plans]


@dataclass(frozen=True)
class Choices:
    """A batch of decisions. Each is [n]."""

    actions: Array
    runners_up: Array  # -1 where there is no second choice
    shortfalls: Array  # E(threshold − return)⁺ of the whole episode, penalty included
    supported: Array


@dataclass(frozen=True)
class Ensemble:
    """Takes the action with the least average shortfall. An infinite threshold seeks the mean.

    An action must be supported in most members' view. Where none is, or the state is unlike any
    that was logged, the policy falls back on the allowed action that current practice favours.
    """

    members: list[Member]
    threshold: float

    def act(self, states: Array, steps: Array, earned: Array, allowed: Array) -> Array:
        return self.decide(states, steps, earned, allowed).actions

    def decide(self, states: Array, steps: Array, earned: Array, allowed: Array) -> Choices:
        """Raw states [n, F], each with its step, discounted reward so far, and allowed actions."""
        asked = torch.from_numpy(np.column_stack([states, steps, earned, allowed]))
        first, inverse = (each.numpy() for each in distinct(asked))
        results = np.zeros((4, len(first)))
        for step in np.unique(steps):
            rows = np.flatnonzero(steps[first] == step)
            chunks = math.ceil(len(rows) / max(1, PAIRS_A_CHUNK // allowed.shape[1]))
            for part in np.array_split(rows, chunks):
                at = first[part]
                tensors = torch.from_numpy(earned[at]), torch.from_numpy(allowed[at])
                results[:, part] = np.array(self._decide(states[at], int(step), *tensors))
        actions, runners_up, shortfalls, supported = results[:, inverse]
        return Choices(actions.astype(int), runners_up.astype(int), shortfalls, supported > 0)

    def _decide(self, states: Array, step: int, earned: Tensor, allowed: Tensor) -> list[Array]:
        maps = [member.model.feature_map for member in self.members]
        views = [phi.representation.see(states, torch.full((len(states),), step)) for phi in maps]
        usable, supported = _usable(maps, views, allowed)
        rows, actions = usable.nonzero(as_tuple=True)
        plan = self.members[0].plan_for(self.threshold)
        budgets = plan.budgets(self.threshold, step, earned[rows])
        values = torch.zeros(len(rows), 2)
        for member, phi, seen in zip(self.members, maps, views, strict=True):
            values += member.values_for(self.threshold)(phi(seen[rows], actions), step, budgets)
        scores, shortfalls = torch.full((2, len(states), allowed.shape[1] + 1), torch.inf)
        scores[rows, actions] = plan.rule.score(values[..., None])[:, 0]
        shortfalls[rows, actions] = values[:, SHORTFALL].relu() / len(maps)
        least, ranked = scores.topk(2, largest=False)
        second = torch.where(least[:, 1].isfinite(), ranked[:, 1], -1)
        shortfall = shortfalls.gather(1, ranked[:, :1])[:, 0] * plan.objective.gamma**step
        shortfall[~supported | plan.rule.neutral] = torch.nan
        return [result.numpy() for result in (ranked[:, 0], second, shortfall, supported)]


def _usable(maps: list[FeatureMap], views: list[Seen], allowed: Tensor) -> tuple[Tensor, Tensor]:
    """The actions [n, A] to choose among, and whether they are supported or only the fallback."""
    practice = [phi.logging_policy(seen) for phi, seen in zip(maps, views, strict=True)]
    votes = list(map(FeatureMap.supported, maps, views, practice))
    usable = _most(votes) & allowed & _most([seen.familiar for seen in views])[:, None]
    supported = usable.any(1)
    usual = torch.where(allowed, torch.stack(practice).sum(0), -1).argmax(1)
    usable[~supported, usual[~supported]] = True
    return usable, supported


def _most(votes: list[Tensor]) -> Tensor:
    return 2 * torch.stack(votes).sum(0) > len(votes)
