"""Delimited text as spreadsheets save it, and the header that any such table has."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest.files import LogFile
from lowtail.ingest.names import counted
from lowtail.ingest.table import Table

HEAD_LINES = 200
SEPARATORS = ",;\t|"
_PLAIN_NUMBER = re.compile(r"(-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?)?")
_QUICK_BYTES = 1 << 20
_BLOCKS_AT_ONCE = 4
BLOCK_BYTES = 8 << 20
"""How much delimited text is parsed at once. No row may be longer."""


class IrregularError(Exception):
    """The quick way of reading a delimited file failed. Read it again from the start, as text."""


def open_bytes(file: LogFile) -> pa.NativeFile:
    compression = "gzip" if file.name.lower().endswith(".gz") else None
    return pa.input_stream(file.open(), compression, buffer_size=1 << 20)


def open_text(file: LogFile, encoding: str) -> io.TextIOWrapper:
    codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    return io.TextIOWrapper(open_bytes(file), encoding=codec)


def header_index(rows: list[list[str]]) -> int:
    """The first row that is about as full as the fullest. Those above it are titles."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    most = max(filled)
    return next(i for i, count in enumerate(filled) if count >= max(min(2, most), 0.75 * most))


def column_names(header: list[str], source: str) -> list[str]:
    """The header's names, trimmed. A column with none is named as pandas would name it."""
    names = [cell.strip().strip("\ufeff") or f"Unnamed: {i}" for i, cell in enumerate(header)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{source}: more than one column is called '{twice[0]}'. "
            "The table needs one header row, with a different name for each column."
        )
    return names


def with_titles(table: Table, titles: int) -> Table:
    note = f"{table.name}: skipped {counted(titles, 'line')} above the header."
    return table.noting(note) if titles else table


@dataclass(frozen=True)
class _Layout:
    separator: str
    titles: int  # lines above the header
    skipped: int  # lines above the data
    names: list[str]
    rows: list[list[str]]  # the first few


def _layout(file: LogFile, encoding: str) -> _Layout:
    with open_text(file, encoding) as stream:
        lines = list(islice(stream, HEAD_LINES))
    if not "".join(lines).strip():
        raise InputError(f"{file} is empty. Export the logs again.")
    if lines[0].count("\0") > 1:
        raise UnicodeError

    def header_width(separator: str) -> tuple[int, int]:
        """How many lines split into the commonest number of fields, and that number."""
        widths = Counter(len(row) for row in csv.reader(lines, delimiter=separator) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    separator = max(SEPARATORS, key=header_width)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
    at = header_index(list(rows))
    names = column_names(rows[at], file.name)
    return _Layout(separator, ends[at - 1] if at else 0, ends[at], names, list(rows[at + 1 :]))


def read_delimited(file: LogFile, settings: IngestSettings, quick: bool) -> Iterator[Table]:
    """CSV or TSV. Cells stay text until their role is known, so nothing is guessed from a head."""
    layout = _layout(file, settings.encoding)
    if not layout.rows:
        raise InputError(f"{file} has a header but no rows. Export the logs again.")
    with file.open() as stream:
        size = stream.size()
    if quick and size > _QUICK_BYTES and layout.separator != ";" and not settings.decimal:
        block = min(size + 1, _BLOCKS_AT_ONCE * BLOCK_BYTES)
        tables = _read_regular(file, layout, _blocks(file, settings.encoding, block))
    else:
        tables = _read_as_text(file, layout, settings.encoding)
    for table in tables:
        yield with_titles(table, layout.titles)


def _options(
    layout: _Layout, floats: set[str], on_ragged: object = None, quoted: bool = True
) -> dict[str, object]:
    types = {name: pa.float64() if name in floats else pa.string() for name in layout.names}
    return {
        "parse_options": pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=quoted,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        ),
        "convert_options": pyarrow.csv.ConvertOptions(
            column_types=types, null_values=[""], strings_can_be_null=True
        ),
    }


def _read_regular(
    file: LogFile, layout: _Layout, blocks: Iterator[tuple[pa.BufferReader, bool]]
) -> Iterator[Table]:
    """A large file, each block in parallel, with its numbers parsed on the way."""
    full = [row for row in layout.rows if len(row) == len(layout.names)]
    floats = {
        name
        for name, cells in zip(layout.names, zip(*full, strict=True), strict=False)
        if all(map(_PLAIN_NUMBER.fullmatch, cells)) and any("." in cell for cell in cells)
    }
    row, skipped = layout.skipped + 1, layout.skipped
    for block, quoted in blocks:
        reading = pyarrow.csv.ReadOptions(column_names=layout.names, skip_rows=skipped)
        try:
            parsed = pyarrow.csv.read_csv(block, reading, **_options(layout, floats, quoted=quoted))
        except pa.ArrowInvalid as error:
            raise IrregularError from error
        yield Table.of(pl.DataFrame(list(map(_as_integers, pl.DataFrame(parsed)))), file.name, row)
        row, skipped = row + parsed.num_rows, 0


def _blocks(file: LogFile, encoding: str, size: int) -> Iterator[tuple[pa.BufferReader, bool]]:
    """Whole rows in UTF-8, and whether they hold quotes. Arrow's own stream uses only one core."""
    buffer, kept = bytearray(size), 0
    with pa.transcoding_input_stream(open_bytes(file), encoding, "utf-8") as stream:
        while filled := kept + stream.readinto(memoryview(buffer)[kept:]):
            end = filled if filled == kept < len(buffer) else buffer.rfind(b"\n", 0, filled) + 1
            quoted = buffer.find(b'"', 0, filled) >= 0
            quotes = buffer.count(b'"', 0, end) if quoted else 0
            while quotes % 2:  # that line end lies inside a value
                end, later = buffer.rfind(b"\n", 0, end - 1) + 1, end
                quotes -= buffer.count(b'"', end, later)
            if not end:
                raise IrregularError
            yield pa.BufferReader(memoryview(buffer)[:end]), quoted
            buffer[: filled - end], kept = buffer[end:filled], filled - end


def _stream(
    file: LogFile, layout: _Layout, encoding: str, on_ragged: object
) -> Iterator[pl.DataFrame]:
    """Every cell as text. The last frame is empty."""
    reading = pyarrow.csv.ReadOptions(
        column_names=layout.names,
        skip_rows=layout.skipped,
        encoding=encoding,
        block_size=BLOCK_BYTES,
        use_threads=False,  # only one thread can number the rows
    )
    with open_bytes(file) as stream:
        batches = pyarrow.csv.open_csv(stream, reading, **_options(layout, set(), on_ragged))
        yield from (pl.DataFrame(pa.Table.from_batches([batch])) for batch in batches)
        yield pl.DataFrame(pa.Table.from_batches([], batches.schema))


def _as_integers(cells: pl.Series) -> pl.Series:
    """Text as integers, which are quicker to work on, if they give the same text back."""
    if cells.dtype != pl.String or cells[:10].cast(pl.Int64, strict=False).count() == 0:
        return cells
    numbers = cells.cast(pl.Int64, strict=False)
    return numbers if numbers.cast(pl.String).equals(cells) else cells


def _read_as_text(file: LogFile, layout: _Layout, encoding: str) -> Iterator[Table]:
    blank: list[int] = []  # skipped rows that no table has counted yet
    ragged: list[pyarrow.csv.InvalidRow] = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(SEPARATORS + " "):
            ragged.append(row)
            return "error"
        blank.append(row.number)
        return "skip"

    start = layout.skipped + 1
    try:
        for frame in _stream(file, layout, encoding, on_ragged):
            skipped = np.array(blank, int)
            rows = np.arange(start, start + frame.height + len(skipped))
            rows = np.setdiff1d(rows, skipped, assume_unique=True)[: frame.height]
            start = rows[-1] + 1 if len(rows) else start
            counted_here = int((skipped < start).sum()) if len(rows) else 0
            del blank[:counted_here]
            table = Table.of(frame.with_columns(_unquoted(frame)), file.name, rows)
            table = replace(table, blank_rows=counted_here, regional=layout.separator == ";")
            yield table
    except pa.ArrowInvalid as error:
        if not ragged:
            raise (UnicodeError() if "UTF8" in str(error) else error) from error
        raise _ragged(file, layout, ragged[0]) from error
    yield replace(table, blank_rows=len(blank))  # the last table is empty


def _ragged(file: LogFile, layout: _Layout, row: pyarrow.csv.InvalidRow) -> InputError:
    return InputError(
        f"{file}, row {row.number}: {row.text[:60]!r} has "
        f"{counted(row.actual_columns, 'field')}, but the header has {row.expected_columns}. "
        f"Complete or remove the row, and quote any value that holds {layout.separator!r}."
    )


def _unquoted(frame: pl.DataFrame) -> list[pl.Series]:
    """Quotes that follow a space after the separator are still in their cells."""
    spaced = [cells for cells in frame if cells.str.starts_with(' "').any()]
    return [cells.str.replace(r'^ "(.*)"$', "$1") for cells in spaced]
