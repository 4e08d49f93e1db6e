"""From a run to decisions made elsewhere: the command, the bare file, and the served model."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import requests

import bare_onnx
import lowtail
import servers
import worlds
from bare_onnx import Bare
from lowtail import api, sim
from lowtail.adapters.mlflow_model import Logged
from lowtail.api.export import export
from lowtail.errors import InputError, LowtailError

pytestmark = pytest.mark.usefixtures("untracked")
STORED = Path(__file__).parents[1] / "fixtures" / "format-1"
TASK = sim.demo(0)
STATE = {"segment": "cafe", "payment_record": "slipping", "days_late": 9, "usual_orders": 900}
ROW = STATE | {"step": 2, "reward_so_far": 100.0}
QUICK = {"updates": 40, "budgets": 32, "baselines": "none"}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A run that was not evaluated, exported by the command and registered."""
    folder = tmp_path_factory.mktemp("shipped")
    api.ingest(pl.DataFrame(TASK.log(0, 250)), folder / "run", **QUICK)
    api.fit(folder / "run")
    api.plan(folder / "run")
    command = [sys.executable, "-m", "lowtail", "export", "run", "--register", "credit"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return folder / "run", folder / "run" / "export" / "rep-lcb", done


@pytest.fixture(scope="module")
def post(shipped):
    port = servers.free_port()
    options = ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/credit/1",
        *options,
    ]
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{shipped[0].parent}/mlflow.db"}
    with servers.running(command, env=os.environ | store | {"PATH": servers.PATH}) as wait_until:
        wait_until(lambda: requests.get(f"http://127.0.0.1:{port}/ping").ok)
        url = f"http://127.0.0.1:{port}/invocations"
        yield lambda rows: requests.post(url, json={"dataframe_records": rows})


@pytest.fixture
def onnx_only(monkeypatch):
    """Spares an export the seconds that MLflow takes to start."""

    def publish(job):
        job.draft.replace(job.folder / job.draft.name)
        return Logged(None, None)

    monkeypatch.setattr("lowtail.stages.export.publish", publish)


def test_the_live_policy_the_bare_file_and_the_server_agree_over_whole_episodes(shipped, post):
    policy, rng, taken = lowtail.load_policy(shipped[0]), np.random.default_rng(0), []
    command = [sys.executable, bare_onnx.__file__, shipped[1] / "policy.onnx"]

    def actor(columns, step, earned):
        allowed = rng.random((len(earned), 3)) < [0.9, 0.9, 1]
        live = policy.act(pl.DataFrame(columns), step, earned, allowed).tolist()
        rows = pl.DataFrame(columns | {"step": step, "reward_so_far": earned, "allowed": allowed})
        print(json.dumps(rows.to_dict(as_series=False)), file=bare.stdin, flush=True)
        assert json.loads(bare.stdout.readline()) == live
        assert [each["action"] for each in post(rows.to_dicts()).json()["predictions"]] == live
        taken.extend(live)
        return live

    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as bare:
        TASK.returns(actor, episodes=100)
    assert len(taken) > 1000 and len(set(taken)) == 3


def test_the_server_reads_raw_cells_as_the_live_policy_does(shipped, post):
    changes = [{"segment": " cafe "}, {"segment": "N/A"}, {"segment": None}, {"days_late": None}]
    rows = [ROW | {"allowed": ["net 30", "prepay"]} | change for change in changes]
    rows.append(ROW | {"allowed": ["net 30"]})
    frame = pl.DataFrame(rows)
    live = lowtail.load_policy(shipped[0]).decide(frame, 2, 100, frame["allowed"].to_list())
    served = pl.DataFrame(json.loads(post(rows).text, parse_constant=pytest.fail)["predictions"])
    assert served["action"].to_list() == live.actions.tolist()
    assert served["runner_up"].to_list() == live.runner_up.tolist()
    assert served["supported"].to_list() == live.supported.tolist() == [1, 0, 0, 0, 1]
    np.testing.assert_allclose(served["shortfall"], live.shortfall, rtol=1e-4)


BAD = [
    ({"step": 12}, "step must be a whole number from 0 to 11"),
    ({"step": -1}, "step must be a whole number from 0 to 11"),
    ({"reward_so_far": None}, "reward_so_far is empty"),
    ({"days_late": "inf"}, "A state column is infinite"),
    ({"allowed": [False] * 3}, "allows no action"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_the_bare_file_refuses_a_batch_with_one_bad_row(shipped, change, message):
    good = ROW | {"allowed": [True] * 3}
    columns = {name: [good[name], (good | change)[name]] for name in good}
    with pytest.raises(Exception, match=message):
        Bare(shipped[1] / "policy.onnx").decide(columns)


def test_the_bare_file_needs_every_input_but_the_mask(shipped):
    bare = Bare(shipped[1] / "policy.onnx")
    request = bare.request({name: [value] * 2 for name, value in ROW.items()})
    live = lowtail.load_policy(shipped[0]).act([STATE] * 2, 2, 100)
    assert bare.run(request)["action"].tolist() == live.tolist()
    for name in request:
        with pytest.raises(ValueError, match=name):
            bare.run({key: value for key, value in request.items() if key != name})
        with pytest.raises(Exception, match="mismatch"):
            bare.run(request | {name: request[name][:1]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD,
        ({"step": 1.5}, "step must be a whole number"),
        ({"step": None}, "step must be a whole number"),
        ({"days_late": "many"}, "'days_late' must hold numbers"),
        ({"allowed": ["net 7"]}, "allows no action"),
        ({"allowed": [True]}, "true or false for each"),
        *[({name: ...}, f"missing inputs ['{name}']") for name in ("segment", "reward_so_far")],
    ],
)
def test_the_server_refuses_a_bad_request(post, change, message):
    answer = post([{name: value for name, value in (ROW | change).items() if value is not ...}])
    assert answer.status_code == 400
    assert message in answer.json()["message"]


def test_the_model_has_a_signature_and_no_pickle_and_admits_it_was_not_evaluated(shipped):
    _, folder, done = shipped
    assert "models:/credit/1" in done.stdout and "was not evaluated" in done.stderr
    assert {file.suffix for file in folder.iterdir()} == {"", ".onnx", ".py", ".txt", ".yaml"}
    manifest = (folder / "MLmodel").read_text()
    assert "verdict: not evaluated" in manifest and '"name": "segment"' in manifest
    assert "torch" not in (folder / "requirements.txt").read_text()


def test_a_verdict_holds_only_for_the_policy_that_was_judged(onnx_only):
    frame = worlds.log(worlds.GAMBLE, 800, 3).drop("next_obs_0").rename({"obs_0": "shortfall"})
    lowtail.run(frame, "run", tau=0.2, state="shortfall", **QUICK | {"baselines": "risk-neutral"})
    ours, neutral, other = export("run"), export("run", name="risk-neutral"), export("run", tau=0.6)
    assert (ours.verdict, ours.warning) == ("better", None)
    assert neutral.verdict in ("worse", "cannot tell") and neutral.verdict in neutral.warning
    assert other.verdict == "not evaluated"
    for done, options in ((ours, {}), (neutral, {"name": "risk-neutral"}), (other, {"tau": 0.6})):
        metadata = Bare(done.onnx).metadata
        assert metadata["threshold"] == lowtail.load_policy("run", **options).threshold
        assert (metadata["verdict"], metadata["warning"]) == (done.verdict, done.warning)
        assert list(metadata["inputs"]) == ["state.shortfall"]


def test_the_model_takes_dates_flags_and_codes_and_gives_joint_labels(shipped, monkeypatch):
    import mlflow.pyfunc

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shipped[0].parent}/mlflow.db")
    rng, n = np.random.default_rng(0), 1500
    days, flag, code, dose, rush = (rng.integers(k, size=n) for k in (300, 2, 3, 2, 2))
    state = {"day": np.datetime64("2030-01-01") + days, "flag": flag > 0, "code": code}
    reward = (dose == (days > 150)) + 2.0 * (rush == (flag ^ (code == 1))) + rng.random(n)
    logs = {"episode": np.arange(n), "dose": 5 * dose, "rush": rush > 0, "reward": reward}
    api.ingest(pl.DataFrame(state | logs), "run", action="dose,rush", categorical="code", **QUICK)
    api.fit("run")
    api.plan("run")
    rows = pl.DataFrame(state).with_columns(step=0, reward_so_far=0.0)
    live = lowtail.load_policy("run").act(rows)
    model = mlflow.pyfunc.load_model(export("run").path)
    served = model.predict(rows.to_pandas().astype({"code": object}))
    assert served[["action.dose", "action.rush"]].to_numpy().tolist() == live.tolist()
    assert len(set(map(tuple, live))) == 4


def test_a_dead_store_costs_no_file(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hush@127.0.0.1:{servers.free_port()}")
    done = export(STORED, "out")
    assert done.model_uri is None
    assert "repeat the command" in done.tracking_problem and "hush" not in done.tracking_problem
    assert (done.path / "MLmodel").is_file()
    row = {"segment": "grocer", "payment_record": "overdue", "days_late": 37, "usual_orders": 2910}
    columns = {name: [value] for name, value in (row | {"step": 0, "reward_so_far": 0}).items()}
    assert Bare(done.onnx).decide(columns)["action"].tolist() == ["net 30"]


def test_a_full_disk_leaves_the_earlier_export(shipped, monkeypatch):
    def fill(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    out = shutil.copytree(shipped[1], Path("out"))
    before = {file: file.read_bytes() for file in out.iterdir()}
    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(LowtailError, match="No space left"):
        export(shipped[0], out, tau=0.5)
    assert {file: file.read_bytes() for file in out.iterdir()} == before


def test_what_cannot_be_exported_is_refused_before_anything_is_written(shipped, monkeypatch):
    Path("mine").mkdir()
    Path("mine", "requirements.txt").write_text("mine")
    monkeypatch.setattr("lowtail.export.policy.MOST_MEGABYTES", 0)
    for options, message in [
        ({"name": "cql"}, "d3rlpy baseline"),
        ({"name": "logged"}, "current practice"),
        ({"min_mean": 1e9}, "No policy has a planned mean"),
        ({"register": "a.b"}, "Cannot register"),
        ({"out": "mine"}, "not an empty folder"),
        ({}, "fewer --budgets"),
    ]:
        with pytest.raises(InputError, match=message):
            export(shipped[0], **{"out": "out"} | options)
    assert [str(path) for path in Path().rglob("*")] == ["mine", "mine/requirements.txt"]


def test_a_supplied_phi_is_refused():
    api.ingest(worlds.log(worlds.GAMBLE, 20, 2), "run")
    api.fit("run", updates=2, phi=lambda states, action: states.to_numpy() + action)
    with pytest.raises(InputError, match="φ of your own, which ONNX cannot hold"):
        export("run")
