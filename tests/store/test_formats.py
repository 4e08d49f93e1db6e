"""Runs and an exploration of each format, which later versions must open. Never rewrite them."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import lowtail
from lowtail import api
from lowtail.sim.lock import combination_lock
from lowtail.store.dataset import read_part
from lowtail.store.records import STAGES
from lowtail.store.run_reader import RunReader, read_marker

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"
ROWS = pl.DataFrame(
    {
        "segment": ["grocer", "grocer"],
        "payment_record": ["overdue", "slipping"],
        "days_late": [37, 16],
        "usual_orders": [2910.0, 3850.0],
    }
)


def test_every_stage_and_row_is_there():
    run = RunReader(STORED)
    assert [run.require(stage).stage for stage in STAGES] == list(STAGES)
    assert len(read_part(STORED, 0)) == 448


def test_the_policy_decides_as_it_did():
    decisions = lowtail.load_policy(STORED).decide(ROWS, step=[0, 1], reward_so_far=0)
    assert decisions.actions.tolist() == ["net 30", "net 30"]
    assert decisions.shortfall == pytest.approx([472.145, 234.193], abs=0.2)


def test_its_models_can_be_planned_on_and_judged_again(untracked):
    shutil.copytree(STORED, "run")
    api.plan("run", tau=0.5)
    assert api.evaluate("run").summary["policies"]["rep-lcb"]["valid"]
    before, after = read_marker(STORED), read_marker(Path("run"))
    assert (before.format, after.format, after.id) == (1, 2, before.id)


@pytest.mark.parametrize(
    ("family", "shortfalls"), [("block", [1.5606, 2.1420]), ("smooth", [1.1305, 1.3670])]
)
def test_format_2_decides_as_it_did_and_can_be_planned_again(untracked, family, shortfalls):
    stored, rows = STORED.with_name("format-2") / family, pl.DataFrame({"level": [-1.0, 1.5]})
    run = RunReader(stored)
    assert [run.require(stage).stage for stage in STAGES] == list(STAGES)
    decisions = lowtail.load_policy(stored).decide(rows, [0, 2], 0)
    assert decisions.shortfall == pytest.approx(shortfalls, abs=1e-3)
    shutil.copytree(stored, "run")
    api.plan("run", tau=0.5)
    assert api.evaluate("run").summary["policies"]["rep-lcb"]["valid"]


def test_an_exploration_acts_and_goes_on(untracked):
    shutil.copytree(STORED.with_name("exploration-1"), "x")
    policy = lowtail.load_policy("x")
    played = combination_lock(0, 2, 2).returns(lambda seen, *rest: policy.act(seen, *rest), 0, 200)
    assert played.mean() > 0.9
    settings = {"env_options": {"horizon": 2, "actions": 2}, "tau": 1, "budgets": 8}
    more = lowtail.explore("lowtail/CombinationLock-v0", "x", episodes=70, target=None, **settings)
    assert [done.episodes for done in more.rounds] == [15, 50, 60, 70]
