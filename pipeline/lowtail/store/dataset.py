"""The dataset on disk: `transitions/*.parquet` and `dataset.json`. See docs/dataset-format.md."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import polars as pl

from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array, Transitions
from lowtail.errors import InputError
from lowtail.ingest.dataset import COMPARE, Ingested, part_path, to_transitions
from lowtail.ingest.digest import LENGTH

FORMAT = 1
MANIFEST = "dataset.json"
TRANSITIONS = "transitions"


def write_manifest(dataset: Ingested, folder: Path) -> str:
    """Describe the parts in `folder / TRANSITIONS`, and return a digest of the whole dataset."""
    manifest = {
        "format": FORMAT,
        "rows": sum(part.rows for part in dataset.parts),
        "loose": dataset.loose,
        "objective": asdict(dataset.objective),
        "schema": dataset.schema.model_dump(mode="json"),
        "groups": dataset.groups,
        "parts": [asdict(part) for part in dataset.parts],
    }
    digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:LENGTH]
    text = json.dumps(manifest | {"digest": digest}, indent=2, allow_nan=False)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")
    return digest


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Run `lowtail ingest` on the logs again.")


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] == FORMAT:
            parts = stored["parts"]
            return {
                "rows": [part["rows"] for part in parts],
                "episodes": [part["episodes"] for part in parts],
                "groups": stored["groups"],
                "loose": stored["loose"],
                "objective": Objective(**stored["objective"]),
                "schema": Schema.model_validate(stored["schema"]),
            }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error
    raise InputError(
        f"{path} has format {stored['format']}, and this version of lowtail reads format "
        f"{FORMAT}. Upgrade lowtail, or ingest the logs again into a new folder."
    )


def read_schema(folder: Path) -> Schema:
    return _manifest(folder)["schema"]


def read_objective(folder: Path) -> Objective:
    return _manifest(folder)["objective"]


def part_count(folder: Path) -> int:
    return len(_manifest(folder)["rows"])


def group_count(folder: Path) -> int:
    """Groups in the whole dataset. Without a group column, each episode is one."""
    return _manifest(folder)["groups"]


def _read(folder: Path, index: int, columns: pl.Expr) -> pl.DataFrame:
    rows, path = _manifest(folder)["rows"][index], part_path(folder / TRANSITIONS, index)
    try:
        table = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(columns).collect()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise _damaged(path) from error
    if table.width and table.height != rows:
        raise _damaged(path)
    return table


def read_part(folder: Path, index: int) -> Transitions:
    """A random share of the episodes, with episodes and groups numbered over all the parts."""
    manifest, table = _manifest(folder), _read(folder, index, pl.all())
    before = sum(manifest["episodes"][:index])
    return to_transitions(table, manifest["schema"], manifest["loose"], before)


def read_compared_part(folder: Path, index: int) -> dict[str, Array]:
    """For each `compare` column, the index of its action on every row of one part."""
    table = _read(folder, index, pl.selectors.starts_with(COMPARE))
    return {cells.name.removeprefix(COMPARE): cells.to_numpy(writable=True) for cells in table}
