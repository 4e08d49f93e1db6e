"""Logs and rollouts agree with the true figures, and every task has something to find."""

import csv
from pathlib import Path

import numpy as np
import pytest

from lowtail import sim
from lowtail.core.risk import cvar


def logged_returns(task, log):
    return np.bincount(log["episode"], log["reward"] * task.gamma ** log["step"])


@pytest.mark.parametrize("name", sim.TASKS)
def test_a_log_has_its_true_cvar_and_is_far_from_the_optimum(name):
    task, rng = sim.TASKS[name](0), np.random.default_rng(0)
    log = task.log(0)
    returns = logged_returns(task, log)
    noise = np.std([cvar(rng.choice(returns, len(returns)), task.tau) for _ in range(100)])
    truth = task.logged_cvar()
    assert 15_000 < len(log["step"]) < 60_000
    assert abs(cvar(returns, task.tau) - truth) < 4 * noise
    assert task.best_cvar() - truth > 8 * noise


def test_episodes_are_whole_and_next_states_follow_on():
    log = sim.TASKS["press"](0).log(0, 300)
    last = np.append(np.diff(log["episode"]) > 0, True)
    assert np.array_equal(last, log["terminated"] ^ log["truncated"])
    assert np.array_equal(log["next_cycles"][~last], log["cycles"][log["step"] > 0])
    assert 0 < log["terminated"].sum() < 300


def test_the_seed_decides_the_log():
    first, again, other = (sim.demo(0).log(seed, 50)["reward"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_wandering_columns_are_autocorrelated():
    log = sim.TASKS["campaign"](0).log(0, 500)
    assert np.corrcoef(log["trend_0"], log["next_trend_0"])[0, 1] == pytest.approx(0.9, abs=0.03)


def test_rollouts_are_discounted_and_tell_the_actor_its_reward_so_far():
    task, told = sim.gamblers_ruin(), []

    def all_in(seen, step, earned):
        told.append(earned.max())
        return seen["capital"]

    returns = task.returns(all_in, episodes=2000)
    assert np.unique(returns) == pytest.approx([0, (0.95 - 0.95**200) / 0.05])
    assert np.mean(returns > 0) == pytest.approx(0.7, abs=0.04)
    assert told[:4] == pytest.approx([0, 0, 0.95, 0.95 + 0.95**2])


def test_an_unknown_label_is_refused():
    with pytest.raises(ValueError, match="barter"):
        sim.demo().returns(lambda seen, step, earned: np.full(len(earned), "barter"), episodes=3)


def test_the_demo_trades_mean_for_tail():
    task = sim.demo()
    gap = task.best_cvar() - task.logged_cvar()
    assert task.best_cvar() - task.risk_neutral_cvar() > 0.7 * gap


def test_the_sample_file_is_the_demo_log():
    with (Path(__file__).parents[2] / "data" / "trade_credit.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    log = sim.demo(0).log(0, 400)
    assert [row["action"] for row in rows] == log["action"].tolist()
    assert [float(row["reward"]) for row in rows] == log["reward"].tolist()
