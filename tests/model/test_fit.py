import numpy as np
import polars as pl
import pytest
import torch

import worlds
from lowtail.core.parts import Parts
from lowtail.model.anchors import merge_outcomes
from lowtail.model.clusters import group_means, halved, nearest, separate_blobs
from lowtail.model.fit import Recipe, assign_folds, fit
from lowtail.model.fitted import FittedModel
from lowtail.model.inputs import Inputs
from lowtail.model.screening import drifts, relevant_columns
from lowtail.store.tensors import read_tensors, write_tensors

OUTCOMES, PHI, KERNEL = worlds.low_rank_world(np.random.default_rng(0))
EVERYWHERE = np.full(12, 1 / 12)


def fitted(frame, **recipe):
    data, objective = worlds.transitions(frame)
    return fit(
        Parts(data), Recipe(objective, **{"updates": 120} | recipe), np.random.default_rng(0)
    ).model


def expectation(model, values):
    """E[values(y) | s, a] at the anchors, for values [O, m]."""
    return model.low_rank.at(0)[0].combine(*model.outcomes.integrate(values.float())).numpy()


def kernel_error(model, truth=KERNEL):
    states = model.anchors.states[:, 0].astype(int)
    onward = torch.eye(len(states) + 1)[model.outcomes.successors]
    estimate = expectation(model, onward)[..., :-1]
    return np.abs(estimate - truth[states][:, :, states]).sum(-1).mean() / 2


def supplied(states):
    return PHI[states[:, 0].astype(int)]


@pytest.mark.parametrize(
    "recipe", [{"family": "block"}, {"family": "smooth"}, {"supplied": supplied}]
)
def test_the_fit_approaches_a_known_low_rank_kernel(recipe):
    sizes = 100, 1000, 10_000
    models = [fitted(worlds.log(OUTCOMES, size, 6, start=EVERYWHERE), **recipe) for size in sizes]
    errors = list(map(kernel_error, models))
    assert errors[0] > 1.5 * errors[1] > 1.5**2 * errors[2]
    assert errors[2] < 0.035
    assert kernel_error(models[2], np.roll(KERNEL, 1, axis=1)) > 0.3


def test_hidden_states_are_found_behind_noise():
    frame, rng = worlds.log(worlds.GAMBLE, 1500, 6), np.random.default_rng(0)
    centres = rng.normal(size=(2, 10))

    def blurred(column, prefix):
        seen = centres[frame[column]] + 0.5 * rng.normal(size=(len(frame), 10))
        return {f"{prefix}{i}": values for i, values in enumerate(seen.T)}

    noisy = frame.with_columns(**blurred("obs_0", "obs_"), **blurred("next_obs_0", "next_obs_"))
    model = fitted(noisy)
    hidden = np.linalg.norm(model.anchors.states[:, None] - centres, axis=-1).argmin(1)
    ending = expectation(model, (model.outcomes.successors == len(hidden))[:, None])[:, 1, 0]
    assert ending[hidden == 0].mean() == pytest.approx(0.15, abs=0.03)
    assert ending[hidden == 1].mean() == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_blobs_are_found_in_few_points_under_much_noise(seed):
    rng = np.random.default_rng(seed)
    hidden, noise = rng.integers(20, size=2000), 0.16 * rng.normal(size=(2000, 48))
    points = torch.tensor(np.eye(48)[hidden] + noise).float()
    blobs = separate_blobs(points, 90, rng)
    assert len(blobs) == 20
    assert (blobs.argmax(1)[nearest(points, blobs)].numpy() == hidden).mean() > 0.99


def test_a_row_cut_off_keeps_its_reward_and_is_no_end():
    frame = pl.DataFrame({"episode": np.repeat(range(60), 3), "obs_0": [0, 1, 2] * 60, "action": 0})
    rewards, cut = pl.Series([1.0, 2, -100] * 60), pl.col("obs_0") == 2
    model = fitted(frame.with_columns(reward=rewards, truncated=cut), family="block")
    assert expectation(model, model.outcomes.rewards[:, None]).min() == pytest.approx(-100)
    assert not (model.outcomes.successors == len(model.anchors)).any()


def test_a_clock_that_runs_out_is_not_learned_as_a_risk_of_ending():
    frame = worlds.log(OUTCOMES, 300, 4).with_columns(terminated=pl.col("step") == 3)
    model = fitted(frame)
    assert model.stationary
    assert not (model.outcomes.successors == len(model.anchors)).any()


def test_screening_keeps_causes_near_and_far_and_drops_noise():
    rng, shape = np.random.default_rng(0), (1000, 8)
    far, x, y, noise = rng.normal(size=(4, *shape))
    near, action = np.roll(far, 1, 1), rng.integers(0, 2, shape)
    columns = {"near": 1e6 * np.exp(near), "far": far, "x": x > 0, "y": y > 0, "noise": noise}
    columns |= {"wander": rng.normal(size=shape).cumsum(1), "action": action}
    columns |= {
        "reward": near * action + 1.0 * ((x > 0) ^ (y > 0)),
        "episode": np.indices(shape)[0],
    }
    data, _ = worlds.transitions(pl.DataFrame({k: v.ravel() for k, v in columns.items()}))
    kept = relevant_columns(data, Inputs.fit(data.states, data.categories))
    assert [column.index for column in kept.columns] == [0, 1, 2, 3]


@pytest.mark.parametrize("slope", [0.0, 0.3])
def test_drift_is_found_only_where_there_is_some(slope):
    frame = worlds.log(OUTCOMES, 1500, 8)
    data, _ = worlds.transitions(frame.with_columns(pl.col("reward") + slope * pl.col("step")))
    inputs = Inputs.fit(data.states, data.categories)
    assert drifts(data, inputs, np.random.default_rng(0)) == (slope > 0)


def test_halving_leaves_few_near_rows_in_a_group_and_never_joins_groups():
    points, groups = torch.rand(2000, 2, generator=torch.manual_seed(0)), torch.arange(2000) % 2
    fine = halved(points, groups, 4)
    assert torch.bincount(fine).max() <= 4
    assert len((2 * fine + groups).unique()) == len(fine.unique())
    means = group_means(points, fine, int(fine.max()) + 1)
    assert (points - means[fine]).norm(dim=1).mean() < 0.03


def test_merging_outcomes_keeps_the_mean_and_a_rare_disaster():
    rng = np.random.default_rng(0)
    rewards = torch.tensor(np.append(rng.normal(size=20_000), -50)).float()
    successors = torch.tensor(rng.integers(0, 5, len(rewards)))
    outcome, after, merged = merge_outcomes(successors, rewards, 200)
    assert len(merged) <= 200
    assert torch.equal(after[outcome], successors)
    assert float(merged[outcome].mean()) == pytest.approx(float(rewards.mean()), abs=1e-5)
    assert merged.min() == -50


def test_folds_keep_groups_whole():
    groups = np.random.default_rng(0).integers(0, 40, 500)
    folds = assign_folds(groups, 4, np.random.default_rng(0))
    assert [len(np.unique(groups[folds == fold])) for fold in range(4)] == [10] * 4


def test_a_saved_model_predicts_the_same(tmp_path):
    model = fitted(worlds.log(OUTCOMES, 200, 4), family="smooth")
    write_tensors(tmp_path / "model.safetensors", model)
    loaded = read_tensors(tmp_path / "model.safetensors", FittedModel)
    values = model.outcomes.rewards[:, None]
    np.testing.assert_array_equal(expectation(loaded, values), expectation(model, values))
