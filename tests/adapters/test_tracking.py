"""The mirror and the UI, against real SQLite stores and a real MLflow server."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

from lowtail.adapters import ui
from lowtail.adapters.tracking import Tracker
from lowtail.adapters.tracking_store import Receipt, Store
from lowtail.errors import InputError
from lowtail.store.run_folder import RunFolder, StageResult

POLICIES = {
    "logged": {"cvar": 1.0, "mean": 5.0},
    "rep-lcb": {"cvar": 2.0, "mean": None, "verdict": "better"},
}
EVERY_RUN = ["evaluate", "fit", "ingest", "logged", "rep-lcb", "run"]


@pytest.fixture(autouse=True)
def _figures_of_any_record(tmp_path_factory, monkeypatch):
    """The records here are made up, so the side process draws one plain figure for each."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(
        "import sys, types\n"
        "module = sys.modules['lowtail.report.figures'] = types.ModuleType('figures')\n"
        "module.stage_figures = lambda path, stage: {stage: '<svg/>'}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def stages(path, tau=0.1):
    def ingest(folder):
        (folder / "transitions").mkdir()
        (folder / "transitions" / "part-0").write_text("private")
        (folder / "dataset.json").write_text("{}")
        return StageResult(dataset_digest="f" * 64, metrics={"support (50%)": 0.5})

    with RunFolder.open(path, create=True) as run:
        run.execute("ingest", after=[], params={"roles": {"state": ["a"]}}, work=ingest)
        fitted = StageResult(curves={"loss": [3, np.nan, *range(1200)]})
        run.execute("fit", after=["ingest"], params={"seed": 0}, work=lambda _: fitted)
        judged = StageResult(policies=POLICIES)
        run.execute("evaluate", after=["fit"], params={"tau": tau}, work=lambda _: judged)


def mirror(path):
    with Tracker(path) as tracker:
        tracker.sync()
    return tracker


def recorded(uri=None):
    client = MlflowClient(uri or Store.from_environment().uri)
    return client, client.search_runs([client.get_experiment_by_name("lowtail").experiment_id])


def finished(runs):
    return sorted(run.info.run_name for run in runs if run.info.status == "FINISHED")


def test_the_record_is_complete_and_follows_the_folder(monkeypatch):
    stages("run")
    tracker = mirror("run")
    assert tracker.problem is None
    assert "/#/experiments/1/runs?" in tracker.link
    client, runs = recorded()
    assert finished(runs) == EVERY_RUN
    named = {run.info.run_name: run for run in runs}
    ingest, policy = named["ingest"], named["rep-lcb"]
    assert ingest.data.tags["mlflow.parentRunId"] == named["run"].info.run_id
    assert ingest.data.params == {"roles.state": '["a"]', "dataset_digest": "f" * 64}
    assert 0.5 in ingest.data.metrics.values()
    assert [a.path for a in client.list_artifacts(ingest.info.run_id)] == [
        "dataset.json",
        "figures",
    ]
    assert len(client.get_metric_history(named["fit"].info.run_id, "loss")) == 1201
    assert (policy.data.metrics, policy.data.tags["verdict"]) == ({"cvar": 2.0}, "better")
    assert (policy.data.params["tau"], policy.data.params["seed"]) == ("0.1", "0")
    assert policy.inputs.dataset_inputs[0].dataset.digest == "f" * 36
    assert "mlflow.parentRunId" not in policy.data.tags

    with monkeypatch.context() as patch:  # with nothing new, no process is started
        patch.setattr(subprocess, "Popen", None)
        assert mirror("run").link == tracker.link

    client.update_run(named["fit"].info.run_id, "RUNNING")  # as a kill leaves it
    client.delete_run(ingest.info.run_id)
    assert mirror("run").problem is None
    assert finished(recorded()[1]) == EVERY_RUN
    assert len(client.get_metric_history(named["fit"].info.run_id, "loss")) == 1201

    stages("run", tau=0.2)
    mirror("run")
    ours = [run.data for run in recorded()[1] if run.info.run_name == "rep-lcb"]
    assert {d.params["tau"]: d.tags["lowtail.current"] for d in ours} == {
        "0.1": "false",
        "0.2": "true",
    }


def test_runs_can_create_one_store_at_once_and_a_deleted_store_is_refilled(tmp_path, monkeypatch):
    (tmp_path / "50% #1?").mkdir()
    monkeypatch.chdir(tmp_path / "50% #1?")
    stages("a/run"), stages("b/run")
    with Tracker("a/run") as first, Tracker("b/run") as second:
        first.sync(), second.sync()
    count = "SELECT count(*) FROM runs WHERE status = 'FINISHED'"
    assert (first.problem, second.problem, first.store.lookup(count)) == (None, None, ["12"])
    Path("mlflow.db").unlink()
    assert mirror("a/run").store.lookup(count) == ["6"]


def test_a_stage_that_is_repaired_after_the_mirror_met_it_is_recorded_once():
    stages("run")
    Path("run/dataset.json").write_text("{")
    with Tracker("run") as tracker:
        tracker.sync()
        while Receipt.read(Path("run")) is None and tracker.problem is None:
            time.sleep(0.1)
        assert "ingest" not in finished(recorded()[1])
        stages("run")
    client, runs = recorded()
    assert (tracker.problem, finished(runs)) == (None, EVERY_RUN)
    (ingest,) = (run for run in runs if run.info.run_name == "ingest")
    (name,) = ingest.data.metrics.keys() - {"seconds"}
    assert len(client.get_metric_history(ingest.info.run_id, name)) == 1


@pytest.mark.parametrize(("listens", "reason"), [(False, "refused"), (True, "no answer")])
def test_a_dead_server_is_reported_without_its_password(monkeypatch, listens, reason):
    stages("run")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@{address}")
        started = time.monotonic()
        tracker = mirror("run")
    assert time.monotonic() - started < 30  # MLflow's own retries take minutes
    assert f"http://{address}" in tracker.problem
    assert reason in tracker.problem
    assert "hunter2" not in tracker.problem
    assert tracker.link is None


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://ann:s3cr%40t@db/x",
        "https://ann:s3cr@t/x@db/x",
        "mysql://db/x?password=s3cr%40t",
    ],
)
def test_secrets_are_scrubbed(uri):
    store = Store(uri)
    assert store.name.endswith("://db/x")
    assert "s3cr" not in repr(store) + store.scrub(f"at {uri}, 's3cr@t' was wrong")


def test_the_side_process_ends_with_its_parent():
    stages("run")
    code = (
        "import os; from lowtail.adapters.tracking import Tracker; t = Tracker('run'); t.sync(); "
        "print(t._process.pid, flush=True); os._exit(0)"
    )
    pid = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    status, deadline = Path("/proc", pid.strip(), "cmdline"), time.monotonic() + 20

    def running():
        try:
            return bool(status.read_bytes())  # a zombie has no command line
        except OSError:
            return False

    while running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert int(pid) != os.getpid()
    assert not running()


@contextmanager
def served(run):
    code = f"from lowtail.adapters import ui; ui.serve({run!r}, 0, print)"
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE, text=True) as cli:
        try:
            yield cli.stdout.readline().strip()
        finally:
            cli.send_signal(signal.SIGTERM)


def test_the_ui_serves_the_store_takes_a_mirror_and_stops(monkeypatch):
    stages("first"), stages("run")
    mirror("first")
    with served("first") as link:
        base = link.partition("/#")[0]
        assert "/experiments/1/runs" in link
        monkeypatch.setenv("MLFLOW_TRACKING_URI", base.replace("//", "//ann:hunter2@"))
        assert mirror("run").link == link
        assert finished(recorded(base)[1]).count("rep-lcb") == 2
        announced = []
        ui.serve("run", announce=announced.append)
        assert announced == [link]
    assert not any(b"hunter2" in f.read_bytes() for f in Path().rglob("*") if f.is_file())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(base.rpartition(":")[2])))


def test_the_ui_explains_a_missing_store_or_a_busy_port():
    with pytest.raises(InputError, match="no MLflow store"):
        ui.serve(None)
    Path("mlflow.db").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="--port"):
        ui.serve(None, busy.getsockname()[1])
