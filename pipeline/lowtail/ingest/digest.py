"""Digests that tell whether logs have changed."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

from lowtail.errors import InputError
from lowtail.ingest.files import is_paths, list_files

if TYPE_CHECKING:
    import polars as pl

LENGTH = 32


def frame_digest(frame: pl.DataFrame, context: str = "") -> str:
    """A digest of the values in order. Another version of polars may give another."""
    import polars.selectors as cs

    digest = hashlib.sha256(f"{context}{frame.schema}".encode())
    digest.update(frame.select(~cs.object()).hash_rows(seed=0).to_numpy().tobytes())
    return digest.hexdigest()[:LENGTH]


def source_digest(source: object) -> str:
    """A digest of the bytes of the files, wherever they lie, or of a table in memory."""
    if not is_paths(source):
        from lowtail.ingest.sources import in_memory

        return frame_digest(in_memory(source).frame)
    digest = hashlib.sha256()
    for path in list_files(source):
        for file in sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]:
            try:
                with file.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
            except OSError as error:
                raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    return digest.hexdigest()[:LENGTH]
