"""Scoring a table, and the files that are written from it."""

import csv
import io
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest

import lowtail
import worlds
from lowtail import api
from lowtail.api.table import act, as_csv, write_table
from lowtail.errors import InputError

LABELS = {0: "=safe()", 1: "007"}
ROWS = """\
id,shortfall,step,reward_so_far,allowed
0012,0,0,0,=safe()|007
1e5,1,2,-3.5,=safe()|007
@me,1,1,2,007
x,900,1,2,007
"""


def cells(text):
    return list(csv.reader(io.StringIO(text)))


def test_each_row_keeps_its_cells_and_gains_the_live_policys_decision(untracked):
    logs = worlds.log(worlds.GAMBLE, 300, 3).drop("next_obs_0").rename({"obs_0": "shortfall"})
    api.ingest(logs.with_columns(pl.col("action").replace_strict(LABELS)), "run", updates=20)
    api.fit("run")
    api.plan("run")
    Path("rows.csv").write_text(ROWS)
    scored = act("run", "rows.csv")
    live = lowtail.load_policy("run").decide([[0], [1]], [0, 2], [0, -3.5])
    assert scored["recommended_action"].to_list() == [*live.actions, "007", "007"]
    assert scored["runner_up_action"].to_list() == [*live.runner_up, None, None]
    assert scored["recommended_shortfall"][:2].to_list() == pytest.approx(live.shortfall)
    assert scored["recommended_shortfall"][3] is None
    assert scored["supported"].to_list() == [True, True, True, False]
    written = cells(as_csv(scored))[1:]
    assert [row[0] for row in written] == ["0012", "1e5", "'@me", "x"]
    assert set(written[0][5:7]) == {"'=safe()", "007"}
    with pytest.raises(InputError, match="already have a column named recommended_action"):
        act("run", scored)


def test_a_spreadsheet_finds_nothing_to_run_and_numbers_stay_numbers():
    risky, harmless = ["=1+1", " +A1", "-inf", "@x", "\tx"], ["-3", "+2.5", "a=b", 'a,"b"\nc']
    table = pl.DataFrame({"=a": risky + harmless, "'=a": -1.5})
    header, *rows = cells(as_csv(table))
    assert header == ["'=a", "'=a"]
    assert rows == [[text, "-1.5"] for text in [f"'{each}" for each in risky] + harmless]


def test_cells_that_csv_lacks_become_text():
    table = pl.DataFrame({"list": [["é", "b"]], "wait": [timedelta(hours=2)], "key": [b"\xff"]})
    assert cells(as_csv(table))[1] == ['["é", "b"]', "PT2H", "ff"]


def test_a_file_has_the_format_of_its_name_or_is_not_written():
    table = pl.DataFrame({"id": ["=1"]})
    write_table(table, Path("a.PARQUET"))
    write_table(table, Path("a.csv"))
    assert pl.read_parquet("a.PARQUET").equals(table)
    assert Path("a.csv").read_bytes() == b"id\n'=1\n"
    for name in ("a.xlsx", "absent/a.csv", "a.csv/b.csv"):
        with pytest.raises(InputError, match="--out"):
            write_table(table, Path(name))
    assert sorted(map(str, Path().iterdir())) == ["a.PARQUET", "a.csv"]
