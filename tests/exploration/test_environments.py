"""The simulated tasks as environments, and other people's environments as columns."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import lowtail.envs  # noqa: F401
from lowtail import InputError
from lowtail.adapters.environments import Simulator
from lowtail.exploration.collect import Collector
from lowtail.exploration.tables import COVERING, kept, state_names
from lowtail.sim.lock import combination_lock
from lowtail.sim.solver import policy_cvar

IDS = sorted(name for name in gym.registry if name.startswith("lowtail/"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", IDS)
def test_every_task_passes_the_checker(name):
    env = gym.make(name)
    check_env(env.unwrapped, skip_render_check=True)
    env.action_space.seed(0)
    seen, over = [env.reset(seed=0)[0]], False
    while not over:
        observation, _, ended, cut_off, _ = env.step(env.action_space.sample())
        seen, over = [*seen, observation], ended or cut_off
    assert all(each in env.observation_space for each in seen)
    assert len(seen) - 1 <= env.unwrapped.task.horizon


def test_the_vector_form_pays_the_exact_mean():
    task = gym.make("lowtail/Demo-v0").unwrapped.task
    with Simulator("lowtail/Demo-v0", {}) as simulator:
        log = Collector(simulator, 100, 1.0).uniform(5000, np.random.default_rng(0))
    returns = np.bincount(log["episode"], log["reward"])
    error = 3 * returns.std() / len(returns) ** 0.5
    exact = policy_cvar(task.dynamics, np.full(task.logging_policy.shape, 1 / 3), 1)
    assert returns.mean() == pytest.approx(exact, abs=error)
    assert returns.mean() != pytest.approx(task.logged_cvar(1), abs=error)


def test_an_ended_episode_starts_again_on_the_next_step():
    envs = gym.make_vec("lowtail/CombinationLock-v0", 3, horizon=2)
    envs.reset(seed=0)
    ends = [envs.step(np.zeros(3, int))[2].all() for _ in range(6)]
    assert ends == [False, True, False, False, True, False]


def test_the_lock_opens_only_to_its_combination():
    task = combination_lock(horizon=3)
    assert task.best_cvar(1) == pytest.approx(1)
    assert task.logged_cvar(1) == pytest.approx(1e-3 + 0.05 * (1 - 1e-3))


@pytest.mark.parametrize(
    ("name", "width"), [("FrozenLake-v1", 1), ("Blackjack-v1", 3), ("CartPole-v1", 4)]
)
def test_any_space_gives_whole_episodes(name, width):
    with Simulator(name, {}) as simulator:
        log = Collector(simulator, 8, 1.0).uniform(70, np.random.default_rng(0))
    assert state_names(log) == [f"obs_{i}" for i in range(width)]
    over = (log["terminated"] ^ log["truncated"]).to_numpy()
    assert over.tolist() == log["episode"].is_last_distinct().to_list()
    assert over.sum() == 70
    assert (log["next_obs_0"].to_numpy()[~over] == log["obs_0"].to_numpy()[1:][~over[:-1]]).all()


@pytest.mark.parametrize("gamma", [1.0, 0.5])
def test_two_uniform_actions_follow_a_draw_from_the_occupancy(gamma):
    with Simulator("lowtail/CombinationLock-v0", {"horizon": 4}) as simulator:
        log = Collector(simulator, 4, gamma).exploring(
            lambda now: np.full(len(now.episodes), 7), 4000, 4, np.random.default_rng(0)
        )
    rows = kept(log)
    first, second = rows.filter(COVERING), rows.filter(~rows[COVERING])
    odds = gamma ** np.arange(4)
    assert np.bincount(first["step"]) / 4000 == pytest.approx(odds / odds.sum(), abs=0.025)
    assert second["step"].equals(first.filter(first["step"] < 3)["step"] + 1)
    assert np.bincount(rows["action"]) / len(rows) == pytest.approx([0.1] * 10, abs=0.02)
    assert set(rows["propensity"]) == {0.1}
    assert set(log.filter(log["propensity"] == 1)["action"]) == {7}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Nowhere-v0", {}, "Nowhere"),
        ("no_such_module:Thing-v0", {}, "no_such_module"),
        ("Pendulum-v1", {}, "Discrete"),
        ("FrozenLake-v1", {"colour": "red"}, "colour"),
    ],
)
def test_an_unusable_environment_is_named(name, options, message):
    with pytest.raises(InputError, match=message):
        Simulator(name, options)
