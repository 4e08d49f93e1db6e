"""The planner on true models, against enumeration."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracles
import worlds
from lowtail.core.grid import Grid
from lowtail.core.objective import Objective
from lowtail.planning import sweep as sweeping
from lowtail.planning.backup import SHORTFALL, Rule
from lowtail.planning.sweep import ActionValues, neutral_sweep, sweep
from lowtail.planning.threshold import Curves, Plans

seeds = st.integers(0, 10**6)
GRID = Grid.covering(-16, 16, 128, 0.25)


def solve(model, objective, rule=Rule(tie=1e-6), grid=GRID):  # noqa: B008
    plan = sweep(model, objective, grid, rule)
    return plan, Curves.of([Plans(plan, neutral_sweep(model, objective, rule), -np.inf)])


def earns(outcomes, plan, threshold):
    def policy(state, step, earned):
        return int(plan.anchor_actions(threshold, step, torch.tensor([earned]))[state, 0])

    return oracles.distribution_under(outcomes, policy, plan.objective.steps, plan.objective.gamma)


@settings(max_examples=40)
@given(seeds, st.sampled_from([0.05, 0.3, 0.7]), st.sampled_from([1.0, 0.5]), st.booleans())
def test_the_plan_equals_the_best_history_dependent_policy(seed, tau, gamma, shifted):
    rng = np.random.default_rng(seed)
    outcomes = oracles.random_mdp(rng)
    model = worlds.true_model(outcomes, shifts=rng.integers(-3, 4, (3, 2)) * shifted)
    plan, curves = solve(model, Objective(gamma, 3), grid=replace(GRID, pace=seed % 3 - 1))
    aim, best = curves.search(tau), oracles.best_cvar(outcomes, 3, gamma, tau)
    law = earns(outcomes, plan, aim.threshold)
    assert aim.planned_cvar == pytest.approx(best, abs=5e-3)
    assert oracles.tail_mean(law, tau) == pytest.approx(best, abs=5e-3)
    assert oracles.tail_mean(law, 1) == pytest.approx(aim.planned_mean, abs=1e-3)


def test_a_policy_that_forgets_its_winnings_falls_short():
    outcomes = [[[(0.5, 0, 1), (0.5, 4, 1)]], [[(1.0, 0, None)], [(0.5, -3, None), (0.5, 4, None)]]]
    best = solve(worlds.true_model(outcomes), Objective(1, 2))[1].search(0.75).planned_cvar
    forgetful = [
        oracles.distribution_under(outcomes, lambda s, t, e, a=a: a * s, 2) for a in (0, 1)
    ]
    assert best == pytest.approx(oracles.best_cvar(outcomes, 2, 1, 0.75), abs=1e-4)
    assert best > max(oracles.tail_mean(law, 0.75) for law in forgetful) + 0.1


def test_the_mean_breaks_a_tie_in_the_tail():
    outcomes = [[[(0.5, 0, None), (0.5, prize, None)] for prize in (1, 9, 2)]]
    plan, curves = solve(worlds.true_model(outcomes), Objective(1, 1))
    aim = curves.search(0.2)
    assert (aim.planned_cvar, aim.planned_mean) == pytest.approx((0, 4.5))
    assert earns(outcomes, plan, aim.threshold) == {0: 0.5, 9: 0.5}


@settings(max_examples=25)
@given(seeds, st.sampled_from([None, 3.0]))
def test_tau_of_one_is_risk_neutral_rep_lcb(seed, scale):
    rng = np.random.default_rng(seed)
    outcomes, widths = oracles.random_mdp(rng, 4, 3, 3), rng.uniform(0.05, 0.5, (4, 3))
    model = worlds.true_model(outcomes, widths=widths)
    _, curves = solve(model, Objective(1, 4), Rule(0.8, scale, tie=0), Grid.covering(-30, 30, 60))
    expected = oracles.penalised_values(outcomes, 4, widths, 0.8, scale)[0][0]
    unpenalised = oracles.penalised_values(outcomes, 4, widths, 0.0, scale)[0][0]
    assert curves.search(1).planned_cvar == pytest.approx(expected, abs=5e-3)
    assert curves.bound(1)[-1] == pytest.approx(expected, abs=2e-2)  # the top of the grid
    assert expected < unpenalised or scale is None


def test_pessimism_prefers_the_action_that_the_logs_know():
    outcomes = [[[(0.5, 0, None), (0.5, 4, None)], [(0.5, 0, None), (0.5, 5, None)]]]
    model = worlds.true_model(outcomes, widths=np.array([[0.01, 0.5]]))
    picks = [int(neutral_sweep(model, Objective(1, 1), Rule(a)).actions[0, 0, 0]) for a in (0, 1)]
    assert picks == [1, 0]


@pytest.mark.parametrize("stored", [10**9, 300])
def test_values_at_any_state_agree_with_the_sweep_even_when_recomputed(stored, monkeypatch):
    monkeypatch.setattr(sweeping, "STORED_VALUES", stored)
    rng = np.random.default_rng(1)
    widths, shifts = rng.uniform(0, 0.3, (2, 2)), rng.normal(size=(2, 2))
    model = worlds.true_model(worlds.GAMBLE, widths=widths, shifts=shifts)
    plan = sweep(model, Objective(0.9, 6), replace(GRID, pace=1.3), Rule(1.0, tie=0))
    assert (plan.stride > 1) == (stored < 1000)
    pairs = model.at(0)[0].pick(torch.zeros(2, dtype=torch.long), torch.arange(2))
    for column in (10, 70, 100):
        values = ActionValues(model, plan)(pairs, 0, plan.thresholds[column].expand(2))
        assert float(values[:, SHORTFALL].min()) == pytest.approx(
            float(plan.shortfall[column]), abs=1e-4
        )


def test_the_frontier_trades_the_tail_for_the_mean():
    curves = solve(worlds.true_model(worlds.GAMBLE), Objective(1, 4))[1]
    safest, boldest = curves.search(0.05), curves.search(1)
    wanted = (safest.planned_mean + boldest.planned_mean) / 2
    between = curves.search(0.05, min_mean=wanted)
    assert safest.planned_mean < wanted <= between.planned_mean
    assert between.planned_cvar < safest.planned_cvar
