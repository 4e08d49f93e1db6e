"""Any supported source as one `Table`."""

from __future__ import annotations

import csv
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs
import pyarrow as pa

from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest import arrays, sheets
from lowtail.ingest.cells import SPACES
from lowtail.ingest.decimals import respell_numbers
from lowtail.ingest.files import format_of, is_paths, list_files
from lowtail.ingest.names import bare, listed
from lowtail.ingest.roles import SYNONYMS
from lowtail.ingest.table import FILE, ROW, Table

_UNREADABLE = (
    *(OSError, ValueError, EOFError, TypeError, KeyError, csv.Error, zipfile.BadZipFile),
    *(pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException),
)


def read_table(source: object, settings: IngestSettings) -> Table:
    """The rows of `source` in its own order, less the blank ones."""
    if is_paths(source):
        tables = [_tidy(_read_file(path, settings), settings) for path in list_files(source)]
        table = tables[0] if len(tables) == 1 else _stack(tables, source)
    else:
        table = _tidy(in_memory(source), settings)
    if not len(table):
        raise InputError(f"{table.name} has no rows. Export the logs again.")
    return table


def in_memory(source: Any, name: str = "the table") -> Table:
    """A frame, columns, records, or a Minari or d3rlpy dataset."""
    if hasattr(source, "iterate_episodes"):
        return arrays.read_minari(source)
    if hasattr(source, "episodes") and hasattr(source, "transition_count"):
        return arrays.read_d3rlpy(source)
    try:
        frame = _as_frame(source)
    except _UNREADABLE as error:
        raise InputError(
            f"Cannot read {name} from a {type(source).__name__}: {_first_line(error)}. "
            "Pass a path, or a polars, pandas or Arrow table."
        ) from error
    return Table.of(frame, name)


def _as_frame(source: Any) -> pl.DataFrame:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy().collect()
    if hasattr(source, "reset_index"):
        return _from_pandas(source)
    if isinstance(source, Mapping):
        return pl.DataFrame([_column(str(name), values) for name, values in source.items()])
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        names = dict.fromkeys(name for row in source for name in row)
        return _as_frame({name: [row.get(name) for row in source] for name in names})
    if hasattr(source, "__arrow_c_stream__"):
        return pl.DataFrame(source)
    raise TypeError("it is not a table")


def _column(name: str, values: Any) -> pl.Series:
    if hasattr(values, "ndim") and values.dtype != object:
        return arrays.series_of(name, values)
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in values]
    return pl.Series(name, [None if cell != cell else cell for cell in cells], strict=False)


def _from_pandas(frame: Any) -> pl.DataFrame:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    names = sheets.column_names([str(name) for name in frame.columns], "the table")
    return pl.DataFrame(
        [
            _column(name, cells.where(cells.notna(), None))
            if cells.dtype == object
            else pl.Series(name, cells)
            for name, (_, cells) in zip(names, frame.items(), strict=True)
        ]
    )


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _read_file(path: Path, settings: IngestSettings) -> Table:
    readers = {
        "delimited": lambda: sheets.read_delimited(path, settings),
        "workbook": lambda: sheets.read_workbook(path, settings),
        "parquet": lambda: Table.of(pl.read_parquet(path, glob=False), str(path)),
        "arrow": lambda: _read_arrow(path),
        "json": lambda: _read_json(path, settings.encoding),
        "npz": lambda: arrays.read_npz(path),
        "hdf5": lambda: arrays.read_hdf5(path),
        "minari": lambda: arrays.read_minari_folder(path),
    }
    try:
        return readers[format_of(path)]()
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {settings.encoding} text. Name its encoding, "
            "such as --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
        ) from error
    except _UNREADABLE as error:
        raise InputError(
            f"Cannot read {path}: {_first_line(error)}. "
            "Check that the file is complete, and of the kind that its extension says."
        ) from error
    except LookupError as error:
        raise InputError(f"Cannot read {path}: {error}. Check --encoding.") from error


def _read_arrow(path: Path) -> Table:
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"
    frame = pl.read_ipc_stream(path) if is_stream else pl.read_ipc(path.read_bytes())
    return Table.of(frame, str(path))


def _read_json(path: Path, encoding: str) -> Table:
    with sheets.open_text(path, encoding) as stream:
        text = stream.read()
    if not text.strip():
        raise InputError(f"{path} is empty. Export the logs again.")
    if text.lstrip().startswith("["):
        return Table.of(_as_frame(json.loads(text)), str(path))
    try:
        frame = pl.read_ndjson(io.StringIO(text), infer_schema_length=None)
    except pl.exceptions.PolarsError:  # Python also writes NaN, and can name the faulty line
        lines = enumerate(text.split("\n"), 1)
        frame = _as_frame([_record(path, number, line) for number, line in lines if line.strip()])
    return Table.of(_unbatched(frame), str(path))


def _record(path: Path, number: int, line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {number}, character {error.colno}: this is not JSON ({error.msg}). "
            "Write one complete record on each line."
        ) from error


def _unbatched(frame: pl.DataFrame) -> pl.DataFrame:
    """RLlib writes a batch of steps on each line: every column of the batch is a list."""
    rewards = frame.get_column("rewards", default=None)
    if rewards is None or rewards.dtype != pl.List:
        return frame
    lists = [cells for cells in frame if cells.dtype == pl.List]
    return frame.explode([c.name for c in lists if (c.list.len() == rewards.list.len()).all()])


def _tidy(table: Table, settings: IngestSettings) -> Table:
    frame = table.frame.clone()
    frame.columns = sheets.column_names(frame.columns, table.name)
    for name in frame.columns:
        if name.startswith("^") and name.endswith("$"):  # polars takes it for a pattern
            raise InputError(f"{table.name} has a column named {name}. Remove its ^ or its $.")
    frame = frame.with_columns((cs.categorical() | cs.enum()).cast(pl.String))
    table = _without_blank_rows(table.having(frame))
    if not len(table) or not table.columns:
        return table
    first = table[table.columns[0]]
    if first.dtype == pl.String and bare(first[-1] or "").rstrip(":s") in ("total", "grandtotal"):
        table.refuse(
            first.is_unique() & (first == first[-1]), first, "{} is a row of totals. Remove it."
        )
    lists = (bare(settings.allowed or ""), *SYNONYMS["allowed"])
    return respell_numbers(table, settings.decimal, [c for c in table.columns if bare(c) in lists])


def _without_blank_rows(table: Table) -> Table:
    blank = pl.repeat(True, len(table), eager=True)
    for cells in sorted((table[c] for c in table.columns), key=lambda c: c.dtype == pl.String):
        empty = cells.str.strip_chars(SPACES) == "" if cells.dtype == pl.String else cells.is_null()
        blank &= empty.fill_null(True)
        if not blank.any():
            return table
    kept = table.frame.filter(~blank)
    return replace(table, frame=kept, blank_rows=table.blank_rows + len(table) - kept.height)


def _stack(tables: list[Table], source: object) -> Table:
    """Files with the same columns, in any order and letter case, one below the other."""
    first = tables[0]
    frames: list[pl.DataFrame] = []
    for index, table in enumerate(tables):
        for has, lacks in ((first, table), (table, first)):
            if absent := [c for c in has.columns if not lacks.find(c)]:
                raise InputError(
                    f"{lacks.name} lacks columns that {has.name} has: {listed(absent)}. "
                    "Give every file the same columns, or select the logs with a glob."
                )
        columns = [table[table.require(c, "the logs")].alias(c) for c in first.columns]
        frame = pl.DataFrame([*columns, table[FILE] + index, table[ROW]])
        frames += [frame] if len(table) or not frames else []
    try:
        stacked = pl.concat(frames, how="vertical_relaxed")
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"The files of {source} give one column different types: {_first_line(error)}. "
            "Export them all in one way."
        ) from error
    return Table(
        stacked,
        listed(source, 3) if isinstance(source, list | tuple) else str(source),
        tuple(table.name for table in tables),
        sum(table.blank_rows for table in tables),
        tuple(note for table in tables for note in table.notes),
    )
