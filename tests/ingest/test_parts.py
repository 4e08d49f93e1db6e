"""Logs in many small parts. `read` fails unless they give just what one part gives."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ingest.samples import assert_same, business, read, read_logs, said
from lowtail.config.ingest import IngestSettings
from lowtail.config.settings import Settings
from lowtail.errors import InputError
from lowtail.ingest import buckets, readers, runs, scratch, sheets
from lowtail.stages import ingest as stage
from lowtail.store import dataset as store

ROWS = 120
INDEX = np.arange(ROWS)


def log(**changes):
    """Forty episodes of three steps. A change of None drops the column."""
    rng = np.random.default_rng(0)
    columns = {
        "episode": INDEX // 3,
        "step": INDEX % 3,
        "x": rng.normal(size=ROWS),
        "action": rng.integers(0, 2, ROWS),
        "reward": rng.normal(size=ROWS),
    } | changes
    return pl.DataFrame({k: v for k, v in columns.items() if v is not None}, strict=False)


def once(usual, rare, at=100):
    cells = list(usual) if isinstance(usual, np.ndarray) else [usual] * ROWS
    cells[at] = rare
    return cells


@pytest.mark.parametrize(
    ("cells", "names", "kind", "categories"),
    [
        (once("a", "b"), ["y"], "text", ("a", "b")),
        (once("1", "2.5"), ["y"], "number", None),
        (once("12", "007"), ["y"], "text", ("007", "12")),
        (once("yes", "maybe"), ["y"], "text", ("maybe", "yes")),
        (once("y", "n"), ["y"], "flag", ("false", "true")),
        (once(None, "a"), ["y"], "text", ("a",)),
        (once("[1, 2]", "plain"), ["y"], "text", ("[1, 2]", "plain")),
        (once(None, "[1.5, 2]"), ["y[0]", "y[1]"], "number", None),
        (once('{"b": 1}', '{"a": 0.5}'), ["y.a", "y.b"], "number", None),
        (once(["b"], ["a"]), ["y has a", "y has b"], "flag", ("false", "true")),
    ],
)
def test_one_cell_can_decide_a_feature_for_every_part(cells, names, kind, categories):
    features = read(log(y=cells)).schema.features[1:]
    assert [feature.name for feature in features] == names
    assert (features[0].kind, features[0].categories) == (kind, categories)


def test_one_decimal_among_whole_labels_spells_them_all():
    schema = read(log(y=once(1.0, 2.5), action=once(1.0, 2.5, 7)), categorical="y").schema
    assert schema.features[1].categories == ("1.0", "2.5")
    assert repr(schema.action_labels) == "[1.0, 2.5]"


def test_one_text_id_makes_every_id_text():
    ids = [str(i) if i < 39 else "last" for i in INDEX // 3]
    assert read(log(episode=ids)).table["episode"].dtype == pl.String


def test_one_long_episode_sets_the_horizon_and_the_others_ends():
    dataset = read(log(episode=np.minimum(INDEX // 3, 38), step=INDEX))
    assert dataset.objective.horizon == 6
    assert (dataset.summary["terminated"], dataset.summary["cut_off"]) == (38, 1)


def test_skipped_steps_and_the_latest_start_count_over_all_parts():
    dataset = read(log(step=INDEX % 3 + (INDEX % 30 == 2) + 4 * (INDEX // 3 == 7)))
    assert "skips a value 4 times" in said(dataset)
    assert dataset.schema.latest_start == 4


def test_one_date_settles_day_and_month_for_every_part():
    days = [["01/02/2024", "02/01/2024", "03/01/2024"][i % 3] for i in INDEX]
    with pytest.raises(InputError, match="day or month first"):
        read(log(step=days))
    days[-1] = "25/12/2024"
    assert read(log(step=days)).table["state:x"][:3].to_list() == log()["x"][[1, 2, 0]].to_list()


def test_one_cell_settles_the_separator_of_allowed_actions():
    dataset = read(log(action=once("a", "b"), allowed=once("a", "a|b")))
    assert dataset.transitions().allowed.sum(axis=0).tolist() == [ROWS, 1]


@pytest.mark.parametrize("scale", [1, 0.37])
def test_bins_and_joint_actions_are_those_of_all_the_rows(scale):
    doses = np.random.default_rng(1).permutation(ROWS) * scale - 30 * scale
    dataset = read(log(action=doses, b=once("u", "v")), action="action,b", action_bins=4)
    others = np.sort(doses[doses != 0])
    assert dataset.schema.action_edges["action"] == tuple(others[[39, 79]])
    assert len(dataset.schema.combinations) == 6


@settings(max_examples=50)
@given(st.lists(st.lists(st.floats(allow_nan=False), min_size=1), min_size=2, max_size=4))
def test_ranks_across_runs_are_those_of_one_sorted_array(lists):
    whole = np.sort(np.concatenate(lists))
    found = runs.at_ranks([np.sort(values) for values in lists], np.arange(len(whole)))
    np.testing.assert_array_equal(found, whole)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"reward": np.where(INDEX % 7 == 6, np.nan, 1)}, r"row 114, .*\(17 rows are like this"),
        ({"reward": once(1.0, None, 3), "done": once(0, 2)}, "row 20, column 'done'"),
        ({"reward": ["n", "5"] + ["1"] * 118}, "row 120, .*not a number"),
        ({"step": np.minimum(INDEX % 3, 1)}, "row 118 and .*row 119 both have episode = 0"),
        ({"action": once("low", "Low")}, "row 20, .*'Low' looks like another spelling"),
        ({"y": once([1.5, 2.5], [1.5])}, "row 20, .*not of length 2"),
        ({"step": once(INDEX.astype("datetime64[D]").astype(str), "soon", 0)}, "row 120, .*date"),
        ({"copy": log()["reward"].to_numpy().reshape(-1, 3).sum(1).repeat(3)}, "gives away"),
    ],
)
def test_faults_are_counted_over_all_parts_and_the_first_is_named(changes, problem):
    with pytest.raises(InputError, match=problem):
        read(log(**changes).reverse())


def test_values_past_a_limit_are_counted_only_so_far():
    ids = pl.int_range(12_000, eager=True)
    with pytest.raises(InputError, match="over 10,000 different texts, such as 'c0'"):
        read({"episode": ids, "ref": "c" + ids.cast(pl.String), "action": ids % 2, "reward": ids})


def test_a_reward_that_uses_other_rows_is_never_computed_part_by_part(monkeypatch):
    centred = IngestSettings(reward="x - AVG(x)", state="step", step="none")
    assert read_logs(log(), centred).table["reward"].sum() == pytest.approx(0)
    monkeypatch.setattr(buckets, "PART_ROWS", 50)
    with pytest.raises(InputError, match="uses other rows"):
        read_logs(log(), centred)


CHAIN = {"episode": None, "step": None, "x": INDEX / 2, "next_x": (INDEX + 1) / 2}


@pytest.mark.parametrize(
    ("changes", "starts"),
    [
        ({"episode": None, "step": INDEX % 50 + 1}, [0, 50, 100]),
        ({"episode": None, "step": None, "done": np.isin(INDEX, [30, 31, 110])}, [0, 31, 32, 111]),
        (CHAIN | {"done": INDEX == 9}, [0, 10]),
        (CHAIN | {"done": INDEX == 9, "next_x": once((INDEX + 1) / 2, 0.1, 61)}, [0, 10, 62]),
    ],
)
def test_unnamed_episodes_run_on_from_one_chunk_to_the_next(changes, starts):
    assert read(log(**changes)).transitions().first_rows.tolist() == starts


def test_hidden_episodes_are_seen_although_no_chunk_repeats_a_subject():
    with pytest.raises(InputError, match="--episode COLUMN"):
        read(log(episode=None, step=None, patient=INDEX % 40, week=INDEX // 40))


def test_equal_rows_that_stand_alone_are_spread_over_the_parts_in_any_order(monkeypatch):
    monkeypatch.setattr(buckets, "PART_ROWS", 500)
    rows = pl.DataFrame({"x": [0.5] * 1600 + [1.5] * 400, "action": [0, 1] * 1000, "reward": 1})
    dataset = read_logs(rows, IngestSettings())
    shuffled = rows.sample(fraction=1, shuffle=True, seed=0)
    assert read_logs(shuffled, IngestSettings()).parts == dataset.parts
    ends = np.cumsum([part.rows for part in dataset.parts])
    shares = [
        (part > 1).mean() for part in np.split(dataset.table["state:x"].to_numpy(), ends[:-1])
    ]
    assert shares == pytest.approx([0.2] * 4, abs=0.06)


def test_ids_in_a_pattern_give_even_parts_that_follow_no_pattern():
    places = buckets.of_ids(pl.Series(np.arange(8000) * 1024), 8).reshape(-1, 8)
    for column in places.T:
        assert np.bincount(column) == pytest.approx([125] * 8, abs=40)


@pytest.mark.parametrize("quick", [True, False])
def test_a_csv_in_many_blocks_keeps_its_cells_and_row_numbers(tmp_path, monkeypatch, quick):
    monkeypatch.setattr(sheets, "BLOCK_BYTES", 200)
    monkeypatch.setattr(sheets, "_QUICK_BYTES", 0 if quick else 10**6)
    table = log(note=['two\n"lines"', "é"] * 60, code=once("12", "012"))
    (path := tmp_path / "log.csv").write_text("Title\n" + table.write_csv().rstrip(), "cp1252")
    assert_same(read(path, encoding="cp1252"), read(table))
    lines = log(reward=once(1.5, None)).write_csv().splitlines()
    blank = "\n\n" if quick else "\n \n"
    path.write_text(blank.join(lines) + blank)
    with pytest.raises(InputError, match="row 203, column 'reward'"):
        read(path)
    assert read(path, reward="x", state="step").summary["blank_rows"] == ROWS + 1


def test_one_cell_settles_the_decimal_mark_of_a_whole_file(tmp_path):
    log(x=None, reward=INDEX % 2, y=once("1,250", "2,5")).write_csv(tmp_path / "log.csv")
    assert set(read(tmp_path / "log.csv").table["state:y"]) == {1.25, 2.5}


def test_json_lines_may_change_their_types_and_keys_late(tmp_path, monkeypatch):
    records = [row | {"y": 1, "z": {"a": 1}} for row in log().to_dicts()]
    records[100] |= {"y": 2.5, "z": {"b": "u"}, "late": True}
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    whole = read(path)
    monkeypatch.setattr(readers, "JSON_CHARACTERS", 1000)
    assert_same(read(path), whole)
    assert [feature.name for feature in whole.schema.features] == ["x", "y", "z.a", "z.b", "late"]
    path.write_text(path.read_text() + "\n\n{oops\n")
    with pytest.raises(InputError, match="line 122"):
        read(path)


def test_python_objects_are_never_saved():
    table = log().with_columns(thing=pl.Series([object()] * ROWS, dtype=pl.Object))
    assert read(table, ignore="thing").schema.state_columns == ("x",)
    with pytest.raises(InputError, match="packed objects"):
        read(table)


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def elsewhere():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()  # it starts in another working directory than the tests'
        yield pool


@pytest.mark.parametrize("episodes", [True, False])
def test_jobs_may_run_elsewhere_backwards_and_twice(monkeypatch, elsewhere, episodes):
    def each(function, jobs):
        list(elsewhere.map(function, jobs[::-1]))
        return list(elsewhere.map(function, jobs))

    monkeypatch.setattr(buckets, "PART_ROWS", 40)
    table = business(30).with_columns(action="reward", firm=pl.col("episode").str.slice(-1))
    table = table if episodes else table.drop("episode", "step", "done")
    table[:50].write_csv("a.csv")
    table[50:].write_parquet("b.parquet")
    logs, chosen = ["a.csv", "b.parquet"], Settings(group="firm", state="segment,balance")
    here = stage.work(logs, chosen, Path("here"))
    assert stage.work(logs, chosen, Path("there"), each=each) == here
    assert files_in(Path("there")) == files_in(Path("here"))
    assert len(files_in(Path("here"))) == 1 + store.part_count(Path("here")) == 4


class Killed(BaseException):
    pass


@pytest.mark.parametrize("episodes", [True, False])
def test_a_job_may_die_in_the_middle_of_any_file(monkeypatch, episodes):
    rename, deaths = Path.replace, []

    def each(function, jobs):
        for job in jobs:
            reached = set()

            def cut_short(draft, path, reached=reached):
                if path in reached:
                    return rename(draft, path)
                reached.add(path)
                draft.write_bytes(draft.read_bytes()[:10])
                raise Killed

            with mock.patch.object(Path, "replace", cut_short):
                while True:
                    try:
                        result = function(job)
                        break
                    except Killed:
                        deaths.append(job)
            yield result

    monkeypatch.setattr(buckets, "PART_ROWS", 50)
    (log() if episodes else log(episode=None, step=None)).write_csv("log.csv")
    calm = stage.work("log.csv", Settings(), Path("calm"))
    killed = stage.work("log.csv", Settings(), Path("killed"), each=lambda *a: list(each(*a)))
    assert killed == calm
    assert files_in(Path("killed")) == files_in(Path("calm"))
    assert len(deaths) >= 12


def test_no_job_or_result_grows_with_the_rows_of_a_part():
    def largest(rows):
        sizes = []

        def each(function, jobs):
            results = [function(job) for job in jobs]
            sizes.extend(len(pickle.dumps(sent)) for sent in (*jobs, *results))
            return results

        index = np.arange(2 * rows)
        table = {"episode": index // 2, "x": index % 5, "action": np.sin(index), "reward": index}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buckets, "PART_ROWS", rows)
            read_logs(table | {"firm": index // 2}, IngestSettings(group="firm"), each)
        return max(sizes)

    assert largest(20_000) < 1.2 * largest(200)


@pytest.mark.parametrize("text", ["", "episode,x,action,reward\n1,2,0,\n"])
def test_faults_come_back_as_results_and_leave_no_scratch_files(elsewhere, text):
    def each(function, jobs):
        futures = [elsewhere.submit(function, job) for job in jobs]
        assert not any(future.exception() for future in futures)
        return [future.result() for future in futures]

    Path("log.csv").write_text(text)
    with pytest.raises(InputError, match=r"^log.csv"):
        stage.work("log.csv", Settings(), Path("out"), each=each)
    assert not files_in(Path("out"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["table-0", "episodes-0", "part-00000"])
def test_a_full_disk_is_never_blamed_on_the_logs(monkeypatch, name):
    def replacing(path, drafts=None):
        return Path("/dev/full").open("wb") if path.stem == name else usual(path, drafts)

    usual = scratch.replacing
    monkeypatch.setattr(scratch, "replacing", replacing)
    with pytest.raises(OSError, match="No space left"):
        read_logs(log(), IngestSettings())
