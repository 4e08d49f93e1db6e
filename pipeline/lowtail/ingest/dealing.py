"""Dealing rows that stand alone into buckets, whatever their order in the files.

Such a row has no id, so its content picks its bucket. Equal rows must not all go one way, or a
part would be no fair sample. So the first copy of a row, the second, and so on each draw a bucket.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import polars as pl

from lowtail.core.transitions import Array
from lowtail.ingest import buckets, scratch
from lowtail.ingest.peers import Each
from lowtail.ingest.runs import by_range, opened, save_run

_KEYS = ("episode", "step")


def by_content(frame: pl.DataFrame, before: int = 0) -> pl.DataFrame:
    """The rows in an order that does not depend on the files', numbered from `before`."""
    frame = frame.sort([name for name in frame.columns if name not in _KEYS])
    return frame.with_columns(episode=pl.int_range(before, before + pl.len(), dtype=pl.Int64))


def deal(frames: list[Path], count: int, each: Each) -> tuple[list[Path], Array]:
    """The files from which to gather a bucket, and the rows in each of the `count` buckets."""
    list(each(_count_copies, frames))
    _number_copies(frames)
    sizes = np.sum(list(each(_deal, [(path, count) for path in frames])), axis=0)
    return [path.with_suffix(".dealt") for path in frames], sizes


def _hashes(frame: pl.DataFrame) -> Array:
    return frame.drop(_KEYS).hash_rows(seed=0).to_numpy()


def _count_copies(path: Path) -> None:
    hashes, copies = np.unique(_hashes(scratch.load(path)), return_counts=True)
    save_run(hashes, path.with_suffix(".hashes"))
    save_run(copies, path.with_suffix(".copies"))


def _number_copies(frames: list[Path]) -> None:
    """For each different row of each frame, save how many copies the earlier frames hold."""
    for slices, hashes in by_range([path.with_suffix(".hashes") for path in frames]):
        pairs = list(zip(frames, slices, strict=True))
        copies = np.concatenate([np.array(opened(p.with_suffix(".copies"))[s]) for p, s in pairs])
        rows = pl.DataFrame({"hash": hashes, "copies": copies})
        so_far = rows.select(pl.col("copies").cum_sum().over("hash")).to_series()
        earlier = so_far.to_numpy() - copies
        shares = np.split(earlier, np.cumsum([part.stop - part.start for part in slices])[:-1])
        for path, share in zip(frames, shares, strict=True):
            with path.with_suffix(".earlier").open("ab") as file:
                file.write(share.astype("<u8").tobytes())


def _deal(job: tuple[Path, int]) -> Array:
    path, count = job
    frame = scratch.load(path)
    hashes = _hashes(frame)
    order = np.argsort(hashes, kind="stable")
    _, starts, copies = np.unique(hashes[order], return_index=True, return_counts=True)
    earlier = np.fromfile(path.with_suffix(".earlier"), "<u8").astype(np.int64)
    number = np.empty(len(hashes), np.uint64)
    number[order] = np.arange(len(hashes)) + np.repeat(earlier - starts, copies)
    places = buckets.of_keys(hashes + number, count)
    return scratch.scatter(frame, places, count, path.with_suffix(".dealt"))
