"""Any supported source as one `Table`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import polars as pl
import polars.selectors as cs

from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest import arrays, sheets
from lowtail.ingest.cells import SPACES
from lowtail.ingest.decimals import respell_numbers
from lowtail.ingest.files import first_line, is_paths, list_files
from lowtail.ingest.frames import as_frame
from lowtail.ingest.names import bare, listed
from lowtail.ingest.readers import UNREADABLE, read_file
from lowtail.ingest.roles import SYNONYMS
from lowtail.ingest.table import FILE, ROW, Table


def read_table(source: object, settings: IngestSettings, *, as_written: bool = False) -> Table:
    """All the rows of `source` in memory, in its own order, less the blank ones."""

    def tidy(tables: Iterable[Table]) -> Table:
        whole = joined([cleaned(table) for table in tables])
        return whole if as_written else respelt(whole, settings)

    if not is_paths(source):
        return require_rows(tidy([in_memory(source)]))
    return require_rows(stacked([read_file(f, settings, tidy) for f in list_files(source)], source))


def require_rows(table: Table) -> Table:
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
        frame = as_frame(source)
    except UNREADABLE as error:
        raise InputError(
            f"Cannot read {name} from a {type(source).__name__}: {first_line(error)}. "
            "Pass a path, or a polars, pandas or Arrow table."
        ) from error
    return Table.of(frame, name)


def cleaned(table: Table) -> Table:
    """Any stretch of a file, with plain column names and no blank rows."""
    frame = table.frame.clone()
    frame.columns = sheets.column_names(frame.columns, table.name)
    for name in frame.columns:
        if name.startswith("^") and name.endswith("$"):  # polars takes it for a pattern
            raise InputError(f"{table.name} has a column named {name}. Remove its ^ or its $.")
    frame = frame.with_columns((cs.categorical() | cs.enum()).cast(pl.String))
    return _without_blank_rows(table.having(frame))


def joined(tables: list[Table]) -> Table:
    """The stretches of one file as one table. In JSON Lines, they may differ in their columns."""
    first = tables[0]
    if len(tables) == 1:
        return first
    try:
        frame = pl.concat([table.frame for table in tables], how="diagonal_relaxed")
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{first.name} gives one column different types: {first_line(error)}. "
            "Write every record in one way."
        ) from error
    frame = frame.select(pl.exclude(FILE, ROW), FILE, ROW)
    return replace(first, frame=frame, blank_rows=sum(table.blank_rows for table in tables))


def respelt(table: Table, settings: IngestSettings) -> Table:
    """A file, or a share of one, with its numbers written plainly."""
    if not len(table) or not table.columns:
        return table
    first = table[table.columns[0]]
    word = first.dtype == pl.String and table.peers.agree("last", first[-1], _total_word)
    if word and table.peers.agree("totals", int((first == word).sum()), sum) == 1:
        table.refuse(first == word, first, "{} is a row of totals. Remove it.")
    lists = (bare(settings.allowed or ""), *SYNONYMS["allowed"])
    return respell_numbers(table, settings.decimal, [c for c in table.columns if bare(c) in lists])


def _total_word(lasts: list[str | None]) -> str | None:
    return lasts[-1] if bare(lasts[-1] or "").rstrip(":s") in ("total", "grandtotal") else None


def _without_blank_rows(table: Table) -> Table:
    blank = pl.repeat(True, len(table), eager=True)
    for cells in sorted((table[c] for c in table.columns), key=lambda c: c.dtype == pl.String):
        empty = cells.str.strip_chars(SPACES) == "" if cells.dtype == pl.String else cells.is_null()
        blank &= empty.fill_null(True)
        if not blank.any():
            return table
    kept = table.frame.filter(~blank)
    return replace(table, frame=kept, blank_rows=table.blank_rows + len(table) - kept.height)


def stacked(tables: list[Table], source: object) -> Table:
    """Files with the same columns, in any order and letter case, one below the other."""
    first = tables[0]
    if len(tables) == 1:
        return first
    frames: list[pl.DataFrame] = []
    for index, table in enumerate(tables):
        for has, lacks in ((first, table), (table, first)):
            if absent := [c for c in has.columns if not lacks.find(c)]:
                raise InputError(
                    f"{lacks.name} lacks columns that {has.name} has: {listed(absent)}. "
                    "Give every file the same columns, or select the logs with a glob."
                )
        frames += [aligned(table, first, index)] if len(table) or not frames else []
    try:
        frame = pl.concat(frames, how="vertical_relaxed")
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"The files of {source} give one column different types: {first_line(error)}. "
            "Export them all in one way."
        ) from error
    return Table(
        frame,
        listed(source, 3) if isinstance(source, list | tuple) else str(source),
        tuple(table.name for table in tables),
        sum(table.blank_rows for table in tables),
        tuple(note for table in tables for note in table.notes),
    )


def aligned(table: Table, first: Table, index: int) -> pl.DataFrame:
    """The rows of the file at `index`, under the column names of the `first`."""
    columns = [table[table.require(c, "the logs")].alias(c) for c in first.columns]
    return pl.DataFrame([*columns, table[FILE] + index, table[ROW]])
