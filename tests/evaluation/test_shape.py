"""A model that misses lasting differences between episodes must not promise to remove the tail."""

import numpy as np
import polars as pl
import pytest

import lowtail
from lowtail.evaluation.assess import Assessment
from lowtail.evaluation.figures import Figure
from lowtail.evaluation.shape import ShapeCheck


def assessed(returns):
    values, counts = np.unique(returns, return_counts=True)
    figure = Figure(float(np.sort(returns)[: len(returns) // 10].mean()), np.zeros(2))
    return Assessment(figure, figure, values, counts / len(returns), 0.0, len(returns))


def test_mapping_gives_back_practice_and_keeps_a_real_gain():
    rng = np.random.default_rng(0)
    seen, model = rng.normal(0, 3, 20_000), rng.normal(0, 1, 20_000)
    check = ShapeCheck(assessed(model), assessed(seen), 0.01)
    assert not check.passed
    for gain in (0.0, 0.5):
        fixed = check.corrected(assessed(model + gain), 0.1)
        assert fixed.value_at_risk(0.1).estimate == pytest.approx(3 * (gain - 1.2816), abs=0.15)
        assert fixed.cvar.interval().low == pytest.approx(3 * (gain - 1.755), abs=0.15)
    sound = ShapeCheck(assessed(rng.normal(0, 3, 20_000)), assessed(seen), 0.01)
    policy = assessed(model)
    assert sound.corrected(policy, 0.1) is policy


def test_hidden_kinds_of_episode_keep_their_worst_outcome(untracked):
    rng, episodes, steps = np.random.default_rng(0), 1000, 8
    lucky = np.repeat(rng.random(episodes) < 0.6, steps)
    rows = pl.DataFrame(
        {
            "episode": np.repeat(np.arange(episodes), steps),
            "step": np.tile(np.arange(steps), episodes),
            "obs_0": rng.integers(2, size=len(lucky)),
            "action": rng.integers(2, size=len(lucky)),
            "reward": 1.0 * (lucky & (rng.random(len(lucky)) < 0.5)),
        }
    )
    summary = lowtail.run(rows, "run", tau=0.1, updates=60, baselines="none").summary
    assert not summary["evaluation"]["self_check"]["shape"]["passed"]
    ours = summary["policies"]["rep-lcb"]
    assert ours["worst_outcome_chance"] == pytest.approx(0.4, abs=0.08)
    assert (ours["var"]["estimate"], ours["verdict"]) == (0, "cannot tell")
