"""The dataset on disk: `transitions/*.parquet` and `dataset.json`. See docs/dataset-format.md."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array, Transitions
from lowtail.errors import InputError
from lowtail.ingest import buckets
from lowtail.ingest.dataset import COMPARE, GROUP_INDEX, Dataset, group_numbers, to_transitions
from lowtail.ingest.digest import frame_digest

FORMAT = 1
MANIFEST = "dataset.json"
TRANSITIONS = "transitions"


def _part_path(folder: Path, index: int) -> Path:
    return folder / TRANSITIONS / f"part-{index:05d}.parquet"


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
    table, count = dataset.table, buckets.count_for(dataset.table.height)
    if count > 1 and "group" in table.columns:
        table = table.with_columns(pl.Series(GROUP_INDEX, group_numbers(table)))
    places = buckets.of_ids(table["episode"], count)
    parts = [table.filter(places == place) for place in np.unique(places)]
    for index, part in enumerate(parts):
        part.write_parquet(_part_path(folder, index), compression="lz4", statistics=False)
    sizes = [{"rows": part.height, "episodes": (part["step"] == 0).sum()} for part in parts]
    groups = table["group"].n_unique() if "group" in table.columns else (table["step"] == 0).sum()
    manifest |= {"parts": sizes, "groups": groups}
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
            parts = stored.get("parts", [{"rows": stored["rows"], "episodes": None}])
            return {
                "rows": [part["rows"] for part in parts],
                "episodes": [part["episodes"] for part in parts],
                "groups": stored.get("groups"),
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
    return _manifest(folder)["groups"] or int(read_part(folder, 0).groups.max()) + 1


def _read(folder: Path, index: int, columns: pl.Expr) -> pl.DataFrame:
    rows, path = _manifest(folder)["rows"][index], _part_path(folder, index)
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


def read_transition_table(folder: Path) -> pl.DataFrame:
    """Every part in turn: one row a decision, in the user's own labels and sign."""
    return pl.concat(_read(folder, index, pl.all()) for index in range(part_count(folder)))


def read_transitions(folder: Path) -> Transitions:
    manifest = _manifest(folder)
    return to_transitions(read_transition_table(folder), manifest["schema"], manifest["loose"])


def read_compared_actions(folder: Path) -> dict[str, Array]:
    """For each `compare` column, the index of its action on every row of the transitions."""
    parts = [read_compared_part(folder, index) for index in range(part_count(folder))]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
