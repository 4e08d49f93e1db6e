"""Building each bucket and writing it as a part of the dataset."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.transitions import Array
from lowtail.ingest import scratch
from lowtail.ingest.account import Tally, tally
from lowtail.ingest.build import Reading, build
from lowtail.ingest.dataset import GROUP_INDEX, NEXT, STATE, PartRecord, part_path
from lowtail.ingest.dealing import by_content, deal
from lowtail.ingest.digest import frame_digest
from lowtail.ingest.episodes import Layout, with_episodes
from lowtail.ingest.features import labelled
from lowtail.ingest.peers import Each, Peers, settle
from lowtail.ingest.roles import Roles
from lowtail.ingest.survey import Surveyed, spill
from lowtail.ingest.table import Table


@dataclass(frozen=True)
class Order:
    """What every job is told."""

    heading: Table
    roles: Roles
    settings: IngestSettings
    layout: Layout
    buckets: int
    groups: Path | None  # all of them, sorted, where a part cannot number its own
    scratch: Path
    parts: Path


@dataclass(frozen=True)
class Written:
    reading: Reading
    record: PartRecord
    tally: Tally


def write_episodes(order: Order, chunks: list[Surveyed], each: Each) -> list[Written]:
    files, sizes = spill(chunks, order.buckets, order.scratch, each)
    _discard(chunks)
    jobs = [(order, files, bucket) for bucket in np.flatnonzero(sizes).tolist()]
    return settle(_write_bucket, jobs, each, order.scratch)


def _discard(chunks: list[Surveyed]) -> None:
    for surveyed in chunks:
        for _, _, path in surveyed.chunk.pieces:
            path.unlink()


def _write_bucket(job: tuple[Order, list[Path], int], peers: Peers) -> Written:
    order, files, bucket = job
    table = replace(order.heading, frame=scratch.gather(files, bucket), peers=peers)
    return _write(order, peers.index, *build(table, order.roles, order.settings, order.layout))


def write_rows(order: Order, chunks: list[Surveyed], each: Each) -> list[Written]:
    """Rows that stand alone are built first, since it is their content that picks their part."""
    built = settle(_build_chunk, [(order, chunk) for chunk in chunks], each, order.scratch)
    _discard(chunks)
    files, sizes = deal([path for path, _ in built], order.buckets, each)
    before: Array = np.cumsum(sizes) - sizes
    jobs = [
        (order, built[0][1], files, bucket, index, int(before[bucket]))
        for index, bucket in enumerate(np.flatnonzero(sizes).tolist())
    ]
    return list(each(_write_dealt, jobs))


def _build_chunk(job: tuple[Order, Surveyed], peers: Peers) -> tuple[Path, Reading]:
    order, surveyed = job
    table = with_episodes(surveyed.chunk.load(peers), scratch.load(surveyed.ids).to_series())
    frame, reading = build(table, order.roles, order.settings, order.layout)
    return scratch.save(frame, order.scratch / f"rows-{peers.index}.arrow"), reading


def _write_dealt(job: tuple[Order, Reading, list[Path], int, int, int]) -> Written:
    order, reading, files, bucket, index, before = job
    return _write(order, index, by_content(scratch.gather(files, bucket), before), reading)


def _write(order: Order, index: int, frame: pl.DataFrame, reading: Reading) -> Written:
    frame = frame.with_columns(
        labelled(feature, frame[prefix + feature.name])
        for feature in reading.schema.features
        for prefix in (STATE, NEXT)
        if feature.categories
    )
    if order.groups:
        places = scratch.load(order.groups).to_series().search_sorted(frame["group"], "left")
        frame = frame.with_columns(places.cast(pl.Int64).alias(GROUP_INDEX))
    with scratch.replacing(part_path(order.parts, index), order.scratch) as file:
        try:
            frame.rechunk().write_parquet(file, compression="lz4", statistics=False)
        except pl.exceptions.ComputeError as error:  # how polars reports a full disk
            raise OSError(str(error).rpartition("IO error: ")[2]) from error
    logged = frame if order.roles.next_state else frame.drop(pl.selectors.starts_with(NEXT))
    record = PartRecord(frame.height, int((frame["step"] == 0).sum()), frame_digest(logged))
    return Written(reading, record, tally(frame, reading.schema, reading.objective))
