"""Logs in many parts give what one part gives."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import add

import numpy as np
import polars as pl
import pytest
import torch

import lowtail
import worlds
from lowtail.core.parts import Parts
from lowtail.core.team import Team
from lowtail.ingest import buckets
from lowtail.model import fitted
from lowtail.model.fit import Recipe, fit, learn, sums_of
from lowtail.stages import context
from lowtail.store.dataset import part_count

pytestmark = pytest.mark.usefixtures("untracked")


@pytest.mark.parametrize("family", ["block", "smooth"])
def test_sums_over_parts_give_the_model_of_all_rows(family):
    frame = worlds.log(worlds.GAMBLE, 600, 3)
    frame = frame.with_columns(pl.col("reward") + np.random.default_rng(0).normal(size=len(frame)))
    data, objective = worlds.transitions(frame)
    whole = fit(Parts(data), Recipe(objective, family=family, updates=30), np.random.default_rng(0))
    sums = [sums_of(whole.draft, data.take(data.episodes % 5 == part)) for part in range(5)]
    added, expected = whole.draft.finish(reduce(add, sums)), whole.model
    for name in ("successors", "rewards", "dense", "offsets", "indices", "shares"):
        mine, theirs = getattr(added.outcomes, name), getattr(expected.outcomes, name)
        torch.testing.assert_close(mine, theirs, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(added.feature_map.tallies, expected.feature_map.tallies)
    assert not torch.equal(reduce(add, sums[1:]).tallies.float(), expected.feature_map.tallies)


def test_batches_come_from_as_many_parts_as_they_fill():
    logs = Parts([0] * 10, 9, lambda index: [index] * 10)
    assert [part[0] for part in logs.for_updates(7, 4)] == [0, 0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("count", "expected"), [(5, [{0, 2, 4}, {1, 3}]), (1, [{0}, {0}])])
def test_workers_share_out_the_parts(count, expected):
    logs = Parts([0] * 10, count, lambda index: [index] * 10)
    assert [{part[0] for part in logs.for_updates(30, 4, rank, 2)} for rank in (0, 1)] == expected


def test_a_team_draws_different_batches_and_ends_with_one_network():
    data, objective = worlds.transitions(worlds.log(worlds.GAMBLE, 300, 3))
    offered, everyone = {}, threading.Barrier(2, timeout=60)

    def average(rank, gradients):
        offered[rank] = gradients
        everyone.wait()
        means = [(a + b) / 2 for a, b in zip(offered[0], offered[1], strict=True)]
        everyone.wait()
        return means

    def work(rank):
        recipe = Recipe(objective, updates=10, team=Team(rank, 2, partial(average, rank)))
        return learn(Parts(data), recipe, np.random.default_rng(0))

    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(work, (0, 1)))
    assert both[0].losses != both[1].losses
    weights = (each.representations[0].network.weights for each in both)
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_full_cache_of_tables_changes_nothing(monkeypatch):
    frame = worlds.log(worlds.GAMBLE, 1500, 4)
    data, objective = worlds.transitions(frame.with_columns(pl.col("reward") + 9 * pl.col("step")))
    found = fit(Parts(data), Recipe(objective, updates=20), np.random.default_rng(0))
    roomy, cramped, steps = found.model, found.model, [0, 1, 2, 3, 3, 2, 1, 0]
    expected = [vars(roomy.low_rank.at(step)[0]) for step in steps]
    assert not roomy.stationary
    monkeypatch.setattr(fitted, "CACHED_FEATURES", 2 * cramped._table_size)
    tables = [vars(cramped.low_rank.at(step)[0]) for step in steps]
    torch.testing.assert_close(tables, expected, atol=0, rtol=0)
    assert list(cramped._tables) == [0, 1]
    cramped.rest()
    assert not cramped._tables


def test_a_run_on_many_parts_counts_every_row(monkeypatch):
    frame = worlds.log(worlds.GAMBLE, 6000, 3).with_columns(safe=0)
    settings = {"tau": 0.3, "updates": 60, "baselines": "none", "compare": "safe"}
    one = lowtail.run(frame, "one", **settings)
    monkeypatch.setattr(buckets, "PART_ROWS", 2000)
    monkeypatch.setattr(context, "MOST_GROUPS", 1000)
    many = lowtail.run(frame, "many", **settings)
    assert part_count(many.path) > 2 * context.FOLDS - 1

    def rows(result):
        return [each["rows"] for each in result.summary["coverage"]["actions"]]

    assert rows(many) == rows(one)
    tallies = [m.feature_map.tallies.sum() for m in context.read_models(many.path, None)]
    assert sum(tallies) == (context.FOLDS - 1) * len(frame)
    for name, slack in (("logged", 1e-9), ("rep-lcb", 0.1), ("safe", 0.03)):
        ours, theirs = (each.summary["policies"][name]["cvar"] for each in (many, one))
        assert ours["estimate"] == pytest.approx(theirs["estimate"], abs=slack)
        assert ours["high"] - ours["low"] == pytest.approx(theirs["high"] - theirs["low"], rel=0.25)
