"""One round's model, and its two policies: the optimist explores, and the pessimist is kept."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lowtail.config.explore import OnlineSettings
from lowtail.core.model import Features
from lowtail.core.objective import Objective
from lowtail.core.parts import Parts
from lowtail.core.transitions import Array, Transitions
from lowtail.coverage.condition import Span
from lowtail.evaluation.flow import Flow
from lowtail.evaluation.fold import earnings_grid
from lowtail.model.fit import Recipe, fit, sums_of
from lowtail.model.fitted import FeatureMap
from lowtail.model.network import Network
from lowtail.model.representation import Seen
from lowtail.planning.backup import WIDEST, Rule
from lowtail.planning.budgets import TIE, plan_model, return_range
from lowtail.planning.policy import Ensemble, Member
from lowtail.planning.threshold import Curves
from lowtail.stages.workers import in_threads

WARM_UPDATES = 1.0
"""For each square root of the number of rows, where the network starts from the last round's."""


@dataclass(frozen=True)
class _Optimistic(FeatureMap):
    """Every action may be tried, and the widths count the rows of D alone."""

    covered: FeatureMap = field(kw_only=True)

    def supported(self, seen: Seen, practice: Tensor) -> Tensor:
        return torch.ones_like(practice, dtype=torch.bool)

    def __call__(self, seen: Seen, actions: Tensor) -> Features:
        return replace(super().__call__(seen, actions), width=self.covered(seen, actions).width)


@dataclass(frozen=True)
class Lesson:
    """What a round has learned."""

    optimist: Ensemble
    pessimist: Ensemble
    bonus: float  # that the optimist expects to collect, in ranges of the return
    condition_number: float  # of the pessimist, against the rows that were fitted


def aimed(member: Member, tau: float) -> Ensemble:
    return Ensemble([member], Curves.of([member.plans]).search(tau).threshold)


def learn(
    data: Transitions,
    covering: Array,
    episodes: Transitions,
    objective: Objective,
    recipe: Recipe,
    settings: OnlineSettings,
    rng: np.random.Generator,
) -> Lesson:
    """`data` is D and D′, and `covering` marks D. Whole `episodes` set the scale of returns."""
    updates = max(100, round(WARM_UPDATES * len(data) ** 0.5)) if recipe.warm else None
    fitted = fit(Parts(data), replace(recipe, updates=updates, exploring=True), rng)
    sums = fitted.sums, sums_of(fitted.draft, data.take(covering))
    model, covered = map(fitted.draft.plain, sums)
    phi = _Optimistic(**vars(model.feature_map), covered=covered.feature_map)
    rules = Rule(-settings.bonus, return_range(episodes, objective) or 1.0), Rule(settings.alpha)

    def plan(hopeful: bool) -> tuple[Ensemble, list[Tensor]]:
        own, rule = replace(model, feature_map=phi) if hopeful else model, rules[not hopeful]
        size, device = settings.budgets, recipe.device
        plans = plan_model(
            own, episodes, objective, replace(rule, tie=TIE), size=size, device=device
        )
        policy = aimed(Member(own, plans), settings.tau)
        acting = partial(
            policy.members[0].plan_for(policy.threshold).anchor_actions, policy.threshold
        )
        grid = earnings_grid(plans.budgeted.grid, episodes, objective)
        return policy, Flow(own.low_rank, objective, grid, acting).visits

    (optimist, wandering), (pessimist, visits) = in_threads(plan, [True, False])
    table = optimist.members[0].model.low_rank.at
    bonus = sum(
        objective.gamma**t
        * float((mass * (settings.bonus * table(t)[0].width).clamp(max=WIDEST)).sum())
        for t, mass in enumerate(wandering)
    )
    unseen = torch.from_numpy(data.groups % 4 == 0)
    span = Span.of(model, objective, model.locate(data), unseen)
    return Lesson(optimist, pessimist, bonus, span.condition_number(visits))


def network_of(member: Member) -> Network:
    return member.model.feature_map.representation.network
