"""The logs on disk in their own order, in chunks that each fit in memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest import scratch
from lowtail.ingest.files import LogFile, is_paths, list_files
from lowtail.ingest.peers import Each, Peers, settle
from lowtail.ingest.readers import read_file
from lowtail.ingest.sources import (
    aligned,
    cleaned,
    in_memory,
    joined,
    require_rows,
    respelt,
    stacked,
)
from lowtail.ingest.table import Table


@dataclass(frozen=True)
class _Piece:
    path: Path
    rows: int


@dataclass(frozen=True)
class _Stored:
    """One file's pieces."""

    head: Table  # its first row, under the types, notes and count of blank rows of the whole file
    pieces: list[_Piece]


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of the logs."""

    heading: Table  # no rows, but the columns, types, files and notes of the whole logs
    pieces: tuple[tuple[int, Table, Path], ...]  # each with its file's index and head
    rows: int

    def load(self, peers: Peers | None = None) -> Table:
        frames = [
            aligned(_conformed(head, path), self.heading, index)
            for index, head, path in self.pieces
        ]
        frame = pl.concat([self.heading.frame, *frames], how="vertical_relaxed")
        return replace(self.heading, frame=frame, peers=peers or Peers())


def read_chunks(
    source: object, settings: IngestSettings, rows: int, folder: Path, each: Each
) -> list[Chunk]:
    """Copy `source` into `folder`, as chunks of up to `rows` rows. A job reads each file."""
    if is_paths(source):
        jobs = [(f, settings, rows, folder / f"file-{i}") for i, f in enumerate(list_files(source))]
        files = list(map(_raised, each(_store_file, jobs)))
    else:
        files = [_store(settings, rows, folder / "table", [in_memory(source)])]
    heading = require_rows(stacked([file.head for file in files], source))
    heading = heading.having(heading.frame.clear())
    chunks = [Chunk(heading, (), 0)]
    for index, file in enumerate(files):
        for piece in file.pieces:
            if chunks[-1].rows + piece.rows > rows:
                chunks.append(Chunk(heading, (), 0))
            pieces = (*chunks[-1].pieces, (index, file.head, piece.path))
            chunks[-1] = Chunk(heading, pieces, chunks[-1].rows + piece.rows)
    return chunks


def _store_file(job: tuple[LogFile, IngestSettings, int, Path]) -> _Stored | InputError:
    file, settings, rows, stem = job
    try:
        return read_file(file, settings, partial(_store, settings, rows, stem))
    except InputError as error:
        return error


def _raised(result: _Stored | InputError) -> _Stored:
    if isinstance(result, InputError):
        raise result
    return result


def _store(settings: IngestSettings, rows: int, stem: Path, tables: Iterable[Table]) -> _Stored:
    heads, pieces = [], list[_Piece]()
    for table in map(cleaned, tables):
        heads.append(table.having(_storable(table.frame.clear(min(1, len(table))))))
        for frame in map(_storable, table.frame.iter_slices(rows)):
            path = stem.with_name(f"{stem.name}-{len(pieces)}.arrow")
            pieces.append(_Piece(scratch.save(frame, path), frame.height))
    head = joined(heads)
    head = head.having(head.frame.head(1))
    if not pieces or pl.String not in head.frame.dtypes:
        return _Stored(head, pieces)
    jobs = [(head, piece, settings) for piece in pieces]
    done = settle(_respell, jobs, map, stem.parent)
    return _Stored(replace(head, notes=done[0][1]), [piece for piece, _ in done])


def _storable(frame: pl.DataFrame) -> pl.DataFrame:
    """Python objects are never saved. Empty bytes stand for them, and are refused as they are."""
    return frame.with_columns(
        pl.when(cells.is_not_null()).then(pl.lit(b"")).alias(cells.name)
        for cells in frame
        if cells.dtype == pl.Object
    )


def _conformed(head: Table, path: Path) -> Table:
    """A piece with the columns and types of its whole file."""
    frames = [head.frame.clear(), scratch.load(path)]
    return head.having(pl.concat(frames, how="diagonal_relaxed"))


def _respell(
    job: tuple[Table, _Piece, IngestSettings], peers: Peers
) -> tuple[_Piece, tuple[str, ...]]:
    head, piece, settings = job
    table = replace(_conformed(head, piece.path), peers=peers)
    plain = respelt(table, settings)
    if plain is not table:
        piece = _Piece(scratch.save(plain.frame, piece.path.with_suffix(".plain")), piece.rows)
    return piece, plain.notes
