"""The table on one sheet of a workbook."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

import fastexcel
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest.cells import FORMULA_ERRORS
from lowtail.ingest.files import LogFile
from lowtail.ingest.names import fold, listed
from lowtail.ingest.sheets import HEAD_LINES, column_names, header_index, with_titles
from lowtail.ingest.table import Table


def read_workbook(file: LogFile, settings: IngestSettings) -> Table:
    whole = file.whole()
    try:
        book = fastexcel.read_excel(whole.getvalue() if isinstance(whole, io.BytesIO) else whole)
        heads = {}
        for name in book.sheet_names:
            sheet = book.load_sheet(
                name, header_row=None, skip_rows=0, n_rows=HEAD_LINES, dtypes="string"
            )
            heads[name] = sheet.visible == "visible", sheet.to_polars().fill_null("")
        name = _choose_sheet(file, heads, settings.sheet)
        rows = [list(row) for row in heads[name][1].rows()]
        at = header_index(rows)
        frame = _cells(book, name, at)
    except fastexcel.FastExcelError as error:
        raise ValueError(error) from error
    if frame.is_empty():
        raise InputError(f"{file} has a header but no rows. Export the logs again.")
    frame.columns = column_names(rows[at], file.name)
    return with_titles(replace(Table.of(frame, file.name, at + 2), regional=True), at)


def _cells(book: fastexcel.ExcelReader, name: str, header: int) -> pl.DataFrame:
    """A formula's error is kept as the text that a spreadsheet shows, and would save as CSV."""
    load = partial(book.load_sheet, name, header_row=header, schema_sample_rows=None)
    with suppress(fastexcel.CalamineCellError):  # some errors keep a column from having a type
        cells, errors = load().to_arrow_with_errors()
        if not _formula_errors(errors):
            return pl.DataFrame(cells)
    cells, errors = load(dtypes="string").to_arrow_with_errors()
    found = _formula_errors(errors)
    frame = load(dtypes={cells.schema.names[column]: "string" for column in found}).to_polars()
    return frame.with_columns(
        frame.to_series(column).scatter(list(shown), list(shown.values()))
        for column, shown in found.items()
    )


def _formula_errors(errors: fastexcel.CellErrors | None) -> dict[int, dict[int, str]]:
    """By column and row. #N/A is left empty, since it is how a sheet says "not measured"."""
    found = defaultdict[int, dict[int, str]](dict)
    for error in errors.errors if errors else ():
        if (kind := re.search(r"got 'Error\((\w+)\)'", error.detail)) and kind[1] != "NA":
            row, column = error.offset_position
            found[column][row] = FORMULA_ERRORS.get(kind[1], FORMULA_ERRORS["Other"])
    return found


def _choose_sheet(
    file: LogFile, heads: dict[str, tuple[bool, pl.DataFrame]], wish: str | None
) -> str:
    if wish is None:
        found = [name for name, (visible, head) in heads.items() if visible and min(head.shape) > 1]
    else:
        found = [name for name in heads if fold(name) == fold(wish) and heads[name][1].height]
    if len(found) == 1:
        return found[0]
    problem = "more than one sheet with a table" if found else "no table"
    problem += "" if wish is None else f" on a sheet called '{wish}'"
    raise InputError(
        f"{file} has {problem}. Its sheets are: {listed(heads)}. Name one with --sheet."
    )
