"""Which files a path, folder or glob means."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from lowtail.errors import InputError
from lowtail.ingest.names import natural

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


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> str:
    if path.is_dir():
        return "minari"
    if _suffix(path) in (".pkl", ".pickle", ".pt", ".joblib"):
        raise InputError(f"{path} is a pickle, which is never loaded. Save the logs as {_KNOWN}.")
    if _suffix(path) not in FORMATS:
        raise InputError(f"{path}: the extension names no known format. Save it as {_KNOWN}.")
    return FORMATS[_suffix(path)]


def list_files(source: object) -> list[Path]:
    """The files to read, in order. A Minari dataset is listed as its `data` folder."""
    if isinstance(source, list | tuple):
        return [path for each in source for path in list_files(each)]
    path = Path(str(source)).expanduser()
    matches = [path] if os.path.exists(path) else _ordered(glob.glob(str(path), recursive=True))  # noqa: PTH110, PTH207
    if not matches:
        raise InputError(f"{source}: no such file or folder. Check the path.")
    files = [file for match in matches for file in (_inside(match) if match.is_dir() else [match])]
    if not files:
        raise InputError(f"{source} holds no logs. They can be {_KNOWN} files.")
    return list(dict.fromkeys(files))


def _ordered(paths: list[str]) -> list[Path]:
    return [Path(path) for path in sorted(paths, key=natural)]


def _inside(folder: Path) -> list[Path]:
    for data in (folder, folder / "data"):
        if (data / "metadata.json").exists() and (
            (data / "main_data.hdf5").exists() or (data / "0").is_dir()
        ):
            return [data]
    files = [
        str(path)
        for path in folder.rglob("*")
        if _suffix(path) in FORMATS
        and path.is_file()
        and not any(part.startswith((".", "_", "~$")) for part in path.relative_to(folder).parts)
    ]
    # Beside real tables, a .txt or .json file is a read-me or metadata.
    tables = [file for file in files if _suffix(Path(file)) not in (".txt", ".json")]
    return _ordered(tables or files)
