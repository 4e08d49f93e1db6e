"""Which files a path, folder, glob or s3:// URL means."""

from __future__ import annotations

import glob
import io
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from lowtail.errors import InputError
from lowtail.ingest import s3
from lowtail.ingest.names import natural

if TYPE_CHECKING:
    import pyarrow as pa

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "delimited"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc", ".arrows"), "arrow"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
    ".npz": "npz",
}
_KNOWN = "CSV, TSV, Parquet, Arrow, JSON Lines, xlsx, npz or HDF5"


def is_paths(source: object) -> bool:
    sources = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(each, str | os.PathLike) for each in sources)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class LogFile:
    """A local file, an object in S3, or the `data` folder of a Minari dataset."""

    name: str  # for messages
    location: str  # a URL or an absolute path, since a job may run in another folder

    @classmethod
    def at(cls, name: str) -> LogFile:
        return cls(name, name if name.startswith(s3.SCHEME) else str(Path(name).absolute()))

    def __str__(self) -> str:
        return self.name

    @property
    def remote(self) -> bool:
        return self.location.startswith(s3.SCHEME)

    @property
    def format(self) -> str:
        suffix = _suffix(self.name)
        if not self.remote and Path(self.location).is_dir():
            return "minari"
        if suffix in (".pkl", ".pickle", ".pt", ".joblib"):
            raise InputError(f"{self} is a pickle, which is never loaded. Save it as {_KNOWN}.")
        if suffix not in FORMATS:
            raise InputError(f"{self}: the extension names no known format. Save it as {_KNOWN}.")
        return FORMATS[suffix]

    def open(self) -> pa.NativeFile:
        import pyarrow as pa

        return s3.open_object(self.location) if self.remote else pa.OSFile(self.location)

    def whole(self) -> Path | io.BytesIO:
        """For a library that reads a file all at once."""
        if not self.remote:
            return Path(self.location)
        with self.open() as stream:
            return io.BytesIO(stream.read())


def list_files(source: object) -> list[LogFile]:
    """The files to read, in order."""
    if isinstance(source, list | tuple):
        return [file for each in source for file in list_files(each)]
    matches = s3.find(str(source)) if str(source).startswith(s3.SCHEME) else _find(str(source))
    if not matches:
        raise InputError(f"{source}: no such file or folder. Check the path.")
    names = []
    for match in sorted(matches, key=natural):
        below = matches[match]
        names += [match] if below is None else _inside(match, below)
    if not names:
        raise InputError(f"{source} holds no logs. They can be {_KNOWN} files.")
    return [LogFile.at(name) for name in dict.fromkeys(names)]


def _find(source: str) -> dict[str, list[str] | None]:
    """The paths that `source` matches: a file with None, or a folder with the files below it."""
    path = str(Path(source).expanduser())
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)  # noqa: PTH110, PTH207
    return {str(match): _below(match) if match.is_dir() else None for match in map(Path, matches)}


def _below(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _inside(folder: str, below: Collection[str]) -> list[str]:
    remote = folder.startswith(s3.SCHEME)
    for data in ("", "data/"):
        if data + "metadata.json" in below and any(
            name.startswith((data + "main_data.hdf5", data + "0/")) for name in below
        ):
            if remote:
                raise InputError(f"{folder} is a Minari dataset. Copy it to a local folder first.")
            return [str(Path(folder, data))]
    files = [
        f"{folder}/{name}" if remote else str(Path(folder, name))
        for name in below
        if _suffix(name) in FORMATS
        and not any(part.startswith((".", "_", "~$")) for part in name.split("/"))
    ]
    # Beside real tables, a .txt or .json file is a read-me or metadata.
    tables = [file for file in files if _suffix(file) not in (".txt", ".json")]
    return sorted(tables or files, key=natural)
