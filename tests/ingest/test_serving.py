"""Raw rows through a frozen schema: single observations, rows to act on, and later logs."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from ingest.samples import business, plain, read
from lowtail.config.ingest import IngestSettings
from lowtail.core.transitions import UNSEEN
from lowtail.errors import InputError
from lowtail.ingest import read_later_logs, read_rows
from lowtail.ingest.encoding import (
    decode_states,
    encode_actions,
    encode_allowed,
    encode_states,
    encode_with_history,
)

STATE = ["segment", "balance", "tickets", "active"]


@pytest.fixture(scope="module")
def dataset():
    return read(business())


def test_every_form_of_observation_is_encoded_as_the_logs_were(dataset):
    log, states = business(), dataset.transitions().states
    forms = [log[:, ::-1], log.to_pandas(), log.to_arrow(), log.to_dicts(), log[STATE].rows()]
    for form in [*forms, log.to_dict(as_series=False), log[STATE].to_numpy()]:
        np.testing.assert_array_equal(encode_states(dataset.schema, form), states)
    for row in (log.row(0, named=True), log[STATE].row(0), log[:, ::-1].to_pandas().iloc[0]):
        np.testing.assert_array_equal(encode_states(dataset.schema, row), states[:1])
    assert decode_states(dataset.schema, states).equals(log[STATE])
    assert encode_states(dataset.schema, log.head(0)).shape == (0, 4)


def test_a_list_column_can_be_served_whole_or_spread():
    schema = read(plain(x=[[1.5, 2.0]] * 5)).schema
    for form in ({"x": [3, 4]}, {"x": [[3, 4]]}, {"x[0]": 3, "x[1]": 4}, np.array([3, 4])):
        assert encode_states(schema, form).tolist() == [[3, 4]]
    assert decode_states(schema, np.array([[3.0, 4.0]]))["x"].to_list() == [[3, 4]]


def test_an_unseen_category_is_marked_and_a_code_is_found_as_a_number(dataset):
    states = encode_states(dataset.schema, [["charity", None, 1, "maybe"]])
    np.testing.assert_array_equal(states, [[UNSEEN, np.nan, 1, UNSEEN]])
    codes = read(plain(x=["007", "012", "007", "012", "012"])).schema
    assert encode_states(codes, np.array([12, 7, 8])).tolist() == [[1], [0], [UNSEEN]]


@pytest.mark.parametrize(
    ("observations", "problem"),
    [
        (business().drop("tickets"), "no column 'tickets'"),
        (np.zeros((2, 3)), "needs 4 values"),
        ([["retail", "lots", 1, True]], "row 1, column 'balance'.*not a number"),
    ],
)
def test_faulty_observations(dataset, observations, problem):
    with pytest.raises(InputError, match=problem):
        encode_states(dataset.schema, observations)


def test_numeric_arrays_are_served_without_polars_and_logs_read_without_heavy_imports():
    script = f"""
import sys
from lowtail.core.schema import Schema
from lowtail.ingest.encoding import encode_states
schema = Schema.model_validate_json({read(plain()).schema.model_dump_json()!r})
assert encode_states(schema, [[1], [2]]).tolist() == [[1], [2]] and "polars" not in sys.modules
from lowtail.ingest import ingest_logs, read_rows, settings_template
assert not {{"torch", "pandas", "d3rlpy", "minari", "h5py"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_actions_and_masks_from_labels(dataset):
    schema = dataset.schema  # high, low, none
    assert encode_actions(schema, ["none", "high"]).tolist() == [2, 0]
    with pytest.raises(InputError, match="'free' is not one of the logged actions"):
        encode_actions(schema, ["free"])
    for shared in (["low", "none"], {"low", "none"}, [False, True, True], np.arange(3) > 0):
        assert encode_allowed(schema, shared, 2).tolist() == [[False, True, True]] * 2
    each = encode_allowed(schema, [["high"], ["low", "none"]], 2)
    assert each.tolist() == [[True, False, False], [False, True, True]]
    for bad, problem in [(np.ones(2, bool), "2 entries"), (np.zeros(3, bool), "allows no action")]:
        with pytest.raises(InputError, match=problem):
            encode_allowed(schema, bad, 2)


def test_lists_of_labels_are_never_mistaken_for_masks():
    schema = read(plain()).schema  # 0, 1
    assert encode_allowed(schema, [0, 1], 1).tolist() == [[True, True]]
    assert encode_allowed(schema, [[1], [0]], 2).tolist() == [[False, True], [True, False]]
    joint = read(plain(b=list("xyyxx")), action="action,b").schema  # 0 + x, 1 + x, 1 + y
    assert encode_allowed(joint, [(0, "x"), (1, "y")], 1).tolist() == [[True, False, True]]


def test_history_is_the_same_in_logs_rows_and_live_episodes():
    log = business().rename({"reward": "cost"})
    dataset = read(log, history=2)
    schema, states = dataset.schema, dataset.transitions().states
    np.testing.assert_array_equal(read_rows(log, IngestSettings(), schema, 1).states, states)
    past = []
    for index, row in enumerate(log[3:7].to_dicts(), 3):
        np.testing.assert_array_equal(encode_with_history(schema, row, past)[0], states[index])
        past.append((row, row["action"], row["cost"]))
    with pytest.raises(InputError, match="earlier steps"):
        encode_states(schema, log)


def rows(table, gamma=1.0):
    return read_rows(table, IngestSettings(), read(plain()).schema, gamma)


def test_episodes_so_far_give_steps_and_discounted_sums_in_the_users_order():
    open_ended = plain(reward=[1, None, 3, 4, None], action=[0, None, 1, 0, None])[[4, 0, 2, 1, 3]]
    found = rows(open_ended, gamma=0.5)
    assert found.table.equals(open_ended)
    assert found.steps.tolist() == [2, 0, 0, 1, 1]
    assert found.reward_so_far.tolist() == [5, 0, 0, 1, 3]
    assert found.states[:, 0].tolist() == [4.5, 0.5, 2.5, 1.5, 3.5]


def test_rows_may_carry_their_step_and_sum():
    found = rows({"x": [1.0], "step": [2], "reward_so_far": [-7.5], "allowed": ["1"]})
    assert (found.steps[0], found.reward_so_far[0]) == (2, -7.5)
    assert found.allowed.tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({"x": [1.0], "step": [2]}, "reward_so_far"),
        ({"x": [1.0], "step": [2], "reward_so_far": [None]}, "never taken to be 0"),
        ({"x": [1.0], "step": [-1], "reward_so_far": [0]}, "count from 0"),
        (plain().tail(2), "earlier rows are missing"),
        (plain()[[2, 4]], "earlier rows are missing"),
        (plain(reward=[None, 2, 3, 4, 5]), "gives no reward"),
    ],
)
def test_neither_step_nor_sum_is_assumed(table, problem):
    with pytest.raises(InputError, match=problem):
        rows(table)


def test_scored_rows_keep_their_text_as_written(tmp_path):
    (tmp_path / "rows.csv").write_text("x;phone;step;reward_so_far\n1,5;612 345 678;0;0\n")
    found = rows(tmp_path / "rows.csv")
    assert (found.states.tolist(), found.table["phone"].to_list()) == ([[1.5]], ["612 345 678"])


def test_a_no_break_space_in_a_label_is_a_space():
    schema = read(plain(action=["net 30", "cash", "net\xa030", "cash", "cash"])).schema
    assert encode_allowed(schema, ["net\xa030"], 1).tolist() == [[False, True]]


def test_rows_for_a_bandit_policy_need_only_the_state():
    schema = read(plain(episode=None, step=None)).schema
    assert read_rows({"x": [1.0, 2.0]}, IngestSettings(), schema, 1).steps.tolist() == [0, 0]


def test_later_logs_keep_the_first_logs_encoding(dataset):
    def later(log):
        return read_later_logs(log, IngestSettings(), dataset.schema, dataset.objective)

    log = business().tail(4).with_columns(action=pl.lit("none"), extra=1)
    data = later(log.with_columns(segment=pl.Series(["retail", "charity", None, "retail"])))
    np.testing.assert_array_equal(data.states[:, 0], [1, UNSEEN, np.nan, 1])
    assert (data.actions.tolist(), data.action_count) == ([2] * 4, 3)
    with pytest.raises(InputError, match="'free' is not one of the logged actions"):
        later(log.with_columns(action=pl.lit("free")))
