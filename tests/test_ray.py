"""The Ray engine, on two workers. Ray only ever runs in a namespace with nothing but loopback."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path

import polars as pl
import pytest
import torch
from safetensors.torch import load_file

import lowtail
from lowtail import sim
from lowtail.adapters import ray_cluster
from lowtail.core.risk import cvar
from lowtail.errors import InputError
from lowtail.stages.context import FOLDS
from lowtail.store.dataset import part_count
from lowtail.store.members import read_models
from lowtail.store.records import STAGES
from lowtail.store.run_reader import RunReader

TASK = sim.demo(0)
TESTS = Path(__file__).parent


def isolating():
    for options in ("-n", "-rn") if shutil.which("unshare") else ():
        if not subprocess.run(["unshare", options, "true"], capture_output=True).returncode:
            return ["unshare", options]
    pytest.skip("Ray is tested in a network namespace, and `unshare` cannot make one here.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if find_spec("ray") is None:
        pytest.skip("The ray extra is not installed.")
    folder = tmp_path_factory.mktemp("ray")
    pl.DataFrame(TASK.log(0)).write_parquet(folder / "logs.parquet")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}',
        "RAY_worker_niceness": "0",  # or the workers starve on a busy machine
        "RAY_idle_worker_killing_time_threshold_ms": "600000",  # new ones import torch again
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",
    }
    command = [*isolating(), sys.executable, TESTS / "on_ray.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode()
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return json.loads((folder / "seen.json").read_text())


def files(run, stage):
    return RunReader(run).require(stage).files


def test_the_dataset_is_identical(folder, seen):
    assert seen["cores"] == 2
    assert part_count(folder / "ray") > FOLDS
    assert files(folder / "ray", "ingest") == files(folder / "local", "ingest")


def test_the_sums_agree(folder):
    models = (load_file(folder / f"sums/{each}/member-0.safetensors") for each in ("ray", "local"))
    torch.testing.assert_close(*models)


def test_given_one_model_the_later_stages_agree(folder, seen):
    assert seen["later"] == ["ingest", "fit"]
    assert files(folder / "later", "plan") == files(folder / "local", "plan")
    ours, theirs = (RunReader(folder / run).records["evaluate"] for run in ("later", "local"))
    assert set(ours.policies) == {"logged", "rep-lcb", "bc"}
    for name, figures in theirs.policies.items():
        for key, value in figures.items():
            expected = pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
            assert ours.policies[name][key] == expected


def test_the_policy_is_no_worse(folder):
    def regret(run):
        policy = lowtail.load_policy(folder / run)
        returns = TASK.returns(lambda seen, *when: policy.act(pl.DataFrame(seen), *when), 0, 8000)
        return (best - cvar(returns, TASK.tau)) / (best - TASK.logged_cvar())

    best = TASK.best_cvar()
    assert files(folder / "ray", "fit") != files(folder / "local", "fit")  # a team trained it
    assert regret("ray") <= min(regret("local") + 0.05, 0.3)


def test_killing_workers_loses_nothing(folder, seen):
    assert seen["killed"] == ["ray::_perform", "ray::RayTrainWorker"]
    run = RunReader(folder / "ray")
    counted = sum(model.feature_map.tallies.sum() for model in read_models(run.path, None))
    assert counted == (FOLDS - 1) * run.summary["data"]["rows"]
    for stage in STAGES:
        assert [f.path for f in files(run.path, stage)] == [
            f.path for f in files(folder / "local", stage)
        ]


def test_a_job_whose_worker_dies_is_repeated_and_keeps_its_place(folder, seen):
    jobs, workers = zip(*seen["jobs"], strict=True)
    assert (folder / "died").exists()
    assert jobs == tuple(range(12))
    assert len(set(workers)) > 1


def test_the_engine_is_in_no_fingerprint_and_the_local_one_imports_no_ray(seen):
    assert tuple(seen["repeated"]) == STAGES
    assert not seen["imported"]


def test_the_points_of_a_sweep_share_stages(folder, seen):
    shared = list(STAGES[: STAGES.index("baselines")])
    assert seen["sweep"] == [
        ["baseline_updates=20", list(STAGES)],
        ["baseline_updates=5", shared],
        ["baseline_updates=9", shared],
    ]
    run = RunReader(folder / "grid/baseline_updates=9")
    assert run.settings["baseline_updates"] == len(run.require("baselines").curves["bc/loss"]) == 9


def test_a_fault_found_by_a_worker_is_the_same_one_message(seen):
    local, ray = seen["refusals"]
    assert ray == local
    assert ray[0] == 2
    assert ray[1].startswith("Error: The policy short gave 1 actions")
    assert ray[1].count("\n") == 1


def test_nothing_looks_or_listens_beyond_loopback(seen):
    assert seen["unroutable"] == 0
    addresses = {ip_address(each.removeprefix("::ffff:")) for each in seen["listening"]}
    assert addresses
    assert all(address.is_loopback for address in addresses)


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setattr(ray_cluster, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"lowtail\[ray\]"):
        lowtail.run(pl.DataFrame(TASK.log(0, 10)), "run", engine="ray")
    assert not Path("run").exists()
