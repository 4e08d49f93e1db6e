"""Playing a run's policies in a simulator, as a check on the estimates from the logs."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowtail.adapters.environments import Moment, Simulator, present_states
from lowtail.core.transitions import Array
from lowtail.evaluation.figures import played_intervals
from lowtail.evaluation.replay import Decide
from lowtail.stages.context import Context
from lowtail.stages.figures import describe_interval


def rollouts(context: Context, policies: dict[str, Decide]) -> dict[str, dict[str, Any]]:
    """Each policy's true CVaR and mean, with intervals for the rollouts' own noise."""
    settings, found = context.settings, {}
    assert settings.env is not None
    count, sign = settings.rollouts, context.schema.sign
    with Simulator(settings.env, settings.env_options) as simulator:
        for done, (name, decide) in enumerate(policies.items()):
            context.progress(done, len(policies))
            cvar, mean = played_intervals(_returns(context, simulator, decide), context.tau)
            found[name] = {
                "episodes": count,
                "cvar": describe_interval(cvar, sign),
                "mean": describe_interval(mean, sign),
            }
    return found


def _returns(context: Context, simulator: Simulator, decide: Decide) -> Array:
    schema, objective, count = context.schema, context.objective, context.settings.rollouts
    indices, width = simulator.indices(schema), len(schema.features) - len(schema.present_features)
    past, returns = np.full((count, width), np.nan), np.zeros(count)
    latest: list[Array] = []

    def choose(now: Moment) -> Array:
        present = present_states(schema, now.seen)
        allowed = np.ones((len(present), len(indices)), bool)
        actions = decide(np.hstack([present, past[now.episodes]]), allowed, now.step, now.earned)
        latest[:] = present, actions
        return indices[actions]

    rng = np.random.default_rng(context.settings.seed)
    for move in simulator.play(choose, count, objective.steps, objective.gamma, rng):
        rows = move.before.episodes
        returns[rows] += objective.gamma**move.before.step * move.rewards
        past[rows] = np.column_stack([*latest, schema.sign * move.rewards, past[rows]])[:, :width]
    return returns
