"""The dataset on disk: `transitions/*.parquet` and `dataset.json`. See docs/dataset-format.md."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import polars as pl

from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array, Transitions
from lowtail.errors import InputError
from lowtail.ingest.dataset import COMPARE, Dataset, to_transitions
from lowtail.ingest.digest import frame_digest

FORMAT = 1
MANIFEST = "dataset.json"
TRANSITIONS = "transitions"
PART = "part-00000.parquet"


def write_dataset(dataset: Dataset, folder: Path) -> str:
    """Write into an empty staging folder, and return a digest of the dataset's content."""
    manifest = {
        "format": FORMAT,
        "rows": dataset.table.height,
        "loose": dataset.loose,
        "objective": asdict(dataset.objective),
        "schema": dataset.schema.model_dump(mode="json"),
    }
    digest = frame_digest(dataset.table, json.dumps(manifest))
    (folder / TRANSITIONS).mkdir(parents=True, exist_ok=True)
    dataset.table.write_parquet(folder / TRANSITIONS / PART, compression="lz4", statistics=False)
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
            return {
                "rows": stored["rows"],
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


def _read(folder: Path, columns: pl.Expr) -> pl.DataFrame:
    rows, path = _manifest(folder)["rows"], folder / TRANSITIONS / PART
    try:
        table = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(columns).collect()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise _damaged(path) from error
    if table.width and table.height != rows:
        raise _damaged(path)
    return table


def read_transition_table(folder: Path) -> pl.DataFrame:
    """One row a decision, in the user's own labels and sign."""
    return _read(folder, pl.all())


def read_transitions(folder: Path) -> Transitions:
    manifest = _manifest(folder)
    return to_transitions(read_transition_table(folder), manifest["schema"], manifest["loose"])


def read_compared_actions(folder: Path) -> dict[str, Array]:
    """For each `compare` column, the index of its action on every row of the transitions."""
    table = _read(folder, pl.selectors.starts_with(COMPARE))
    return {cells.name.removeprefix(COMPARE): cells.to_numpy(writable=True) for cells in table}
