"""The true figures, against enumeration, rollouts and published answers."""

from itertools import product

import numpy as np
import pytest

from lowtail import sim
from lowtail.core.risk import cvar
from lowtail.sim.solver import optimal_cvar, policy_cvar


def distributions(rule, state, steps):
    """The return distribution of every deterministic history-dependent policy."""
    if state is None or steps == 0:
        return [[(1.0, 0.0)]]
    found = []
    for action in range(2):
        outcomes = rule(state, action, 0)
        for plans in product(*(distributions(rule, to, steps - 1) for _, to, _ in outcomes)):
            pairs = zip(outcomes, plans, strict=True)
            found.append([(p * q, r + rest) for (p, _, r), plan in pairs for q, rest in plan])
    return found


def bet(state, action, step):
    return [(0.6, 0, 5), (0.4, 0, -3)] if action else [(1.0, 0, 1)]


def test_the_optimum_equals_enumeration_and_beats_every_markov_policy():
    dynamics = sim.Dynamics.from_rule(bet, [0], 2, 3, [1])
    plans = [np.array(plan).T for plan in distributions(bet, 0, 3)]
    enumerated = max(cvar(returns, 0.85, weights) for weights, returns in plans)
    markov = max(
        policy_cvar(dynamics, np.eye(2)[list(actions)][:, None], 0.85)
        for actions in product(range(2), repeat=3)
    )
    assert optimal_cvar(dynamics, np.ones((3, 1, 2), bool), 0.85) == pytest.approx(enumerated)
    assert markov < enumerated - 0.05


def test_the_optimum_keeps_to_allowed_actions():
    dynamics = sim.Dynamics.from_rule(bet, [0], 2, 3, [1])
    assert optimal_cvar(dynamics, np.tile([True, False], (3, 1, 1)), 1) == pytest.approx(3)
    assert optimal_cvar(dynamics, np.ones((3, 1, 2), bool), 1) == pytest.approx(3 * 1.8)


def test_the_gamblers_ruin_has_its_known_answers():
    task = sim.gamblers_ruin()
    assert task.dynamics.mean_values()[0].max(-1) @ task.dynamics.start == pytest.approx(
        17.107, abs=1e-3
    )
    assert task.best_cvar() == pytest.approx(9.03, abs=0.01)


def test_no_policy_gains_where_actions_have_no_effect():
    task = sim.placebo()
    assert task.best_cvar() == pytest.approx(task.logged_cvar())


def test_a_rule_must_give_distributions():
    with pytest.raises(ValueError, match="distribution"):
        sim.Dynamics.from_rule(lambda s, a, t: [(0.5, 0, 1)], [0], 1, 1, [1])
