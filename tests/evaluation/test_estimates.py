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
from lowtail.core.parts import Parts
from lowtail.core.totals import Totals
from lowtail.evaluation import replay
from lowtail.evaluation.assess import headline, observed, pooled
from lowtail.evaluation.figures import effective_sample_size, sample_figures
from lowtail.evaluation.flow import Flow
from lowtail.evaluation.fold import Fold
from lowtail.model.fit import Recipe, fit

GRID, STEPS, TAU = Grid(1.0, -20, 60), 3, 0.3


def bold_when_behind(state, step, earned):
    return 1 * (earned < step)


def truth(policy, outcomes=worlds.GAMBLE):
    law = oracles.distribution_under(outcomes, policy, STEPS)
    return oracles.tail_mean(law, TAU), oracles.tail_mean(law, 1)


def learned(outcomes, episodes, family="block", **logging):
    data, objective = worlds.transitions(worlds.log(outcomes, episodes, STEPS, 99, **logging))
    return fit(
        Parts(data), Recipe(objective, family=family, updates=100), np.random.default_rng(0)
    ).model


def judged(model, episodes, seed, policy=bold_when_behind, **logging):
    data, objective = worlds.transitions(
        worlds.log(worlds.GAMBLE, episodes, STEPS, seed, **logging)
    )
    fold = Fold(model, data, objective, GRID, episodes)
    asked = replay.of_function(
        lambda s, allowed, t, earned: policy(s[:, 0], t, earned), model, data
    )
    return fold.judge(asked, TAU), observed(Totals.of([data], objective), TAU)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([1.0, 0.5]))
def test_the_flow_through_a_true_model_is_the_law_of_the_return(seed, gamma):
    rng = np.random.default_rng(seed)
    outcomes = oracles.random_mdp(rng)
    model = worlds.true_model(outcomes, shifts=rng.integers(-2, 3, (3, 2)))

    def policy(step, earned):
        return bold_when_behind(None, step, earned).expand(3, -1)

    flow = Flow(model, Objective(gamma, 3), Grid(0.25, -60, 121, pace=seed % 3 - 1), policy)
    law = oracles.distribution_under(outcomes, bold_when_behind, 3, gamma)
    np.testing.assert_allclose(flow.chances, [law[value] for value in flow.returns], atol=1e-4)


@pytest.mark.parametrize("family", ["block", "smooth"])
def test_held_out_rows_correct_a_model_that_is_too_hopeful(family):
    rosy = [[row[0], [(p, r + 4 * (r < 0), s) for p, r, s in row[1]]] for row in worlds.GAMBLE]
    found, _ = judged(learned(rosy, 4000, family), 8000, seed=1)
    cvar, mean = truth(bold_when_behind)
    assert abs(found.cvar.value - cvar) < 3 * found.cvar.error + 0.1
    assert abs(found.mean.value - mean) < 3 * found.mean.error + 0.05
    assert found.cvar.value + found.flattery[0] > cvar + 6 * found.cvar.error


def test_the_standard_error_is_the_spread_over_fresh_logs():
    model = learned(worlds.GAMBLE, 3000)
    figures = [judged(model, 400, seed)[0].cvar for seed in range(60)]
    cvar, intervals = truth(bold_when_behind)[0], [figure.interval() for figure in figures]
    assert np.mean([f.error for f in figures]) == pytest.approx(
        np.std([f.value for f in figures]), rel=0.25
    )
    assert np.mean([each.low <= cvar <= each.high for each in intervals]) >= 0.88


def test_importance_sampling_and_the_doubly_robust_estimate_agree_with_the_truth():
    found, seen = judged(learned(worlds.GAMBLE, 3000), 12_000, seed=2)
    assessment = pooled([found], TAU)
    assert set(assessment.cross_checks) == {"importance_sampling", "doubly_robust"}
    for figures in assessment.cross_checks.values():
        for figure, true in zip(figures, truth(bold_when_behind), strict=True):
            assert abs(figure.value - true) < 3 * figure.error
    assert abs(seen.cvar.value - truth(bold_when_behind)[0]) > 5 * seen.cvar.error


def test_an_estimator_with_a_few_heavy_weights_is_set_aside():
    weights = np.array([1000.0, 1, 1, 1])
    assert effective_sample_size(weights) == pytest.approx(1.006, abs=5e-4)
    found, _ = judged(learned(worlds.GAMBLE, 300), 4, seed=0)
    assessment = pooled([replace(found, episodes=replace(found.episodes, weights=weights))], TAU)
    assert assessment.effective_sample_size == pytest.approx(1.006, abs=5e-4)
    assert not assessment.cross_checks


def test_an_action_that_was_never_logged_widens_the_interval_to_the_truth():
    practice = [[1.0, 0.0], [0.5, 0.5]]
    model = learned(worlds.GAMBLE, 2000, practice=practice)

    def always_bold(state, step, earned):
        return np.ones_like(earned, int)

    found, seen = judged(model, 2000, 1, always_bold, practice=practice)
    interval = headline([found], TAU, seen, np.zeros(2), (-26.0, 12.0), False).cvar.interval()
    cvar = truth(lambda *_: 1)[0]
    assert found.unsupported == pytest.approx(1)
    assert interval.low < cvar < interval.high
    assert not found.cvar.interval().low < cvar


def test_episodes_of_one_group_count_as_one_draw():
    returns = np.repeat(np.random.default_rng(0).normal(size=50), 16)
    apart, together = (
        sample_figures(returns, np.ones(800), groups, 800, 0.5)[1].error
        for groups in (np.arange(800), np.arange(800) // 16)
    )
    assert together == pytest.approx(4 * apart)


def test_a_column_of_actions_is_judged_like_the_function_that_wrote_it():
    model = learned(worlds.GAMBLE, 2000)
    data, objective = worlds.transitions(worlds.log(worlds.GAMBLE, 2000, STEPS, 5))
    column = (data.states[:, 0] == data.steps % 2).astype(int)
    asked = replay.of_column(column, model, model.locate(data), column)
    found = Fold(model, data, objective, GRID, 2000).judge(asked, TAU)
    cvar = truth(lambda state, step, earned: int(state == step % 2))[0]
    assert abs(found.cvar.value - cvar) < 3 * found.cvar.error
    assert torch.stack(found.visits)[0].sum(0).tolist() == pytest.approx([0, 1])
