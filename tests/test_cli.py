"""The command, as a user runs it."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import worlds
from lowtail import api
from lowtail.store.records import STAGES

COMMAND = [sys.executable, "-m", "lowtail"]
RUN = ["run", "logs.csv", "--updates", "60", "--baselines", "none"]


def lowtail(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)


def figures(folder):
    return json.loads(Path(folder, "summary.json").read_text()) | {"seconds": None}


@pytest.fixture(autouse=True)
def logs(_own_directory):
    frame = worlds.log(worlds.GAMBLE, 400, 3).drop("next_obs_0")
    frame.rename({"obs_0": "[bold]stock"}).write_csv("logs.csv")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(stage in done.stdout for stage in STAGES)
    assert not re.search(r"\| +(torch|polars|numpy|mlflow)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["run", "absent.csv"], "absent.csv"),
        (["run", "logs.csv", "--tau", "2"], "tau"),
        (["run", "logs.csv", "--reward", "profit"], "profit"),
        (["run", "logs.csv", "--baselines", "dqn"], "dqn"),
        (["run", "logs.csv", "--phi", "nowhere:phi"], "nowhere"),
        (["run", "logs.csv", "--out", "."], "not empty"),
        (["plan", "nowhere"], "nowhere"),
    ],
)
def test_a_fault_in_the_input_is_one_message(arguments, named):
    done = lowtail(*arguments)
    assert done.returncode == 2
    assert named in done.stderr
    assert "Traceback" not in done.stderr


def test_a_run_is_in_mlflow_and_survives_a_kill():
    from mlflow import MlflowClient

    whole = lowtail(*RUN)
    assert whole.returncode == 0, whole.stderr
    assert "[bold]stock" in whole.stdout
    assert "lowtail ui runs/logs" in whole.stdout
    client = MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("lowtail").experiment_id])
    by_name = {run.info.run_name: run for run in runs}
    assert {by_name[stage].data.tags["mlflow.parentRunId"] for stage in STAGES} == {
        by_name["logs"].info.run_id
    }
    ours = next(run for name, run in by_name.items() if "rep-lcb" in name)
    assert (
        ours.data.metrics["cvar"] == figures("runs/logs")["policies"]["rep-lcb"]["cvar"]["estimate"]
    )

    with subprocess.Popen(
        [*COMMAND, *RUN, "--out", "killed"], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not Path("killed/stages/fit.json").exists():
            time.sleep(0.005)
        process.kill()
    assert lowtail(*RUN, "--out", "killed").returncode == 0
    assert figures("killed") == figures("runs/logs")

    Path("today.csv").write_text("[bold]stock,step,reward_so_far\n1,2,3.5\n")
    header, row = lowtail("act", "killed", "today.csv").stdout.splitlines()
    assert dict(zip(header.split(","), row.split(","), strict=True))["recommended_action"] in "01"


def test_init_writes_settings_that_ingest_accepts_and_never_overwrites():
    assert lowtail("init", "logs.csv").returncode == 0
    assert lowtail("init", "logs.csv").returncode == 2
    done = lowtail("ingest", "logs.csv", "--config", "lowtail.toml")
    assert "Next: lowtail fit runs/logs" in done.stdout
    assert figures("runs/logs")["data"]["episodes"] == 400


def test_the_example_settings_suit_the_example_logs(untracked):
    root = Path(__file__).parents[1]
    config = root / "conf" / "trade_credit.toml"
    summary = api.ingest(root / "data" / "trade_credit.csv", config=config).summary
    assert summary["data"]["actions"] == ["net 30", "net 90", "prepay"]
    assert json.loads(Path("runs/trade_credit/settings.json").read_text())["tau"] == 0.2
