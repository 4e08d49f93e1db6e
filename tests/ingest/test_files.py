"""Every format, and tables as people save them."""

import gzip
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from ingest.samples import assert_same, business, plain, read
from lowtail.errors import InputError
from lowtail.ingest import source_digest

WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "tsv": lambda log, path: log.write_csv(path, separator="\t"),
    "csv.gz": lambda log, path: path.write_bytes(gzip.compress(log.write_csv().encode())),
    "CSV": lambda log, path: log.write_csv(path, separator=";", decimal_comma=True),
    "parquet": pl.DataFrame.write_parquet,
    "arrow": pl.DataFrame.write_ipc,
    "arrows": pl.DataFrame.write_ipc_stream,
    "jsonl": pl.DataFrame.write_ndjson,
    "json": pl.DataFrame.write_json,
    "xlsx": pl.DataFrame.write_excel,
}


@pytest.fixture(scope="module")
def clean():
    return read(business())


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_same_dataset(tmp_path, clean, suffix):
    WRITERS[suffix](business(), path := tmp_path / f"log [1].{suffix}")
    assert_same(read(path), clean)


def test_every_kind_of_frame_gives_the_same_dataset(clean):
    log = business()
    indexed = log.to_pandas().astype({"segment": "category", "action": object})
    frames = [log.lazy(), log.to_arrow(), log.to_dicts(), indexed.set_index(["episode", "step"])]
    for frame in frames:
        assert_same(read(frame), clean)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 999), st.lists(st.sampled_from(list(WRITERS)), min_size=1, max_size=3))
def test_shuffling_splitting_and_resaving_change_nothing(seed, suffixes):
    log = business(episodes=3 + seed % 5, seed=seed)
    shuffled = log.sample(fraction=1, shuffle=True, seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        for i, suffix in enumerate(suffixes):
            WRITERS[suffix](shuffled.gather_every(len(suffixes), i), Path(folder, f"{i}.{suffix}"))
        assert_same(read(f"{folder}/*"), read(log))


def european(text):
    log = business().with_columns(
        pl.col("balance", "reward").map_elements(
            lambda value: f"{value:,}".translate(str.maketrans(",.", ".,")), pl.String
        )
    )
    return log.write_csv(separator=";")


SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "title rows": lambda text: "Offers, second quarter\n\n" + text,
    "blank rows": lambda text: text.replace("\n002", "\n\n  \n,,,,,,,,\n002") + "\n\n",
    "spaces": lambda text: text.replace(",", " , "),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "NA": lambda text: text.replace(",,", ",NA,"),
    "NULL": lambda text: text.replace(",,", ",NULL,"),
    "TRUE and no": lambda text: text.replace("true", "TRUE").replace("false", "no"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "grouped digits and decimal commas": european,
}


@pytest.mark.parametrize("how", SAVED)
def test_a_csv_as_people_save_it(tmp_path, clean, how):
    (tmp_path / "log.csv").write_bytes(SAVED[how](business().write_csv()).encode())
    assert_same(read(tmp_path / "log.csv"), clean)


def test_headers_match_in_any_case(clean):
    shouted = read(business().rename(lambda name: f" {name.upper()} "), reward="reward")
    assert shouted.table.rename(str.lower).equals(clean.table)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(tmp_path, clean, encoding):
    (path := tmp_path / "log.csv").write_text(business().write_csv(), encoding=encoding)
    with pytest.raises(InputError, match="--encoding"):
        read(path)
    assert_same(read(path, encoding=encoding), clean)


def test_one_id_in_several_spellings_is_one_episode():
    assert_same(read(plain(episode=["0", " 0", "1", "１", "1.0"])), read(plain()))


def test_007_and_7_are_different_episodes(tmp_path):
    plain(episode=["007", "007", "7", "7", "7"]).write_csv(tmp_path / "log.csv")
    assert read(tmp_path / "log.csv").summary["episodes"] == 2


@pytest.mark.parametrize(("usual", "late", "value"), [("1", "2.5", 2.5), ("1.5", "NA", np.nan)])
def test_a_value_that_first_appears_late_in_a_large_file(tmp_path, usual, late, value):
    lines = [f"{i // 10},{usual},{i % 2},1\n" for i in range(100_000)]
    (path := tmp_path / "log.csv").write_text(
        "episode,x,action,reward\n" + "".join(lines) + f"10000,{late},0,1\n"
    )
    np.testing.assert_array_equal(read(path).transitions().states[-2:, 0], [float(usual), value])


HEADER = "episode,x,action,reward\n"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (HEADER + "1,2,0,1\n\n1,2,0\n", "row 4: .* 3 fields"),
        (HEADER + "1,2,0,1,5\n1,2,0,1\n1,2,0,1\n", "row 2: .* 5 fields"),
        ("Title\n" + HEADER + "1,2,0,1\n \n\n1,2,0,x\n", "row 6, column 'reward'"),
        (HEADER + '1,2,0,"1,234"\n1,2,1,5\n', "row 2.*--decimal"),
        ("episode;x;action;reward\n1;2;0;950\n1;2;1;2.910\n", "row 3.*--decimal"),
        (HEADER + "1,2,0,1\n1,2,1,1\nTotal,4,1,2\n", "row 4.*totals"),
        ("episode,x,x,action,reward\n1,2,3,0,1\n", "more than one column is called 'x'"),
    ],
)
def test_a_faulty_csv_names_the_cause(tmp_path, text, problem):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=f"log.csv.*{problem}"):
        read(tmp_path / "log.csv")


@pytest.mark.parametrize(("decimal", "reward"), [("point", 1234), ("comma", 1.234)])
def test_the_decimal_mark_can_be_named(tmp_path, decimal, reward):
    (tmp_path / "log.csv").write_text(HEADER + '1,2,0,"1,234"\n')
    assert read(tmp_path / "log.csv", decimal=decimal).table["reward"][0] == reward


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "xlsx", "csv.gz"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    WRITERS[suffix](business(), path := tmp_path / f"log.{suffix}")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=f"log.{suffix}"):
        read(path)


def test_a_workbook_with_titles_and_several_sheets(tmp_path, clean):
    with xlsxwriter.Workbook(path := tmp_path / "log.xlsx") as book:
        plain(reward=[1, 2, None, 4, 5]).write_excel(book, "Old", position="A3")
        business().write_excel(book, "Offers", position="B4")
        book.get_worksheet_by_name("Offers").write("B2", "Offers made")
    with pytest.raises(InputError, match=r"Old, Offers.*--sheet"):
        read(path)
    assert_same(read(path, sheet="offers"), clean)
    with pytest.raises(InputError, match="row 6, column 'reward'"):
        read(path, sheet="Old")


def with_formula(path, column, shown):
    """A log whose third row of data, on row 6 of the sheet, has a formula that failed."""
    log = plain(tier=["a", "b", "a", "b", "a"], action=["up", "down", "down", "up", "down"])
    with xlsxwriter.Workbook(path) as book:
        log.write_excel(book, position="B3")
        book.worksheets()[0].write_formula(5, 1 + log.columns.index(column), "=1/0", None, shown)
    return log


@pytest.mark.parametrize("column", ["episode", "x", "tier", "action", "reward"])
@pytest.mark.parametrize("shown", ["#DIV/0!", "#NAME?"])
def test_a_failed_formula_is_named(tmp_path, column, shown):
    with_formula(path := tmp_path / "log.xlsx", column, shown)
    with pytest.raises(InputError) as caught:
        read(path)
    assert f"row 6, column '{column}': '{shown}' is a formula's error" in str(caught.value)


def test_a_failed_formula_saved_as_text_is_no_label(tmp_path):
    plain(action=["a", "b", "#REF!", "a", "b"]).write_csv(path := tmp_path / "log.csv")
    with pytest.raises(InputError, match="row 4, column 'action': '#REF!' is a formula's error"):
        read(path)


def test_a_failed_formula_may_be_ignored_or_mean_not_measured(tmp_path):
    log = with_formula(path := tmp_path / "log.xlsx", "x", "#NAME?")
    assert_same(read(path, ignore="x"), read(log.drop("x")))
    with_formula(path, "x", "#N/A")
    assert read(path).table["state:x"].to_list() == [0.5, 1.5, None, 3.5, 4.5]


def test_a_folder_is_its_tables_and_they_must_agree(tmp_path, clean):
    business().head(4).write_csv(tmp_path / "a.csv")
    business()[4:, ::-1].write_parquet(tmp_path / "b.parquet")
    (tmp_path / "README.txt").write_text("Exported on Monday")
    assert_same(read(tmp_path), clean)
    business().drop("tickets").write_csv(tmp_path / "c.csv")
    with pytest.raises(InputError, match=r"c.csv lacks .*tickets"):
        read(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "d.csv")


def test_the_digest_follows_the_content(tmp_path):
    for name, log in {"a": business(), "b": business(), "c": business(seed=1)}.items():
        log.write_csv(tmp_path / f"{name}.csv")
    a, b, c = (source_digest(tmp_path / f"{name}.csv") for name in "abc")
    assert a == b != c
    assert source_digest(business()) == source_digest(business()) != source_digest(business(seed=1))
