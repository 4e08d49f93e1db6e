"""Logs as other libraries and public data sets lay them out. None needs a setting but a horizon."""

import base64
import json

import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from ingest.samples import read
from lowtail.errors import InputError

OBSERVATIONS = np.arange(10, dtype=np.float32).reshape(5, 2)
ACTIONS = np.array([0, 1, 1, 0, 1])
REWARDS = np.array([1.0, 2.0, 3.0, 4.0, -100.0])
TERMINALS = np.array([False, True, False, False, False])
TIMEOUTS = np.array([False, False, False, False, True])
D4RL = {
    "observations": OBSERVATIONS,
    "actions": ACTIONS[:, None],
    "rewards": REWARDS,
    "terminals": TERMINALS,
    "timeouts": TIMEOUTS,
}


def check(source):
    data = read(source).transitions()
    np.testing.assert_array_equal(data.states, OBSERVATIONS)
    np.testing.assert_array_equal(data.actions, ACTIONS)
    np.testing.assert_array_equal(data.rewards, REWARDS)
    np.testing.assert_array_equal(data.terminated, TERMINALS)
    np.testing.assert_array_equal(data.steps, [0, 1, 0, 1, 2])
    np.testing.assert_array_equal(data.next_states[[0, 2, 3]], OBSERVATIONS[[1, 3, 4]])
    return data


def test_d4rl_arrays(tmp_path):
    np.savez(tmp_path / "log.npz", **D4RL)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(D4RL | {"next_observations": OBSERVATIONS + 2, "infos/goal": np.zeros(3)})
    assert not check(tmp_path / "log.npz").has_next[-1]
    assert check(tmp_path / "log.hdf5").next_states[-1].tolist() == [10, 11]


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "log.npz", **D4RL, infos=np.array([{}] * 5))
    (tmp_path / "log.pkl").write_bytes(b"")
    packed = base64.b64encode(b"\x04\x22\x4d\x18\x68\x40 packed").decode()
    rllib = pl.DataFrame({"eps_id": ["a"], "obs": [packed], "actions": [0], "rewards": [1.0]})
    for source in (tmp_path / "log.npz", tmp_path / "log.pkl", rllib):
        with pytest.raises(InputError, match="pickle"):
            read(source)


def test_d3rlpy_datasets_keep_the_step_before_a_time_out(tmp_path):
    import d3rlpy

    dataset = d3rlpy.dataset.MDPDataset(OBSERVATIONS, ACTIONS, REWARDS, TERMINALS, TIMEOUTS)
    with (tmp_path / "log.h5").open("w+b") as file:
        dataset.dump(file)
    check(dataset)
    check(tmp_path / "log.h5")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari_datasets(tmp_path, monkeypatch, storage):
    import gymnasium as gym
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=np.vstack([OBSERVATIONS[rows], np.float32([50, 51])]),
            actions=ACTIONS[rows],
            rewards=REWARDS[rows].tolist(),
            terminations=TERMINALS[rows].tolist(),
            truncations=TIMEOUTS[rows].tolist(),
        )
        for rows in (slice(0, 2), slice(2, 5))
    ]
    dataset = minari.create_dataset_from_buffers(
        "toy-v0",
        buffers,
        observation_space=gym.spaces.Box(0, 99, (2,)),
        action_space=gym.spaces.Discrete(2),
        data_format=storage,
    )
    for source in (dataset, tmp_path / "toy-v0"):
        assert check(source).next_states[-1].tolist() == [50, 51]


def test_rllib_rows_and_batches(tmp_path):
    batch = {
        "eps_id": ["a", "a", "b", "b", "b"],
        "t": [0, 1, 0, 1, 2],
        "obs": OBSERVATIONS.tolist(),
        "new_obs": (OBSERVATIONS + 2).tolist(),
        "actions": ACTIONS.tolist(),
        "rewards": REWARDS.tolist(),
        "prev_rewards": [0.0] * 5,
        "dones": TERMINALS.tolist(),
        "action_prob": [0.5] * 5,
    }
    pl.DataFrame(batch).write_parquet(tmp_path / "rows.parquet")
    (tmp_path / "batch.json").write_text(json.dumps({"type": "SampleBatch"} | batch))
    for name in ("rows.parquet", "batch.json"):
        assert check(tmp_path / name).propensities.tolist() == [0.5] * 5


@pytest.mark.parametrize("kind", [pa.map_(pa.string(), pa.float64()), None])
def test_reagent(kind):
    log = {
        "ds": ["2019-01-01"] * 5,
        "mdp_id": ["0", "0", "1", "1", "1"],
        "sequence_number": [0, 5, 1, 2, 9],
        "state_features": pa.array([{"0": a, "1": b} for a, b in OBSERVATIONS.tolist()], kind),
        "action": ACTIONS.astype(str),
        "reward": REWARDS,
        "possible_actions": [["0", "1"]] * 4 + [["1"]],
        "action_probability": [0.5] * 5,
    }
    assert check(pa.table(log)).allowed.sum() == 9


def test_r_reinforcement_learning(tmp_path):
    (tmp_path / "log.csv").write_text(
        '"","State","Action","Reward","NextState"\n"1","s2","up",-1,"s3"\n"2","s1","down",10,"s2"\n'
    )
    dataset = read(tmp_path / "log.csv", gamma=0.9)
    assert dataset.loose
    assert dataset.table.select("state:State", "next:State").rows() == [("s1", "s2"), ("s2", "s3")]


def test_clinical_tables():
    log = {"traj": [1, 1, 2, 2, 2], "step": [0, 1, 0, 1, 2], "m:icustayid": [7, 7, 8, 8, 8]}
    log |= {"o:HR": OBSERVATIONS[:, 0], "o:SpO2": OBSERVATIONS[:, 1]}
    assert check(log | {"a:action": ACTIONS, "r:reward": REWARDS}).states.shape == (5, 2)


def test_open_bandit(tmp_path):
    (tmp_path / "log.csv").write_text(
        ",timestamp,item_id,position,click,propensity_score,user_feature_0\n"
        "0,2019-11-24 00:00:03.800821+00:00,14,3,0,0.0125,81ce\n"
        "1,2019-11-24 00:00:03.801019+00:00,10,1,1,0.0125,cef3\n"
    )
    dataset = read(tmp_path / "log.csv")
    assert (dataset.objective.horizon, dataset.summary["actions"]) == (1, [10, 14])
    assert dataset.schema.state_columns == ("user_feature_0",)
    assert dataset.table["reward"].to_list() == [0, 1]
