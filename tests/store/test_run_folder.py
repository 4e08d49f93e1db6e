"""Skipping, invalidation, locking, and stages that are whole or absent."""

import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest

from lowtail.errors import InputError, LowtailError
from lowtail.store.run_folder import RunFolder, RunReader, StageResult


def writes(name, text, **result):
    def work(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        return StageResult(**result)

    return work


def pipeline(path, logs="a", rank=1):
    """Three chained stages. Gives whether each was skipped."""
    stages = [
        ("ingest", [], {"logs": logs}, writes("rows/0.txt", logs.lower(), dataset_digest="d")),
        ("fit", ["ingest"], {"rank": rank}, writes(f"model/{rank}", logs, summary={"rank": rank})),
        ("report", ["fit"], {}, writes("report.html", f"{logs}{rank}", summary={"of": logs})),
    ]
    with RunFolder.open(path, create=True) as run:
        return [run.execute(s, after=a, params=p, work=w)[1] for s, a, p, w in stages]


def contents(path):
    """What a user sees in a run folder, less the timings."""
    files = {
        file.relative_to(path).as_posix(): file.read_text()
        for file in path.rglob("*")
        if file.is_file() and file.relative_to(path).parts[0] not in ("stages", ".lowtail")
    }
    return files | {"summary.json": json.loads(files["summary.json"]) | {"seconds": None}}


@pytest.fixture
def path(tmp_path):
    pipeline(tmp_path / "run")
    return tmp_path / "run"


def test_only_stages_whose_inputs_changed_run_again(path):
    assert pipeline(path) == [True, True, True]
    assert pipeline(path, logs="A") == [False, True, True]  # other params, the same output
    assert pipeline(path, logs="A", rank=2) == [True, False, False]
    assert [file.name for file in (path / "model").iterdir()] == ["2"]
    assert RunReader(path).require("report").dataset_digest == "d"


def test_a_new_version_runs_every_stage(path, monkeypatch):
    monkeypatch.setattr("lowtail.store.run_folder.version", lambda _: "99")
    assert pipeline(path) == [False, False, False]


def test_stale_stages_are_dropped_with_their_files_and_figures(path):
    with RunFolder.open(path) as run:
        run.execute("ingest", after=[], params={}, work=writes("other.txt", "b"))
    assert contents(path) == {"other.txt": "b", "summary.json": {"format": 1, "seconds": None}}
    with pytest.raises(InputError, match="lowtail fit "):
        RunReader(path).require("fit")


def test_drop_takes_the_dependants_too(path):
    with RunFolder.open(path) as run:
        run.drop("fit")
    assert set(contents(path)) == {"rows/0.txt", "summary.json"}


@pytest.mark.parametrize("name", ["model/1", "stages/fit.json"])
def test_damage_is_named_and_then_repaired(path, name):
    before = contents(path)
    (path / name).write_text("z")
    with pytest.raises(InputError, match="lowtail fit "):
        RunReader(path).require("fit")
    assert pipeline(path)[:2] == [True, False]
    assert contents(path) == before


def test_the_summary_is_merged_and_strict(tmp_path):
    first = {"policies": {"p": {"c": np.inf, "n": np.int64(3)}}}
    second = {"policies": {"p": {"curve": np.array([1.5, np.nan])}}}
    with RunFolder.open(tmp_path, create=True) as run:
        run.execute("plan", after=[], params={}, work=lambda _: StageResult(summary=first))
        result = StageResult(summary=second, curves={"loss": [1, np.nan]}, metrics={"c": np.inf})
        run.execute("evaluate", after=["plan"], params={}, work=lambda _: result)
        run.save_settings({"state": ("größe",)})
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["policies"] == {"p": {"c": None, "n": 3, "curve": [1.5, None]}}
    assert list(summary["seconds"]) == ["plan", "evaluate"]
    reader = RunReader(tmp_path)
    assert reader.settings == {"state": ["größe"]}
    assert reader.require("evaluate").outputs == run.records["evaluate"].outputs


def test_a_missing_earlier_stage_names_the_command(tmp_path):
    with RunFolder.open(tmp_path, True) as run, pytest.raises(InputError, match="ingest LOGS"):
        run.execute("fit", after=["ingest"], params={}, work=writes("x", ""))


def test_a_stage_cannot_overwrite_another(path):
    before = contents(path)
    with RunFolder.open(path) as run, pytest.raises(ValueError, match="model"):
        run.execute("plan", after=["fit"], params={}, work=writes("model/x", ""))
    assert contents(path) == before


def test_foreign_newer_and_missing_folders_are_refused(path, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    (path / ".lowtail" / "run.json").write_text('{"format": 3}')
    for folder, create, message in [
        (tmp_path / "mine", True, "not empty"),
        (tmp_path / "mine" / "notes.txt", True, "not a lowtail run"),
        (tmp_path / "absent", False, "not a lowtail run"),
        (path, True, "Upgrade"),
    ]:
        with pytest.raises(InputError, match=message), RunFolder.open(folder, create):
            pass
    assert [file.name for file in (tmp_path / "mine").iterdir()] == ["notes.txt"]
    assert not (tmp_path / "absent").exists()


def test_a_record_cannot_point_outside_the_folder(path):
    (path.parent / "mine.txt").write_text("keep")
    record = path / "stages" / "report.json"
    record.write_text(record.read_text().replace("report.html", "../mine.txt"))
    pipeline(path, rank=2)
    assert (path.parent / "mine.txt").read_text() == "keep"


def test_a_second_writer_is_refused_but_a_reader_is_not(path):
    with RunFolder.open(path):
        with pytest.raises(InputError, match="Another lowtail"):
            pipeline(path, rank=2)
        assert RunReader(path).require("fit").params == {"rank": 1}
    assert pipeline(path) == [True, True, True]


@pytest.mark.parametrize("writes_before_full", range(3))
def test_a_full_disk_keeps_the_earlier_results(path, monkeypatch, writes_before_full):
    before, calls = contents(path), itertools.count()

    def fsync(_):
        if next(calls) >= writes_before_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    with RunFolder.open(path) as run, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(LowtailError, match="No space left"):
            run.execute("fit", after=["ingest"], params={}, work=writes("model/new", ""))
    assert contents(path) == before
    assert pipeline(path) == [True, True, True]


def killed_at(moment, action):
    """Run `action` in a child that dies at its n-th change to the disk. Gives whether it did."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    calls, status = itertools.count(), 1

    def mortal(call):
        return lambda *a, **k: os._exit(9) if next(calls) == moment else call(*a, **k)

    try:
        for name in ("replace", "unlink", "rmdir", "mkdir"):
            setattr(os, name, mortal(getattr(os, name)))
        action()
        status = 0
    finally:
        os._exit(status)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("fresh", [True, False])
def test_a_kill_at_any_moment_resumes_to_the_same_result(path, tmp_path, fresh):
    pipeline(tmp_path / "expected", "b", 2)
    for moment in itertools.count():
        copy = tmp_path / str(moment)
        if not fresh:
            shutil.copytree(path, copy)
        if not killed_at(moment, lambda copy=copy: pipeline(copy, "b", 2)):
            break
        if not fresh:
            reader = RunReader(copy)
            assert not any(reader.damaged_file(stage) for stage in reader.records)
            if "report" in reader.records:
                assert reader.summary["of"] == (copy / "rows" / "0.txt").read_text()
        pipeline(copy, "b", 2)
        assert contents(copy) == contents(tmp_path / "expected")
    assert moment > 20
