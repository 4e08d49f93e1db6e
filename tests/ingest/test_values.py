"""Actions, states, rewards, propensities and allowed actions."""

import json

import numpy as np
import polars as pl
import pytest

from ingest.samples import plain, read, said
from lowtail.core.schema import Schema
from lowtail.errors import InputError
from lowtail.ingest.encoding import decode_actions, encode_actions

NAN = np.nan


def with_actions(**actions):
    rows = len(next(iter(actions.values())))
    index = np.arange(rows)
    return pl.DataFrame({"episode": index // 2, "x": index % 7, "reward": index % 3} | actions)


@pytest.mark.parametrize(
    "labels",
    [
        [10, 20, 50],
        [-1, 0, 1],
        ["high", "low", "mid"],
        [9.99, 19.99, 49.99],
        ["tier 2", "tier 9", "tier 10"],
        ["5", "10", "none"],
        ["0%", "5%", "10%"],
        ["no", "yes"],
        [False, True],
        list(range(101)),
    ],
)
def test_actions_keep_the_users_labels(labels, tmp_path):
    with_actions(action=labels[::-1]).write_csv(tmp_path / "log.csv")
    dataset = read(tmp_path / "log.csv")
    assert repr(dataset.schema.action_labels) == repr(labels)
    assert decode_actions(dataset.schema, dataset.transitions().actions).tolist() == labels[::-1]
    assert Schema.model_validate_json(dataset.schema.model_dump_json()) == dataset.schema


def test_two_columns_are_one_joint_action():
    log = with_actions(fluid=[0, 500, 0, 500], pressor=["off", "on", "on", "on"])
    dataset = read(log, action="fluid,pressor")
    assert dataset.schema.action_labels == [(0, "off"), (0, "on"), (500, "on")]
    assert dataset.transitions().actions.tolist() == [0, 2, 1, 2]
    assert decode_actions(dataset.schema, np.array([2])).tolist() == [[500, "on"]]
    assert encode_actions(dataset.schema, [(500, "on"), (0, "off")]).tolist() == [2, 0]
    assert "3 of 4 possible combinations" in said(dataset)
    assert json.loads(json.dumps(dataset.summary, allow_nan=False)) == dataset.summary


def test_many_doses_are_binned_with_zero_apart():
    doses = np.concatenate([np.zeros(200), np.linspace(0.01, 10, 1000)])
    dataset = read(with_actions(action=doses))
    schema = Schema.model_validate_json(dataset.schema.model_dump_json())
    counts = dataset.summary["action_counts"]
    assert schema.action_labels[0] == 0
    assert counts[0] == 200
    assert set(counts[1:]) == {111, 112}
    assert set(schema.action_labels) <= set(doses)
    assert encode_actions(schema, [0, 1e-9, 99]).tolist() == [0, 1, 9]
    assert "zero in a bin of its own" in said(dataset)


def test_bin_edges_can_be_set():
    dataset = read(with_actions(action=[-3, -1, 0, 1, 4, 5, 6, 70]), action_edges="5, 50")
    assert dataset.transitions().actions.tolist() == [0, 0, 1, 2, 2, 3, 3, 4]
    assert dataset.summary["action_edges"] == {"action": [5, 50]}
    assert len(read(with_actions(action=range(1, 13)), action_bins=3).schema.action_labels) == 3


@pytest.mark.parametrize(
    "allowed",
    [
        ["0|1", "1", "1|7", "0", None],
        ["0, 1", "1", "1", "0", "1,0"],
        ["[0, 1]", "[1]", "[1]", "[0]", "[1, 0]"],
        [[0, 1], [1], [1], [0], [0, 1]],
        [[1, 1], [0, 1], [0, 1], [1, 0], [1, 1]],
        [[True, True], [False, True], [False, True], [True, False], None],
    ],
)
def test_allowed_actions_in_any_form(allowed):
    data = read(plain(allowed=allowed)).transitions()
    assert data.allowed.astype(int).tolist() == [[1, 1], [0, 1], [0, 1], [1, 0], [1, 1]]
    assert data.next_allowed.astype(int).tolist() == [[0, 1], [1, 1], [1, 0], [1, 1], [1, 1]]


def test_text_flags_lists_and_records_are_encoded():
    log = plain(
        x=None,
        plan=["b", "a", None, " a", "NA"],
        active=["yes", "no", "TRUE", None, "no"],
        place=[[1.0, 2.0]] * 4 + [None],
        tags=[["new"], [], ["vip", "new"], None, ["vip"]],
        body=[{"kg": 70}] * 5,
    )
    dataset = read(log)
    names = ["plan", "active", "place[0]", "place[1]", "tags has new", "tags has vip", "body.kg"]
    assert [feature.name for feature in dataset.schema.features] == names
    expected = [
        [1, 1, 1, 2, 1, 0, 70],
        [0, 0, 1, 2, 0, 0, 70],
        [NAN, 1, 1, 2, 1, 1, 70],
        [0, NAN, 1, 2, NAN, NAN, 70],
        [NAN, 0, NAN, NAN, 0, 1, 70],
    ]
    np.testing.assert_array_equal(dataset.transitions().states, expected)
    assert dataset.summary["empty_cells"]["plan"] == 2
    assert dataset.schema.describe(0, 1) == "plan = b"
    assert dataset.schema.describe(0, NAN) == "plan = not measured"


@pytest.mark.parametrize("spelling", ["[1.0, 2.5]", "[1.  2.5]"])
def test_lists_written_as_text_are_lists(spelling):
    assert read(plain(x=[spelling] * 5)).transitions().states.tolist() == [[1, 2.5]] * 5


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("reward", None, "gives no reward"),
        ("reward", NAN, "gives no reward"),
        ("reward", np.inf, "infinite"),
        ("reward", "lots", "not a number"),
        ("reward", "n", "not a number"),
        ("action", None, "no action"),
        ("action", -np.inf, "infinite"),
        ("action", "l", "not a number"),
        ("x", "#DIV/0!", "formula"),
        ("x", "1.2.3", "not a number"),
        ("x", np.inf, "infinite"),
        ("episode", None, "names no episode"),
        ("step", None, "gives no step"),
        ("propensity", 0, "not a probability"),
        ("propensity", 1.5, "not a probability"),
        ("propensity", None, "not a probability"),
        ("done", 2, "not a flag"),
        ("allowed", "7", "allows none"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(column, value, problem):
    columns = plain(propensity=[0.5] * 5, done=[0] * 5, allowed=["0|1"] * 5).to_dict(
        as_series=False
    )
    columns[column][3] = value
    with pytest.raises(InputError, match=f"row 4, column '{column}'.*{problem}"):
        read(columns)


def test_a_logged_action_must_be_allowed():
    with pytest.raises(InputError, match=r"row 4, column 'action'.*not among"):
        read(plain(allowed=["0|1", "1", "1", "1", "1"]))


def test_two_spellings_of_an_action_are_refused_unless_declared():
    log = plain(action=["low", "high", "Low", "low", "high"])
    with pytest.raises(InputError, match=r"row 3.*another spelling"):
        read(log)
    assert len(read(log, categorical="action").schema.action_labels) == 3


def test_costs_are_negated_for_planning_and_stored_as_given():
    dataset = read(plain().rename({"reward": "cost"}))
    assert dataset.schema.sense == "cost"
    assert dataset.table["reward"].to_list() == [1, 2, 3, 4, 5]
    assert dataset.transitions().rewards.tolist() == [-1, -2, -3, -4, -5]


def test_an_expression_is_sql_and_its_inputs_are_not_state():
    log = plain(reward=None, kind=list("abaab"), **{"unit cost": [1, 2, 3, 4, 5]})
    dataset = read(log, reward="""CASE WHEN kind = 'a' THEN "Unit Cost" / 2 ELSE -action END""")
    assert dataset.table["reward"].to_list() == [0.5, -1, 1.5, 2, -1]
    assert dataset.schema.state_columns == ("x",)
    for text, problem in [("__import__('os')", "SQL"), ("x * prize", "no column 'prize'")]:
        with pytest.raises(InputError, match=problem):
            read(log, reward=text)


def test_globs_choose_the_state_and_pair_its_next_columns():
    log = plain(x_a=[1] * 5, x_b=[2] * 5, x_b_next=[4] * 5, x_a_next=[3] * 5)
    data = read(log, state="X_*").transitions()
    assert (data.states[0].tolist(), data.next_states[0].tolist()) == ([1, 2], [3, 4])


def test_a_column_called_state_does_not_hide_the_others():
    assert read(plain(state=list("abcab"))).schema.state_columns == ("x", "state")


def test_a_missing_role_gives_the_columns_and_the_command(tmp_path):
    plain().rename({"action": "offer"}).write_csv(tmp_path / "log.csv")
    with pytest.raises(
        InputError, match=r"x, offer, reward(.|\n)*log.csv --gamma 0.9 --action COL"
    ):
        read(tmp_path / "log.csv", gamma=0.9)


def test_history_adds_earlier_rows_of_the_same_episode():
    data = read(plain(), history=1).transitions()
    np.testing.assert_array_equal(data.states[2:4], [[2.5, NAN, NAN, NAN], [3.5, 2.5, 1, 3]])
    np.testing.assert_array_equal(data.next_states[2:4], data.states[3:5])


def test_input_past_a_limit_is_refused():
    names = [f"c{i}" for i in range(2000)]
    with pytest.raises(InputError, match=r"2,000 different texts.*--ignore 'ref'"):
        read(with_actions(action=[0, 1] * 1000, ref=names))
    with pytest.raises(InputError, match="2,000 different actions"):
        read(with_actions(action=names))
    with pytest.raises(InputError, match="4,096 features"):
        read(plain(x=[[0.5] * 5000] * 5))
    with pytest.raises(InputError, match="100,000"):
        read(plain(), horizon=10**9)


def test_amounts_with_units_are_not_taken_for_categories():
    log = with_actions(action=[0, 1] * 20, price=[f"${i}.50" for i in range(40)])
    with pytest.raises(InputError, match=r"column 'price'.*unit"):
        read(log)


def test_a_column_named_like_a_pattern_is_refused_by_name():
    frame = pl.DataFrame({"episode": [0, 1], "^x$": [1, 2], "action": [0, 1], "reward": [1, 2]})
    with pytest.raises(InputError, match=r"\^x\$"):
        read(frame)
