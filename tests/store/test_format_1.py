"""A run folder of format 1, which every later version must open. Never write it again."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import lowtail
from lowtail import api
from lowtail.store.dataset import read_transitions
from lowtail.store.records import STAGES
from lowtail.store.run_reader import RunReader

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
    assert len(read_transitions(STORED)) == 448


def test_the_policy_decides_as_it_did():
    decisions = lowtail.load_policy(STORED).decide(ROWS, step=[0, 1], reward_so_far=0)
    assert decisions.actions.tolist() == ["net 30", "net 30"]
    assert decisions.shortfall == pytest.approx([472.145, 234.193], abs=0.2)


def test_its_models_can_be_planned_on_and_judged_again(untracked):
    shutil.copytree(STORED, "run")
    api.plan("run", tau=0.5)
    assert api.evaluate("run").summary["policies"]["rep-lcb"]["valid"]
