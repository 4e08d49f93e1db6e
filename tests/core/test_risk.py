from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
import worlds
from lowtail.core.grid import Grid, slide, spread
from lowtail.core.objective import Objective
from lowtail.core.risk import cvar
from lowtail.planning.budgets import returns_to_go, reward_unit

seeds = st.integers(0, 10**6)


@pytest.mark.parametrize(("tau", "expected"), [(0.1, -1), (0.25, -0.6), (0.5, 0.2), (1, 0.6)])
def test_cvar_splits_an_atom(tau, expected):
    returns = np.repeat([-1.0, 1.0], [20, 80])
    assert cvar(returns, tau) == pytest.approx(expected)


def test_the_mean_below_a_quantile_is_something_else():
    returns = np.repeat([-1.0, 1.0], [20, 80])
    assert returns[returns <= np.quantile(returns, 0.25)].mean() != pytest.approx(
        cvar(returns, 0.25)
    )


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=30), st.floats(0.01, 1))
def test_cvar_is_the_mean_of_the_worst_share(values, tau):
    law = {value: count / len(values) for value, count in Counter(values).items()}
    assert cvar(np.array(values, float), tau) == pytest.approx(
        oracles.tail_mean(law, tau), abs=1e-8
    )


@given(seeds)
def test_slide_reads_a_function_that_is_linear_off_the_grid(seed):
    rng, grid = np.random.default_rng(seed), Grid(0.5, -6, 20)
    points, values = grid.points.numpy(), rng.normal(size=20)
    amounts = rng.normal(size=8) * rng.choice([0.3, 30], 8)
    asked = points - amounts[:, None]
    expected = np.interp(asked, points, values) + np.maximum(asked - points[-1], 0)
    table, rows = torch.tensor(values).float()[None, None], torch.zeros(8, dtype=torch.long)
    found = slide(table, grid, rows, torch.tensor(amounts), grid, torch.zeros(1))
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-2)


@given(seeds)
def test_spread_is_the_transpose_of_slide(seed):
    rng, narrow = np.random.default_rng(seed), Grid(0.5, -3, 9)
    wide, rows = narrow.less(-2, 2), torch.tensor(rng.integers(0, 3, 7))
    amounts = torch.tensor(rng.uniform(-2, 2, 7))
    tables = torch.tensor(rng.normal(size=(3, 1, wide.size))).float()
    mass = torch.tensor(rng.random((7, narrow.size))).float()
    read = slide(tables, wide, rows, amounts, narrow, torch.zeros(1))[:, 0]
    moved = spread(mass, narrow, rows, amounts, wide, 3)
    assert float((moved * tables[:, 0]).sum()) == pytest.approx(
        float((mass * read).sum()), abs=1e-4
    )


@given(st.sampled_from([1.0, 0.9]), st.integers(1, 9))
def test_sums_of_rewards_match_a_plain_loop(gamma, horizon):
    data, _ = worlds.transitions(worlds.log(worlds.GAMBLE, 12, 7))
    objective, ahead, behind = Objective(gamma, horizon), [], []
    for episode in np.split(data.rewards, data.first_rows[1:]):
        for step in range(len(episode)):
            ahead.append(sum(r * gamma**k for k, r in enumerate(episode[step : step + horizon])))
            behind.append(sum(r * gamma**k for k, r in enumerate(episode[: min(step, horizon)])))
    np.testing.assert_allclose(returns_to_go(data, objective), ahead, atol=1e-9)
    np.testing.assert_allclose(objective.earned(data), behind, atol=1e-9)
    least, most = objective.bounds(data.rewards, data.terminated)
    returns, complete = objective.returns(data)
    assert np.all((least - 1e-9 <= returns[complete]) & (returns[complete] <= most + 1e-9))


def test_the_lattice_of_rewards_is_found_only_where_there_is_one():
    assert reward_unit(np.array([0.3, -0.7, 12.1])) == pytest.approx(0.1)
    assert reward_unit(np.array([2000.0, 5000.0])) == pytest.approx(1000)
    assert reward_unit(np.array([1.0, np.pi, np.e])) is None
