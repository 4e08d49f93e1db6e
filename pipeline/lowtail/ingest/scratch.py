"""The files through which the jobs of one ingest talk."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl

from lowtail.core.transitions import Array

_OFFSET = np.dtype("<u8")
_COPIED_TEXT = pl.CompatLevel.oldest()  # otherwise a slice is saved with all its column's text


@contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, so that a job can be killed or run twice."""
    draft = (drafts or path.parent) / f"draft-{uuid.uuid4().hex}"
    with draft.open("wb") as file:
        yield file
    draft.replace(path)


def save(frame: pl.DataFrame, path: Path) -> Path:
    with replacing(path) as file:
        frame.write_ipc(file, record_batch_size=max(1, frame.height))
    return path


def load(path: Path) -> pl.DataFrame:
    with path.open("rb") as file:  # a name might be taken for a glob
        return pl.read_ipc(file)


def scatter(frame: pl.DataFrame, buckets: Array, count: int, path: Path) -> Array:
    """Save the rows so that `gather` can read one bucket's. Gives each bucket's size, [count]."""
    sizes = np.bincount(buckets, minlength=count)
    if count > 1:
        frame = frame.rechunk()[
            np.argsort(buckets.astype(np.min_scalar_type(count)), kind="stable")
        ]
    offsets = [(count + 1) * _OFFSET.itemsize]
    with replacing(path) as file:
        file.seek(offsets[0])
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            if size:
                frame.slice(start, size).write_ipc_stream(file, compat_level=_COPIED_TEXT)
            offsets.append(file.tell())
        file.seek(0)
        file.write(np.array(offsets, _OFFSET).tobytes())
    return sizes


def gather(paths: list[Path], bucket: int) -> pl.DataFrame:
    """One bucket's rows from each scattered file in turn."""
    frames = []
    for path in paths:
        with path.open("rb") as file:
            file.seek(bucket * _OFFSET.itemsize)
            start, stop = np.frombuffer(file.read(2 * _OFFSET.itemsize), _OFFSET).tolist()
            file.seek(start)
            frames += [pl.read_ipc_stream(file.read(stop - start))] if stop > start else []
    return pl.concat(frames, rechunk=True)
