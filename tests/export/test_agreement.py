"""The graph decides as the live policy does, for every kind of model and of column."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import polars as pl
import pytest

import worlds
from bare_onnx import Bare
from lowtail import api
from lowtail.api.policy import Policy
from lowtail.export.policy import build
from lowtail.ingest.encoding import decode_states
from lowtail.planning.policy import Ensemble, Member
from lowtail.stages.export import ensemble_of
from lowtail.stages.serving import load_served
from lowtail.store.dataset import read_part

pytestmark = pytest.mark.usefixtures("untracked")
ROWS = 600
TIES = 3
"""So many rows may lie within rounding of two centres, or of two actions' scores."""


def episodes(count, steps):
    ids = {"episode": np.repeat(np.arange(count), steps), "step": np.tile(np.arange(steps), count)}
    return ids, np.random.default_rng(0), count * steps


def messy():
    """Costs, and a column of each kind. Practice shuns one action where the level is high."""
    ids, rng, n = episodes(500, 4)
    level, size, shop = rng.normal(size=n), rng.lognormal(0, 2, n), rng.integers(20, size=n)
    urgent, action = rng.random(n) < 0.4, rng.integers(np.where(level > 0.5, 2, 3))
    cost = (action - 1) * level + np.log(size) / 2 + 2 * urgent + shop % 3 + rng.normal(size=n)
    state = {
        "level": 1e9 + level,
        "size": np.where(rng.random(n) < 0.1, np.nan, size),
        "shop": [f"café {each}" if each else None for each in shop],
        "urgent": urgent,
        "colour": rng.choice(["red", "blue"], n),
    }
    frame = pl.DataFrame(
        ids | state | {"action": np.array(["a", "=b", "c'"])[action], "cost": cost}
    )
    return frame, {"cost": "cost", "state": ",".join(state)}


def drifting():
    """A steady income, and a best action that changes with the step."""
    ids, rng, n = episodes(500, 6)
    x, action = rng.normal(size=n), rng.integers(3, size=n)
    reward = 100 + (action - 1) * (ids["step"] - 2.5) + x + rng.normal(size=n)
    return pl.DataFrame(ids | {"obs_0": x, "action": action / 2, "reward": reward}), {}


def endless():
    return worlds.log(worlds.GAMBLE, 300, 8), {"gamma": 0.8, "horizon": "inf"}


def joint():
    """Two action columns, a history, and a discount."""
    frame = worlds.log(worlds.GAMBLE, 500, 4).drop("next_obs_0")
    tone = np.random.default_rng(0).choice(["soft", "firm"], len(frame))
    frame = frame.with_columns(tone=tone, reward=pl.col("reward") + (tone == "firm"))
    return frame, {"action": "action,tone", "history": 1, "gamma": 0.9}


def wide():
    """A bandit with a list column, and actions that are flags."""
    ids, rng, n = episodes(1000, 1)
    x, action = rng.normal(size=(n, 14)), rng.random(n) < 0.5
    reward = (action * x.sum(1) > 0) + (rng.random(n) < 0.3) * 2.0
    return pl.DataFrame(ids | {"obs": x, "action": action, "reward": reward}), {}


def nearly_equal():
    """Values that differ in their last digit, as doubles and as floats."""
    ids, rng, n = episodes(300, 2)
    rare = rng.choice([0.3, 0.1 + 0.2, 1, 500], n, p=[0.4, 0.4, 0.17, 0.03])
    even, action = rng.choice([0, 1, 2, 2 + 3e-7], n), rng.integers(2, size=n)
    reward = action * (even - 1) + 3 * (rare > 0.3) + rng.normal(size=n)
    return pl.DataFrame(
        ids | {"obs_0": rare, "obs_1": even, "action": action, "reward": reward}
    ), {}


def no_choice():
    return worlds.log(worlds.GAMBLE, 100, 3, practice=[[1, 0], [1, 0]]), {}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    @cache
    def fit(logs, family, **planning):
        frame, settings = logs()
        folder = tmp_path_factory.mktemp(logs.__name__)
        api.ingest(frame, folder, **settings)
        api.fit(folder, model_class=family, updates=40)
        api.plan(folder, budgets=32, tau=0.3, **planning)
        return load_served(folder, "rep-lcb", {}), read_part(folder, 0)

    return fit


def requests(served, data):
    """Logged states with any step, budget and mask, and some values that were never logged."""
    rng, objective = np.random.default_rng(1), served.objective
    rows = rng.integers(len(data), size=ROWS)
    frame = decode_states(served.schema, data.states[rows])
    columns = {each.name: frame[each.name].to_list() for each in served.schema.features}
    for feature in served.schema.features:
        strange = {"text": "never seen", "flag": 2.0}.get(feature.kind, -3e9)
        for row in rng.integers(ROWS, size=ROWS // (4 * len(columns))):
            columns[feature.name][row] = strange if rng.random() < 0.5 else None
    steps = rng.integers(objective.horizon or 20, size=ROWS)
    usual = data.rewards.mean() * objective.reach(steps)
    spread = data.rewards.std() * rng.choice([1, 2, 30], ROWS)
    earned = served.schema.sign * (usual + (spread * rng.normal(size=ROWS)).round())
    allowed = rng.random((ROWS, data.action_count)) < 0.8
    allowed[np.arange(ROWS), rng.integers(data.action_count, size=ROWS)] = True
    return columns, steps, earned, allowed


def labels(values):
    return [None if each == "" or each != each else each for each in values.tolist()]


def compare(served, data, ensemble=None):
    """Gives the live decisions, once the graph's have been found the same."""
    ensemble = ensemble or ensemble_of(served)
    model = build(ensemble, served.schema, {})
    columns, steps, earned, allowed = requests(served, data)
    frame = pl.DataFrame({k: pl.Series(v, strict=False) for k, v in columns.items()})
    live = Policy(replace(served, choose=ensemble.decide)).decide(frame, steps, earned, allowed)
    asked = columns | {"step": steps, "reward_so_far": earned, "allowed": allowed}
    got = Bare(model.SerializeToString()).decide(asked)
    close = {"rtol": 1e-4, "atol": 5e-3 * data.rewards.std(), "equal_nan": True}
    same = np.isclose(got["shortfall"], live.shortfall, **close)
    same &= got["supported"] == live.supported
    for role, expected in (("action", live.actions), ("runner_up", live.runner_up)):
        ours = [labels(values) for name, values in got.items() if name.startswith(role)]
        same &= (expected.reshape(ROWS, -1) == np.array(ours, object).T).all(1)
    assert np.count_nonzero(~same) <= TIES, frame.filter(~same)
    return live


def maps_of(served):
    return [member.model.feature_map for member in ensemble_of(served).members]


def uncounted(member):
    phi = member.model.feature_map
    phi = replace(phi, hypothesis=replace(phi.hypothesis, strength=math.inf))
    return Member(replace(member.model, feature_map=phi), member.plans)


@pytest.mark.parametrize("family", ["block", "smooth"])
def test_columns_of_every_kind_and_costs(fitted, family):
    served, data = fitted(messy, family)
    seen = maps_of(served)[0].representation
    assert seen.inputs.has_many_labels and seen.shifted and not seen.exact
    assert any(len(column.knots) > 2 and column.has_gaps for column in seen.inputs.columns)
    assert len(seen.inputs.columns) < len(served.schema.features)
    live = compare(served, data)
    assert 0.5 < live.supported.mean() < 0.95
    assert len(set(live.actions)) == 3 and None in live.runner_up


def test_members_of_different_classes(fitted):
    (block, data), (smooth, _) = fitted(messy, "block"), fitted(messy, "smooth")
    blocks, smooths = ensemble_of(block).members, ensemble_of(smooth).members
    compare(block, data, Ensemble([blocks[0], uncounted(smooths[1]), smooths[2]], block.threshold))
    compare(block, data, Ensemble(list(map(uncounted, smooths)), block.threshold))
    bolder = ensemble_of(fitted(messy, "block", alpha=0.1)[0]).members[0]
    compare(block, data, Ensemble([bolder, smooths[1]], block.threshold))


@pytest.mark.parametrize("family", ["block", "smooth"])
def test_an_infinite_threshold(fitted, family):
    served, data = fitted(messy, family)
    live = compare(served, data, replace(ensemble_of(served), threshold=math.inf))
    assert np.isnan(live.shortfall).all()


@pytest.mark.parametrize(("family", "penalty"), [("block", "deviation"), ("smooth", "range")])
def test_the_step_as_an_input_and_a_moving_grid(fitted, family, penalty):
    served, data = fitted(drifting, family, penalty=penalty)
    assert all(phi.representation.last_step == 5 for phi in maps_of(served))
    assert all(member.plans.budgeted.grid.pace for member in ensemble_of(served).members)
    assert family == "smooth" or any(phi.hypothesis.periods.any() for phi in maps_of(served))
    compare(served, data)


def test_exact_and_embedded_clusters_side_by_side(fitted):
    served, data = fitted(drifting, "smooth", penalty="range")
    first, *others = ensemble_of(served).members
    phi = first.model.feature_map
    centres = phi.representation.inputs(first.model.anchors.states).double()
    phi = replace(phi, representation=replace(phi.representation, centres=centres, exact=True))
    exact = Member(replace(first.model, feature_map=phi), first.plans)
    assert not others[0].model.feature_map.representation.exact
    compare(served, data, Ensemble([exact, *others], served.threshold))


@pytest.mark.parametrize("family", ["block", "smooth"])
def test_exact_states_and_no_horizon(fitted, family):
    served, data = fitted(endless, family)
    assert all(
        phi.representation.exact and not phi.representation.shifted for phi in maps_of(served)
    )
    assert math.isfinite(served.threshold)
    compare(served, data)


def test_joint_actions_and_a_history(fitted):
    served, data = fitted(joint, "block")
    assert any(feature.lag for feature in served.schema.features)
    assert compare(served, data).actions.shape == (ROWS, 2)


def test_many_numbers_travel_as_one_matrix(fitted):
    served, data = fitted(wide, "smooth")
    model = build(ensemble_of(served), served.schema, {})
    onnx.checker.check_model(model, full_check=True)
    assert [each.name for each in model.graph.input] == [
        "numbers",
        "step",
        "reward_so_far",
        "allowed",
    ]
    assert set(compare(served, data).actions) == {False, True}


def test_values_that_are_nearly_equal_stay_apart(fitted):
    compare(*fitted(nearly_equal, "smooth"))


def test_a_single_action_has_no_runner_up(fitted):
    assert set(compare(*fitted(no_choice, "block")).runner_up) == {None}
