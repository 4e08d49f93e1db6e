"""Exploring, resuming, and what `run` and `evaluate` make of a simulator."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import lowtail
from lowtail import InputError, api, sim
from lowtail.core.risk import cvar
from lowtail.evaluation.figures import Interval
from lowtail.exploration.loop import best_of
from lowtail.sim.lock import combination_lock
from lowtail.stages.pipeline import Listener
from lowtail.store.dataset import read_schema

pytestmark = pytest.mark.usefixtures("untracked")
LOCK = "lowtail/CombinationLock-v0"
SETTINGS = {"env_options": {"horizon": 6, "actions": 5}, "tau": 1, "batch": 150, "episodes": 1900}
TASK = combination_lock(0, 6, 5)


def true_returns(task, policy, episodes=500):
    return task.returns(lambda seen, *rest: policy.act(pl.DataFrame(seen), *rest), 0, episodes)


@pytest.fixture(scope="module")
def solved(untracked, tmp_path_factory):
    return lowtail.explore(LOCK, tmp_path_factory.mktemp("lock") / "x", target=0.9, **SETTINGS)


def test_the_bonus_opens_a_lock_that_stays_shut_without_it(solved):
    assert true_returns(TASK, lowtail.load_policy(solved.path)).mean() > 0.9
    assert true_returns(TASK, lowtail.load_policy(solved.path, "round-1")).mean() < 0.1
    more = solved.rounds[-1].episodes + 200
    control = lowtail.explore(LOCK, "control", **SETTINGS | {"bonus": 0, "episodes": more})
    assert true_returns(TASK, lowtail.load_policy("control")).mean() < 0.1
    assert set(control.summary["exploration"]["curves"]["bonus"]) == {0}


def test_an_interrupted_exploration_resumes_to_the_same_logs(solved):
    class Impatient(Listener):
        def progressed(self, done, total):
            if done > 200:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lowtail.explore(LOCK, "x", listener=Impatient(), **SETTINGS)
    assert lowtail.load_policy("x").objective.horizon == 6
    Path("x/logs/round-0007.parquet").write_text("left by a kill")
    resumed = lowtail.explore(LOCK, "x", **SETTINGS | {"episodes": 520})
    files = sorted(resumed.logs.iterdir())
    assert len(files) == 4
    assert all(f.read_bytes() == (solved.logs / f.name).read_bytes() for f in files[:3])


def test_another_exploration_or_damage_is_refused(solved):
    shutil.copytree(solved.path, "x")
    with pytest.raises(InputError, match="tau = 1"):
        lowtail.explore(LOCK, "x", **SETTINGS | {"tau": 0.5})
    with pytest.raises(InputError, match="no setting 'baselines'"):
        lowtail.explore(LOCK, "x", baselines="none")
    with pytest.raises(InputError, match="round-1 to"):
        lowtail.load_policy("x", "cql")
    with pytest.raises(InputError, match="lowtail run x/logs"):
        api.fit("x")
    Path("x/rounds/0001/policy.safetensors").write_text("")
    with pytest.raises(InputError, match="damaged"):
        lowtail.load_policy("x", "round-1")


def test_its_logs_are_ordinary(solved):
    data = api.ingest(solved.logs, "run").summary["data"]
    assert data["episodes"] == solved.summary["exploration"]["episodes"]
    assert data["rows"] == 6 * data["episodes"]
    assert data["logged_propensities"]


def test_exploring_from_a_run_finds_the_action_that_its_logs_lack():
    task = sim.demo()
    old = pl.DataFrame(task.log(0, 3000))
    old = old.filter((pl.col("action") != "net 30").all().over("episode"))
    before = api.ingest(old, "before", tau=0.3)
    assert "net 30" not in before.summary["data"]["actions"]
    more = lowtail.explore("lowtail/Demo-v0", "more", start="before", episodes=200, batch=160)
    assert more.summary["objective"]["tau"] == 0.3
    after = api.ingest(more.logs, "after")
    assert after.summary["data"]["episodes"] == old["episode"].n_unique() + 200
    assert "net 30" in after.summary["data"]["actions"]
    assert read_schema(after.path).state_columns == read_schema(before.path).state_columns
    with pytest.raises(InputError, match="holds a run"):
        lowtail.explore("lowtail/Demo-v0", "before")
    with pytest.raises(InputError, match="It needs those names"):
        lowtail.explore("CartPole-v1", "other", start="before")


def test_an_earlier_policy_is_best_only_if_it_clearly_leads():
    assert best_of([Interval(5, 4, 6), Interval(4, 3, 5)]) == 1
    assert best_of([Interval(9, 8, 10), Interval(5, 4, 6), Interval(4, 3, 5)]) == 0


@pytest.mark.parametrize("history", [0, 1])
def test_rollouts_stand_beside_the_estimates(history):
    task = sim.demo()
    settings = {"updates": 60, "baselines": "none", "history": history}
    run = lowtail.run(pl.DataFrame(task.log(0, 300)), "run", **settings)

    remembered = []

    def cautious(states, step, earned):
        if history and len(states) == 4000 and step == 1:  # the last column is the last reward
            remembered.append((states[states.columns[-1]].to_numpy() == earned).all())
        return ["prepay"] * len(states)

    summary = api.evaluate("run", env="lowtail/Demo-v0", rollouts=4000, policy=cautious).summary
    assert summary["policies"]["rep-lcb"]["cvar"] == run.summary["policies"]["rep-lcb"]["cvar"]
    truth = cvar(task.returns(lambda _, step, earned: np.full(len(earned), "prepay")), 0.1)
    played = summary["policies"]["cautious"]["rollouts"]["cvar"]
    assert played["estimate"] == pytest.approx(truth, abs=played["high"] - played["low"])
    assert played["estimate"] != summary["policies"]["rep-lcb"]["rollouts"]["cvar"]["estimate"]
    assert remembered == [True] * history
    assert "In the simulator" in api.report("run").report.read_text()
    assert "Demo" not in Path("run/settings.json").read_text()


def test_the_command_takes_a_module_and_reaches_mlflow():
    from mlflow import MlflowClient

    Path("mine.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Pond-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', max_episode_steps=12)\n"
    )
    arguments = ["mine:Pond-v0", "--episodes", "100", "--batch", "30", "--gamma", "0.9"]
    arguments += ["--env-options", '{"is_slippery": false}']
    command = [sys.executable, "-P", "-m", "lowtail", "explore", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "lowtail run runs/Pond-v0/logs" in done.stdout
    assert lowtail.load_policy("runs/Pond-v0").act([0], step=0, reward_so_far=0)[0] in range(4)
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("lowtail").experiment_id])
    stage = next(run.info.run_id for run in runs if run.info.run_name == "explore")
    for curve in ("trial_cvar", "bonus"):
        assert len(client.get_metric_history(stage, curve)) == 3
