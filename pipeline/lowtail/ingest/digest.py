"""Digests that tell whether logs have changed."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from lowtail.errors import InputError
from lowtail.ingest.files import LogFile, first_line, is_paths, list_files

if TYPE_CHECKING:
    import polars as pl

LENGTH = 32
_BLOCK = 8 << 20


def frame_digest(frame: pl.DataFrame) -> str:
    """A digest of the values in order. Another version of polars may give another."""
    import polars.selectors as cs

    digest = hashlib.sha256(str(frame.schema).encode())
    digest.update(frame.select(~cs.object()).hash_rows(seed=0).to_numpy().tobytes())
    return digest.hexdigest()[:LENGTH]


def source_digest(source: object) -> str:
    """A digest of the bytes of the files, wherever they lie, or of a table in memory."""
    if not is_paths(source):
        from lowtail.ingest.sources import in_memory

        return frame_digest(in_memory(source).frame)
    digest = hashlib.sha256()
    for file in list_files(source):
        folder = Path(file.location)
        members = [] if file.remote else sorted(p for p in folder.rglob("*") if p.is_file())
        for member in [LogFile.at(str(path)) for path in members] or [file]:
            digest.update(_file_digest(member))
    return digest.hexdigest()[:LENGTH]


def _file_digest(file: LogFile) -> bytes:
    digest, block = hashlib.sha256(), memoryview(bytearray(_BLOCK))
    try:
        with file.open() as stream:
            while size := stream.readinto(block):
                digest.update(block[:size])
    except OSError as error:
        raise InputError(f"Cannot read {file}: {first_line(error)}.") from error
    return digest.digest()
