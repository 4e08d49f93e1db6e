"""The command meets each kind of failure, says so, and a rerun ends as if nothing had happened."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import requests

import servers
import worlds
from lowtail.adapters.tracking_store import Store, experiment_name
from lowtail.errors import InputError
from lowtail.store.run_reader import RunReader

resource = pytest.importorskip("resource", reason="needs POSIX signals and limits")

RUN = ["run", "logs.csv", "--out", "run", "--updates", "20", "--baselines", "unpenalised"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
PAUSING = """
import os, signal, sys
from lowtail.cli import main

def pause(event, paths, record=sys.argv.pop(1)):
    if event == "os.rename" and os.fspath(paths[1]).endswith(record):
        os.kill(os.getpid(), signal.SIGSTOP)

sys.addaudithook(pause)
main()
"""
"""The command, which stops when a stage's files are in place and its record is not."""


class Outcome(NamedTuple):
    """What a run leaves behind, less its timings."""

    summary: dict
    files: dict
    tracked: list


def outcome(folder=Path()):
    from mlflow import MlflowClient

    client = MlflowClient(Store.at(folder / "mlflow.db").uri)
    runs = client.search_runs([client.get_experiment_by_name(experiment_name()).experiment_id])
    run = RunReader(folder / "run")
    return Outcome(
        json.loads((run.path / "summary.json").read_text()) | {"seconds": None},
        contents(run.path),
        sorted((tracked(client, each, folder) for each in runs), key=lambda each: each[0]),
    )


def tracked(client, run, folder):
    """One MLflow run, with every point of its curves and its artifacts as the store holds them."""
    info, data = run.info, run.data
    curves = {
        name: sorted((m.step, m.value) for m in client.get_metric_history(info.run_id, name))
        for name in data.metrics.keys() - {"seconds"}
    }
    artifacts = [contents(each) for each in folder.glob(f"mlartifacts/**/{info.run_id}/artifacts")]
    facts = info.status, data.tags["lowtail.current"], len(run.inputs.dataset_inputs)
    return info.run_name, facts, data.params, curves, artifacts


def contents(folder):
    """Every file. Only the names count of those that hold times or the folder's identity."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    varying = {".lowtail", "stages", "summary.json", "report.html"}
    return {name: name.parts[0] in varying or (folder / name).read_bytes() for name in names}


def lowtail(*arguments, **options):
    done = subprocess.run([sys.executable, "-m", "lowtail", *arguments], **PIPES, **options)
    assert "Traceback" not in done.stderr
    return done


@contextmanager
def paused_in(stage):
    command = [sys.executable, "-c", PAUSING, f"stages/{stage}.json", *RUN]
    with subprocess.Popen(command, **PIPES) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    worlds.log(worlds.GAMBLE, 200, 3).write_csv(folder / "logs.csv")
    assert lowtail(*RUN, cwd=folder).stderr == ""
    expected = outcome(folder)
    assert {facts[:2] for _, facts, *_ in expected.tracked} == {("FINISHED", "true")}
    assert {"run", "ingest", "report", "rep-lcb"} <= {name for name, *_ in expected.tracked}
    return folder, expected


@pytest.fixture
def recovers(undisturbed, monkeypatch):
    """Lays out the logs and a store. Gives a check that one rerun leaves the undisturbed result."""
    folder, expected = undisturbed
    for name in ("logs.csv", "mlflow.db"):  # a store takes seconds to create
        shutil.copy(folder / name, name)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "disturbed")

    def check():
        done = lowtail(*RUN)
        assert (done.returncode, done.stderr) == (0, "")
        assert outcome() == expected
        return done.stdout

    return check


def test_a_kill_in_each_stage(undisturbed, recovers):
    stages = list(RunReader(undisturbed[0] / "run").records)
    for finished, stage in enumerate(stages):
        with paused_in(stage) as process:
            process.kill()
        assert list(RunReader("run").records) == stages[:finished]
        with pytest.raises(InputError, match=f"no finished {stage} stage. Run: lowtail {stage}"):
            RunReader("run").require(stage)
    assert recovers().count("up to date") == len(stages) - 1 >= 6


def test_a_full_disk(undisturbed, recovers, monkeypatch):
    """A limit on the size of files refuses writes as a full disk does, and needs no privilege."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # or Python would cache half a module
    records = RunReader(undisturbed[0] / "run").records
    for stage in ("ingest", "fit"):
        limit = (max(file.size for file in records[stage].files) - 1,) * 2
        done = lowtail(
            *RUN, preexec_fn=lambda n=limit: resource.setrlimit(resource.RLIMIT_FSIZE, n)
        )
        assert done.returncode == 1
        assert f"The {stage} stage could not finish" in done.stderr
        assert "File too large" in done.stderr and "run the command again" in done.stderr
    assert recovers().count("up to date") == 1


def test_truncated_artifacts(undisturbed, recovers):
    """In a copy that MLflow has not seen, so that the mirror too meets the damage."""
    shutil.copytree(undisturbed[0] / "run", "run")
    model = "model/member-0.safetensors"
    for name in (model, "report.html", "summary.json", "stages/coverage.json"):
        os.truncate(f"run/{name}", Path("run", name).stat().st_size // 2)
    done = lowtail("act", "run", "logs.csv")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{model} is missing or damaged. To write it again, run: lowtail fit run" in done.stderr
    recovers()


@contextmanager
def tracking_server(port):
    options = [f"--port={port}", "--backend-store-uri=sqlite:///mlflow.db", "--workers=1"]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", *options]
    env = os.environ | {"PATH": servers.PATH, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with servers.running(command, env=env) as wait_until:
        wait_until(lambda: requests.get(f"http://127.0.0.1:{port}/health").ok)
        yield wait_until


def test_a_tracking_server_that_dies_mid_run(recovers, monkeypatch):
    port, store = servers.free_port(), Store.at(Path("mlflow.db"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    with ExitStack() as server:
        wait_until = server.enter_context(tracking_server(port))
        with paused_in("plan") as process:
            wait_until(lambda: len(store.lookup("SELECT name FROM runs WHERE name = 'fit'")) == 2)
            server.close()
            process.send_signal(signal.SIGCONT)
            _, said = process.communicate()
    assert process.returncode == 0
    assert said.count(f"MLflow at http://127.0.0.1:{port} was not brought up to date") == 1
    assert "repeat the command" in said and "Traceback" not in said
    with tracking_server(port):
        assert recovers().count("up to date") == len(RunReader("run").records)
