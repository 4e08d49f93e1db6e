"""The Python calls on one run: skipping, other thresholds, later logs, sweeps and serving."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import lowtail
import worlds
from lowtail import InputError, api
from lowtail.api import table
from lowtail.store.records import STAGES

pytestmark = pytest.mark.usefixtures("untracked")
LABELS = pl.col("action").replace_strict({0: "=safe", 1: "bold"})
LOG = worlds.log(worlds.GAMBLE, 800, 3).with_columns(LABELS)
SETTINGS = {"baselines": "risk-neutral,unpenalised", "updates": 60, "tau": 0.2}


@pytest.fixture(scope="module")
def original(untracked, tmp_path_factory):
    return lowtail.run(LOG, tmp_path_factory.mktemp("original") / "run", **SETTINGS)


@pytest.fixture
def run(original):
    return Path(shutil.copytree(original.path, "run"))


@pytest.fixture(scope="module")
def policy(original):
    return lowtail.load_policy(original.path)


def figures(result):
    return {key: value for key, value in result.summary.items() if key != "seconds"}


def test_only_the_stages_that_a_change_reaches_are_run(run):
    assert lowtail.run(LOG, run, **SETTINGS).skipped == STAGES
    assert lowtail.run(LOG, run, **SETTINGS | {"tau": 0.5}).skipped == STAGES[:2]
    assert lowtail.run(LOG, run, **SETTINGS | {"seed": 1}).skipped == STAGES[:1]
    assert lowtail.run(LOG.head(-3), run, **SETTINGS | {"seed": 1}).skipped == ()


def test_stages_run_one_by_one_give_the_same_numbers(original):
    api.ingest(LOG, "apart", **SETTINGS)
    with pytest.raises(InputError, match="lowtail fit apart"):
        api.plan("apart")
    for stage in STAGES[1:]:
        result = getattr(api, stage)("apart")
    assert figures(result) == figures(original)


def test_a_new_plan_drops_the_verdict_on_the_old_one(run):
    summary = api.plan(run, tau=0.9).summary
    assert "recommended" not in summary
    assert not (run / "report.html").exists()


def test_keywords_win_over_the_settings_file(run):
    Path("my.toml").write_text("tau = 0.4\nalpha = 0.5\n")
    api.plan(run, config="my.toml", tau=0.3)
    settings = lowtail.store.run_reader.RunReader(run).settings
    assert (settings["tau"], settings["alpha"], settings["updates"]) == (0.3, 0.5, 60)
    with pytest.raises(InputError, match="Did you mean tau"):
        api.plan(run, taau=0.3)


def test_every_point_of_the_frontier_loads_without_refitting(original):
    frontier = original.summary["frontier"]
    for point in frontier[::4]:
        assert lowtail.load_policy(original.path, tau=point["tau"]).threshold == point["threshold"]
    assert frontier[0]["planned_mean"] < frontier[-1]["planned_mean"]


def test_min_mean_keeps_the_mean_or_says_that_nothing_can(run, original):
    safest, boldest = original.summary["policies"]["rep-lcb"], original.summary["frontier"][-1]
    wanted = (safest["planned_mean"] + boldest["planned_mean"]) / 2
    planned = api.plan(run, min_mean=wanted).summary["policies"]["rep-lcb"]
    assert planned["planned_mean"] >= wanted
    assert planned["planned_cvar"] < safest["planned_cvar"]
    with pytest.raises(InputError, match="No policy has a planned mean of 99"):
        api.plan(run, min_mean=99)


def test_later_logs_show_that_the_world_has_changed(run, original):
    later = worlds.log(worlds.GAMBLE, 3000, 3, seed=7).with_columns(LABELS)
    before = original.summary["policies"]["rep-lcb"]["cvar"]
    same = api.evaluate_on(run, later)
    assert before["low"] < same["policies"]["rep-lcb"]["cvar"]["estimate"] < before["high"]
    taxed = later.with_columns(pl.col("reward") - 4 * (pl.col("action") == "=safe"))
    assert api.evaluate_on(run, taxed)["policies"]["rep-lcb"]["mean"]["high"] < -3
    assert lowtail.run(LOG, run, **SETTINGS).skipped == STAGES
    with pytest.raises(InputError, match="learned from"):
        api.evaluate_on(run, LOG)


def test_a_sweep_fits_once_for_each_seed(original):
    results = lowtail.sweep(LOG, {"tau": [0.5, 0.2], "seed": [0, 1]}, "grid", **SETTINGS)
    assert [result.skipped for result in results] == [(), STAGES[:2], STAGES[:1], STAGES[:2]]
    assert figures(results[1]) == figures(original)


@pytest.mark.parametrize(
    ("step", "so_far", "message"),
    [
        (None, 0, "step is needed"),
        (0, None, "reward_so_far is needed"),
        (3, 0, "from 0 to 2"),
        (0.5, 0, "whole number"),
        ([0, 1, 2], 0, "each of the 2 rows"),
        (0, [0, np.nan], "row 1"),
    ],
)
def test_a_decision_assumes_nothing(policy, step, so_far, message):
    with pytest.raises(InputError, match=message):
        policy.act([[0], [1]], step, so_far)


def test_batches_of_any_size_agree(policy):
    rng = np.random.default_rng(0)
    asked = rng.integers(0, 2, (60_000, 1)), rng.integers(0, 3, 60_000), rng.integers(-9, 9, 60_000)
    actions = policy.act(*asked)
    assert set(actions) == {"=safe", "bold"}
    assert [policy.act(*(x[[i]] for x in asked))[0] for i in range(30)] == actions[:30].tolist()
    assert policy.act(np.zeros((0, 1)), 0, 0).shape == (0,)


def test_a_table_of_episodes_gets_the_live_episodes_actions(original, policy):
    rows = LOG.filter(pl.col("episode") < 20)
    live = []
    for row in rows.iter_rows(named=True):
        if row["step"] == 0:
            episode = policy.episode()
        live.append(episode.act(row))
        episode.record(row["reward"], row["action"])
    scored = table.act(original.path, rows)
    assert scored["recommended_action"].to_list() == live
    assert ",=safe" not in table.as_csv(scored)
    assert ",'=safe" in table.as_csv(scored)


def test_an_unknown_policy_lists_the_known_ones(original):
    with pytest.raises(InputError, match="rep-lcb, risk-neutral, unpenalised"):
        lowtail.load_policy(original.path, "cql")
