"""Work that is cut into pieces, for the cache or for the cores, gives what it gives whole."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowtail
import worlds
from lowtail.core import model
from lowtail.stages import serving

pytestmark = pytest.mark.usefixtures("untracked")
LOG = worlds.log(worlds.GAMBLE, 600, 3)
LOG = LOG.with_columns(pl.col("reward") + np.random.default_rng(0).normal(0, 0.3, len(LOG)))
SETTINGS = {"baselines": "none", "updates": 40, "tau": 0.2}


@given(st.integers(0, 3000), st.integers(0, 10**6))
def test_pieces_hold_every_row_once(count, width):
    runs = [range(count)[each] for each in model.pieces(count, width)]
    assert [row for run in runs for row in run] == list(range(count))
    assert all(runs) or runs == [range(0)]
    assert max(map(len, runs)) * width <= model.NUMBERS_A_PIECE + width


@pytest.mark.parametrize("family", ["block", "smooth"])
def test_plans_and_estimates_do_not_depend_on_the_pieces(family, monkeypatch):
    def figures(out):
        found = lowtail.run(LOG, out, model_class=family, **SETTINGS).summary["policies"]["rep-lcb"]
        return [found["planned_cvar"], *found["cvar"].values(), *found["mean"].values()]

    whole = figures("whole")
    monkeypatch.setattr(model, "NUMBERS_A_PIECE", 1)
    assert figures("cut") == pytest.approx(whole, abs=1e-3)


def test_a_batch_that_is_shared_among_cores_keeps_its_order(monkeypatch):
    policy, rng = (
        lowtail.load_policy(lowtail.run(LOG, "run", **SETTINGS).path),
        np.random.default_rng(1),
    )
    asked = rng.integers(2, size=(200, 1)), rng.integers(3, size=200), rng.normal(0, 5, 200)
    whole = policy.decide(*asked)
    monkeypatch.setattr(serving, "PAIRS_A_JOB", 30)
    shared = policy.decide(*asked)
    assert shared.actions.tolist() == whole.actions.tolist() != shared.actions[::-1].tolist()
    np.testing.assert_allclose(shared.shortfall, whole.shortfall, atol=1e-5)
