"""The baselines learn the right thing from every kind of row, and agree with d3rlpy itself."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from lowtail.adapters.d3rlpy_baselines import BASELINES, load_baseline, train_baseline
from lowtail.adapters.d3rlpy_inputs import Encoder, batch_arrays
from lowtail.core.objective import Objective
from lowtail.core.parts import Parts
from lowtail.core.transitions import UNSEEN, Transitions
from lowtail.errors import InputError

ONE_STEP = Objective(1.0, 1)


def single_rows(states, actions, rewards, categories, **changes):
    """One-step episodes that were cut off with no next state, all of which MDPDataset drops."""
    n, none = len(actions), np.zeros(len(actions), bool)
    rows = np.arange(n)
    data = Transitions(
        states, actions, rewards, states * np.nan, none, none, rows, 0 * rows, rows, categories, 3
    )
    return replace(data, **changes)


@pytest.fixture(scope="module")
def bandit():
    """Action 0 is the habit and pays 0, action 1 pays 1, and action 2 pays 9 or -4."""
    rng, n = np.random.default_rng(0), 4000
    gappy = np.where(rng.random(n) < 0.3, np.nan, 1e9 + rng.normal(size=n))
    states = np.column_stack([gappy, rng.integers(2, size=n), np.full(n, np.nan), np.ones(n)])
    actions = rng.choice(3, n, p=[0.6, 0.2, 0.2])
    rewards = np.choose(actions, [0.0, 1.0, rng.choice([9.0, -4.0], n, p=[0.6, 0.4])])
    return single_rows(states, actions, rewards, (0, 2, 0, 0))


@pytest.fixture(scope="module")
def trained(bandit):
    return {name: train_baseline(name, Parts(bandit), ONE_STEP, 0.1, 0, 200) for name in BASELINES}


@pytest.mark.parametrize(("name", "best"), [("bc", 0), ("cql", 2), ("bcq", 2), ("qr-cql", 1)])
def test_each_baseline_follows_its_own_aim(trained, bandit, name, best):
    assert np.mean(trained[name].scores(bandit.states, bandit.steps).argmax(1) == best) > 0.95
    assert trained[name].curves["loss"][-1] < trained[name].curves["loss"][0]


def test_cloning_recovers_the_logging_probabilities(trained, bandit):
    probabilities = np.exp(trained["bc"].scores(bandit.states, bandit.steps)).mean(0)
    assert probabilities == pytest.approx([0.6, 0.2, 0.2], abs=0.06)


@pytest.mark.parametrize("name", BASELINES)
def test_scores_agree_with_predict_and_survive_saving(trained, tmp_path, name):
    baseline, steps = replace(trained[name], tau=1.0), np.zeros(500)
    states = np.random.default_rng(1).normal([1e9, 0, 0, 1], [20, 0, 20, 20], (500, 4))
    scores = baseline.scores(states, steps)
    assert np.array_equal(
        scores.argmax(1), baseline.learner.predict(baseline.encode(states, steps))
    )
    baseline.save(tmp_path / name)
    assert {file.suffix for file in (tmp_path / name).iterdir()} == {".json", ".safetensors"}
    assert np.array_equal(load_baseline(tmp_path / name).scores(states, steps), scores)


def test_loose_rows_teach_patience_only_while_there_is_time():
    """In state 0, action 0 pays 1, and action 1 moves to state 1, where anything pays 5."""
    rng = np.random.default_rng(0)
    place, actions = rng.integers(2, size=2000), rng.integers(3, size=2000)
    following = (place == 0) & (actions == 1)
    data = single_rows(
        place[:, None] * 1.0,
        actions,
        np.where(place, 5.0, actions == 0),
        (2,),
        next_states=following[:, None] * 1.0,
        has_next=np.ones(2000, bool),
        loose=True,
    )
    baseline = train_baseline("cql", Parts(data), Objective(1.0, 2), 0.1, 0, updates=450)
    assert baseline.scores(np.zeros((2, 1)), np.array([0, 1])).argmax(1).tolist() == [1, 0]


@pytest.mark.parametrize(("horizon", "ends"), [(None, [0, 0, 0]), (2, [0, 1, 0]), (3, [0, 0, 1])])
def test_only_the_horizon_ends_an_episode_that_was_cut_off(horizon, ends):
    rows, objective = np.arange(3), Objective(0.9, horizon)
    data = single_rows(rows[:, None] * 1.0, rows, np.array([1.0, 2, -100]), (0,), steps=rows)
    batch = batch_arrays(data, rows, objective, Encoder.fit(data, objective), None)
    assert batch["rewards"].ravel().tolist() == [1, 2, -100]
    assert batch["terminals"].ravel().tolist() == ends


def test_gaps_and_unseen_categories_are_told_apart():
    encode = Encoder([0, 2], centres=[10.0], scales=[2.0], gappy=[0], last_step=4)
    encoded = encode(np.array([[12, 1], [np.nan, UNSEEN]]), np.array([0, 9]))
    assert encoded.tolist() == [[1, 0, 0, 1, -2], [0, 1, 0, 0, 2]]


def test_the_seed_alone_decides_and_global_generators_are_untouched(bandit):
    before = torch.get_rng_state()
    first, again, other = (
        train_baseline("bcq", Parts(bandit), ONE_STEP, 0.1, s, 3) for s in (1, 1, 2)
    )
    assert first.curves == again.curves != other.curves
    assert torch.equal(before, torch.get_rng_state())


def test_importing_d3rlpy_is_silent():
    code = "from lowtail.adapters.d3rlpy_baselines import _d3rlpy; _d3rlpy()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""


def test_an_unknown_name_lists_the_choices(bandit):
    with pytest.raises(InputError, match="qr-cql"):
        train_baseline("dqn", Parts(bandit), ONE_STEP, 0.1, 0, 1)
