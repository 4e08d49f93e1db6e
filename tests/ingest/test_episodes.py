"""Where episodes start, how they end, and what follows each row."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

from ingest.samples import assert_same, plain, read, said
from lowtail.errors import InputError

NAN = np.nan


def returns(dataset):
    sums, complete = dataset.objective.returns(dataset.transitions())
    return sums.tolist(), complete.tolist()


def test_the_next_state_is_the_next_row_of_the_same_episode():
    data = read(plain()).transitions()
    np.testing.assert_array_equal(data.next_states[:, 0], [1.5, NAN, 3.5, 4.5, NAN])
    assert data.has_next.tolist() == [True, False, True, True, False]


def test_a_logged_next_state_counts_at_a_cut_off_but_not_after_a_real_end():
    log = plain(next_x=[1.5, "end", 3.5, None, 9.0], terminated=[0, 1, 0, 0, 0])
    data = read(log).transitions()
    np.testing.assert_array_equal(data.next_states[:, 0], [1.5, NAN, 3.5, 4.5, 9.0])
    assert data.has_next.tolist() == [True, False, True, True, True]


@pytest.mark.parametrize(
    "spell",
    [
        lambda day: day,
        lambda day: dt.datetime.combine(day, dt.time(9)),
        lambda day: day.isoformat(),
        lambda day: f"{day}T09:30:00Z",
        lambda day: f"{day} 09:30:00.5+02:00",
        lambda day: day.strftime("%d/%m/%Y"),
        lambda day: day.strftime("%m/%d/%Y %I:%M %p"),
        lambda day: day.strftime("%d %b %Y"),
    ],
)
def test_dates_order_the_rows_and_steps_count_from_zero(spell):
    days = [(2023, 12, 30), (2024, 1, 2), (2024, 1, 20), (2024, 2, 3), (2024, 10, 1)]
    dataset = read(plain(step=[spell(dt.date(*day)) for day in days]).reverse())
    assert dataset.table["step"].to_list() == [0, 1, 0, 1, 2]
    assert dataset.table["reward"].to_list() == [1, 2, 3, 4, 5]


def test_dates_whose_order_depends_on_the_convention_are_refused():
    days = ["01/02/2024", "02/01/2024", "01/03/2024", "01/04/2024", "01/05/2024"]
    with pytest.raises(InputError, match=r"row 1.*day or month first"):
        read(plain(step=days))


def test_a_repeated_step_names_both_rows(tmp_path):
    plain(step=[0, 1, 0, 1, 0]).write_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match=r"log.csv, row 4 and .*log.csv, row 6 .*episode = 1"):
        read(tmp_path / "log.csv")


def test_the_reward_before_a_time_out_counts():
    log = plain().tail(3).with_columns(reward=pl.Series([1, 2, -100]), timeout=pl.col("step") == 2)
    dataset = read(log)
    assert returns(dataset) == ([-97], [True])
    assert dataset.transitions().rewards.tolist() == [1, 2, -100]
    assert "2 with a next state, 0 at a real end, and 1 at a cut-off" in said(dataset)


@pytest.mark.parametrize(
    ("settings", "ended"),
    [
        ({}, [True, False]),
        ({"horizon": 2}, [True, False]),
        ({"horizon": 4}, [True, True]),
        ({"ends": "terminated"}, [True, True]),
        ({"ends": "cut-off"}, [False, False]),
    ],
)
def test_with_no_flag_short_episodes_really_ended(settings, ended):
    dataset = read(plain(), **settings)
    assert dataset.table["terminated"].gather([1, 4]).to_list() == ended
    assert "--ends" in said(dataset)


def test_an_infinite_horizon_needs_a_discount_and_known_ends():
    with pytest.raises(InputError, match="--gamma"):
        read(plain(), horizon="inf")
    with pytest.raises(InputError, match="--ends terminated or --ends cut-off"):
        read(plain(), horizon="inf", gamma=0.9)
    assert read(plain(), horizon="inf", gamma=0.9, ends="cut-off").objective.horizon is None


def test_a_short_episode_without_its_flag_has_no_return():
    dataset = read(plain(terminated=["no", "", "FALSE", "0", "yes"]))
    assert returns(dataset) == ([3, 12], [False, True])
    assert dataset.summary["incomplete"] == 1


def test_both_flags_mean_terminated():
    table = read(plain(terminated=[0, 1, 0, 0, 0], truncated=[0, 1, 0, 0, 1])).table
    assert table["terminated"].arg_true().to_list() == [1]
    assert table["truncated"].arg_true().to_list() == [4]


def test_a_flag_inside_an_episode_is_refused():
    with pytest.raises(InputError, match=r"row 3, column 'done'.*later rows"):
        read(plain(done=[0, 1, 1, 0, 1]))


def test_flags_give_the_boundaries_where_no_column_does():
    dataset = read(plain(episode=None, step=None, terminals=[0, 1, 0, 0, 0]))
    assert dataset.table["episode"].to_list() == [0, 0, 1, 1, 1]
    assert dataset.table["truncated"].arg_true().to_list() == [4]


def test_a_step_counter_gives_the_boundaries_where_nothing_else_does():
    assert read(plain(episode=None)).table["episode"].to_list() == [0, 0, 1, 1, 1]


def test_ragged_episodes_need_no_padding():
    rows = [
        {"episode": e, "step": t, "x": t, "action": t % 2, "reward": final * (t == length - 1)}
        for e, (length, final) in enumerate([(2, 1), (3, -1), (7, 1)])
        for t in range(length)
    ]
    assert returns(read(rows)) == ([1, -1, 1], [True] * 3)


def test_a_group_spans_episodes_but_does_not_change_inside_one():
    dataset = read(plain(customer=["ann"] * 5), group="customer")
    assert dataset.transitions().groups.tolist() == [0] * 5
    assert dataset.schema.state_columns == ("x",)
    with pytest.raises(InputError, match=r"row 5.*group changes"):
        read(plain(customer=list("aabbc")), group="customer")


def tuples():
    stock, ordered, sold = [3, 0, 5, 1], [1, 4, 0, 2], [2, 1, 5, 0]
    left = [2, 3, 0, 3]
    return pl.DataFrame({"stock": stock, "ordered": ordered, "sold": sold, "next_stock": left})


def test_loose_rows_take_a_reward_expression_and_need_a_horizon():
    settings = {"action": "ordered", "reward": "3 * sold - ordered"}
    with pytest.raises(InputError, match="--horizon N"):
        read(tuples(), **settings)
    dataset = read(tuples(), horizon=5, **settings)
    data = dataset.transitions()
    assert data.loose
    assert dataset.schema.state_columns == ("stock",)
    assert dict(zip(data.states[:, 0], data.rewards, strict=True)) == {3: 5, 0: -1, 5: 15, 1: -2}
    assert "start states" in said(dataset)
    assert_same(dataset, read(tuples().reverse(), horizon=5, **settings))
    assert read(tuples(), gamma=0.9, **settings).objective.horizon is None


def test_a_shuffled_replay_buffer_is_loose_although_it_has_flags():
    log = tuples().with_columns(done=pl.Series([0, 0, 1, 0]), allowed=pl.lit("0|1|2|4"))
    data = read(log, action="ordered", cost="stock + sold", horizon=5).transitions()
    assert data.loose
    assert data.states[data.terminated].tolist() == [[5]]
    assert data.rewards[data.terminated].tolist() == [-10]


@pytest.mark.parametrize("episode", [None, [1, 2, 3, 4, 5]])
def test_a_bandit_log_has_horizon_one(episode):
    dataset = read(plain(episode=episode, step=None))
    assert dataset.objective.horizon == 1
    assert returns(dataset) == ([1, 2, 3, 4, 5], [True] * 5)
    assert dataset.table["terminated"].all()


def test_episodes_under_unknown_names_are_not_taken_for_a_bandit_log():
    log = plain().rename({"episode": "patient", "step": "week"})
    with pytest.raises(InputError, match="--episode COLUMN --step COLUMN"):
        read(log)
    with pytest.raises(InputError, match="--step 'week'"):
        read(log.reverse(), episode="patient")
    assert read(log.reverse(), episode="patient", step="none").table["reward"][0] == 2


def test_a_measurement_called_t_does_not_order_the_rows():
    dataset = read(plain(step=None, T=[37.5, 36.8, 39.0, 38.1, 37.0]))
    assert dataset.schema.state_columns == ("x", "T")
    assert dataset.table["reward"].to_list() == [1, 2, 3, 4, 5]
