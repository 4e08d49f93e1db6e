"""The one interface through which every policy is evaluated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lowtail.core.transitions import Array, Transitions
from lowtail.model.fitted import FittedModel, Located
from lowtail.planning.policy import Ensemble, Member

Decide = Callable[[Array, Array, int, Array], Array]
"""Raw states [n, F], allowed actions [n, A], the step and the sums so far [n], to actions [n]."""


@dataclass(frozen=True)
class Replay:
    """A policy's choices, given the step and the discounted reward so far.

    `at_anchors` takes B sums, and gives actions [K, B] or, for a policy that ignores the sum, their
    chances [K, A]. `at_rows` takes held-out rows with a sum each, and gives their actions.
    """

    at_anchors: Callable[[int, Tensor], Tensor]
    at_rows: Callable[[Array, int, Array], Array] | None = None


def deciding(ensemble: Ensemble) -> Decide:
    def decide(states: Array, allowed: Array, step: int, earned: Array) -> Array:
        return ensemble.act(states, np.full(len(states), step), earned, allowed)

    return decide


def of_member(member: Member, threshold: float, held_out: Transitions) -> Replay:
    """One of our own policies."""
    plan = member.plan_for(threshold)
    return Replay(
        lambda step, earned: plan.anchor_actions(threshold, step, earned),
        _on_rows(deciding(Ensemble([replace(member, one_pass=True)], threshold)), held_out),
    )


def of_function(
    decide: Decide, model: FittedModel, held_out: Transitions, *, budgeted: bool = True
) -> Replay:
    """Any policy. One that is not `budgeted` is asked once for each anchor, not for every sum."""
    states, allowed = model.anchors.states, model.anchors.allowed.numpy()

    @lru_cache(None)
    def table(step: int, sums: tuple[float, ...]) -> Tensor:
        rows = np.repeat(np.arange(len(states)), len(sums))
        actions = decide(states[rows], allowed[rows], step, np.tile(sums, len(states)))
        return torch.tensor(actions, dtype=torch.int16).view(len(states), -1)

    def at_anchors(step: int, earned: Tensor) -> Tensor:
        sums = tuple(earned.tolist()) if budgeted else (0.0,)
        return table(step, sums).long().expand(-1, len(earned))

    return Replay(at_anchors, _on_rows(decide, held_out))


def of_column(actions: Array, model: FittedModel, rows: Located, held_out: Array) -> Replay:
    """A policy known only by its action on each logged row.

    At an anchor it takes the actions of the anchor's rows at that step, or else at any step.
    `actions` are those on `rows`, and `held_out` those on the rows to be judged on.
    """
    shape = model.anchors.allowed.shape
    pairs = rows.anchors * shape[1] + torch.from_numpy(actions)

    def tally(chosen: Tensor) -> Tensor:
        return torch.bincount(chosen, minlength=shape.numel()).view(shape).float()

    overall = tally(pairs) + 1e-9 * model.anchors.allowed

    def at_anchors(step: int, earned: Tensor) -> Tensor:
        now = tally(pairs[rows.seen.steps == step])
        counts = torch.where(now.any(1, keepdim=True), now, overall)
        return counts / counts.sum(1, keepdim=True)

    return Replay(at_anchors, lambda picked, step, earned: held_out[picked])


def of_logging_policy(model: FittedModel) -> Replay:
    """Current practice, as the model has estimated it."""
    return Replay(lambda step, earned: model.practice(step))


def _on_rows(decide: Decide, data: Transitions) -> Callable[[Array, int, Array], Array]:
    def at_rows(rows: Array, step: int, earned: Array) -> Array:
        every = np.ones((len(rows), data.action_count), bool)
        allowed = every if data.allowed is None else data.allowed[rows]
        return decide(data.states[rows], allowed, step, earned)

    return at_rows
