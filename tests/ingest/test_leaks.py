"""Columns that give away the action or the outcome, and ordinary ones that must pass."""

import numpy as np
import polars as pl
import pytest

from ingest.samples import read, said
from lowtail.errors import InputError

DOSE, REWARD = pl.col("dose"), pl.col("reward")
LAST = pl.col("step") == pl.col("step").max().over("episode")


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 7, 200)
    rows = lengths.sum()
    return pl.DataFrame(
        {
            "episode": np.repeat(np.arange(200), lengths),
            "step": np.concatenate([np.arange(length) for length in lengths]),
            "stock": rng.integers(0, 6, rows),
            "noise": rng.normal(size=rows),
            "dose": rng.integers(0, 4, rows),
            "reward": rng.normal(size=rows),
        }
    )


LEAKS = {
    "copy": DOSE,
    "billed": 12.5 * DOSE + 3,
    "code": DOSE.replace_strict({0: "k", 1: "c", 2: "x", 3: "a"}),
    "dose_mg": 10 * DOSE + pl.col("noise").sin(),
    "total": REWARD.sum().over("episode"),
    "profitable": REWARD.sum().over("episode") > 0,
    "final": REWARD.last().over("episode"),
    "to_come": REWARD.cum_sum(reverse=True).over("episode"),
    "running": REWARD.cum_sum().over("episode"),
    "left_early": pl.len().over("episode") < 6,
    "churned": LAST & (pl.col("step") < 5),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_stops_a_chosen_state_and_warns_in_a_named_one(log, name):
    leaky = log.with_columns(LEAKS[name].alias(name))
    with pytest.raises(InputError, match=f"column '{name}' gives away"):
        read(leaky, action="dose")
    named = read(leaky, action="dose", state=f"stock,noise,{name}")
    assert f"Warning: column '{name}' gives away" in said(named)
    assert read(leaky, action="dose", ignore=name).schema.state_columns == ("stock", "noise")


ORDINARY = {
    "the last dose": {"last_dose": DOSE.shift().over("episode")},
    "the sum so far": {"purse": (REWARD.cum_sum() - REWARD).over("episode")},
    "a threshold rule": {"dose": pl.col("noise") > 0},
    "an order-up-to rule": {"dose": 5 - pl.col("stock")},
    "a table of cells": {"dose": pl.col("stock") * 7 % 4},
    "a rule on a flag": {"broken": pl.col("stock") > 3, "dose": 2 * (pl.col("stock") > 3)},
    "a rule on a fixed trait": {"tier": pl.col("episode") % 3, "dose": pl.col("episode") % 3},
    "a reward set by the state": {"reward": -pl.col("stock")},
    "a rule on a namesake": {"rival_dose": pl.col("noise"), "dose": pl.col("noise") > 0},
    "a step count": {"age": pl.col("step"), "reward": pl.lit(1)},
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_logs_pass(log, case):
    assert "Warning" not in said(read(log.with_columns(**ORDINARY[case]), action="dose"))


def test_logged_propensities_show_that_a_rule_is_not_the_explanation(log):
    leaky = log.with_columns(spare=5 - DOSE, propensity=0.25)
    with pytest.raises(InputError, match="column 'spare' gives away the action"):
        read(leaky, action="dose")
