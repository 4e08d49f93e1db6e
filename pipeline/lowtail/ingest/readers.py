"""One file as a series of tables, in its own order. Only formats that cannot stream come whole."""

from __future__ import annotations

import csv
import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import polars as pl
import pyarrow as pa
import pyarrow.parquet

from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest import arrays, sheets
from lowtail.ingest.files import LogFile, first_line
from lowtail.ingest.frames import as_frame
from lowtail.ingest.table import Table

Kept = TypeVar("Kept")

UNREADABLE = (
    *(OSError, ValueError, EOFError, TypeError, KeyError, csv.Error, zipfile.BadZipFile),
    *(pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException),
)
JSON_CHARACTERS = 16 << 20
"""How much of a JSON Lines file is parsed at once."""

_PARQUET_ROWS = 100_000
_PARQUET_BUFFER = 1 << 20


def read_file(
    file: LogFile, settings: IngestSettings, keep: Callable[[Iterator[Table]], Kept]
) -> Kept:
    """What `keep` makes of the file's tables. There is at least one, which may be empty."""
    try:
        return keep(_tables(file, settings, quick=True))
    except sheets.IrregularError:
        return keep(_tables(file, settings, quick=False))


def _tables(file: LogFile, settings: IngestSettings, quick: bool) -> Iterator[Table]:
    readers: dict[str, Callable[[], Iterable[Table]]] = {
        "delimited": lambda: sheets.read_delimited(file, settings, quick),
        "workbook": lambda: [_read_workbook(file, settings)],
        "parquet": lambda: _numbered(file, _read_parquet(file)),
        "arrow": lambda: _numbered(file, _read_arrow(file)),
        "json": lambda: _numbered(file, _read_json(file, settings.encoding)),
        "npz": lambda: [arrays.read_npz(file)],
        "hdf5": lambda: [arrays.read_hdf5(file)],
        "minari": lambda: [arrays.read_minari_folder(Path(file.location), file.name)],
    }
    try:
        yield from readers[file.format]()
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"{file} is not {settings.encoding} text. Name its encoding, "
            "such as --encoding cp1252 or --encoding utf-16, or save it as UTF-8."
        ) from error
    except UNREADABLE as error:
        raise InputError(
            f"Cannot read {file}: {first_line(error)}. "
            "Check that the file is complete, and of the kind that its extension says."
        ) from error
    except LookupError as error:
        raise InputError(f"Cannot read {file}: {error}. Check --encoding.") from error


def _read_workbook(file: LogFile, settings: IngestSettings) -> Table:
    from lowtail.ingest.workbooks import read_workbook  # fastexcel loads only when needed

    return read_workbook(file, settings)


def _numbered(file: LogFile, frames: Iterable[pl.DataFrame]) -> Iterator[Table]:
    row = 1
    for frame in frames:
        yield Table.of(frame, file.name, row)
        row += frame.height


def _frames(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pl.DataFrame]:
    yield pl.DataFrame(pa.Table.from_batches([], schema))
    yield from (pl.DataFrame(pa.Table.from_batches([batch])) for batch in batches)


def _read_parquet(file: LogFile) -> Iterator[pl.DataFrame]:
    """A page at a time, since one row group may hold the whole file."""
    with file.open() as stream:
        parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=_PARQUET_BUFFER, pre_buffer=False)
        yield from _frames(parquet.schema_arrow, parquet.iter_batches(_PARQUET_ROWS))


def _read_arrow(file: LogFile) -> Iterator[pl.DataFrame]:
    with file.open() as stream:
        if stream.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            stream.seek(0)
            reader = batches = pa.ipc.open_stream(stream)
        yield from _frames(reader.schema, batches)


def _read_json(file: LogFile, encoding: str) -> Iterator[pl.DataFrame]:
    read, started = 0, False
    with sheets.open_text(file, encoding) as stream:
        while lines := stream.readlines(JSON_CHARACTERS):
            text = "".join(lines).lstrip()
            if text.startswith("[") and not started:
                yield as_frame(json.loads(text + stream.read()))
            elif text:
                yield _unbatched(_json_lines(file, text, enumerate(lines, read + 1)))
            read, started = read + len(lines), started or bool(text)
    if not started:
        raise InputError(f"{file} is empty. Export the logs again.")


def _json_lines(file: LogFile, text: str, lines: Iterable[tuple[int, str]]) -> pl.DataFrame:
    try:
        return pl.read_ndjson(io.StringIO(text), infer_schema_length=None)
    except pl.exceptions.PolarsError:  # Python also writes NaN, and can name the faulty line
        return as_frame([_record(file, number, line) for number, line in lines if line.strip()])


def _record(file: LogFile, number: int, line: str) -> object:
    try:
        return json.loads(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {number}, character {error.colno}: this is not JSON ({error.msg}). "
            "Write one complete record on each line."
        ) from error


def _unbatched(frame: pl.DataFrame) -> pl.DataFrame:
    """RLlib writes a batch of steps on each line: every column of the batch is a list."""
    rewards = frame.get_column("rewards", default=None)
    if rewards is None or rewards.dtype != pl.List:
        return frame
    lists = [cells for cells in frame if cells.dtype == pl.List]
    return frame.explode([c.name for c in lists if (c.list.len() == rewards.list.len()).all()])
