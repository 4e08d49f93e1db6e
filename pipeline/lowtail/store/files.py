"""Writing files whole, and recognising them later."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from pydantic_core import to_json


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: arrays become lists, and non-finite numbers None."""
    return json.loads(to_json(value, inf_nan_mode="null", fallback=lambda array: array.tolist()))


def digest(value: Any) -> str:
    """A checksum of JSON-like data that ignores the order of keys."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Force a file to the disk, which is also when some file systems admit that they are full."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    """Replace `path` with strict JSON, whole or not at all. The caller is its only writer."""
    draft = path.with_name(f".{path.name}.part")
    try:
        text = json.dumps(plain(value), indent=2, ensure_ascii=False)
        draft.write_text(text + "\n", encoding="utf-8")
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Delete a file, a link or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
