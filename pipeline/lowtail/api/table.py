"""Scoring a table of raw rows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import polars as pl

from lowtail.api import Location, given
from lowtail.api.policy import load_policy
from lowtail.config.ingest import IngestSettings
from lowtail.config.settings import Settings
from lowtail.errors import InputError, LowtailError
from lowtail.ingest import read_rows
from lowtail.store.run_reader import RunReader

READ_AS_FORMULA = r"^[\s]*[=+\-@]|^[\t\r]"


def act(run: Location, rows: object, name: str = "rep-lcb", **settings: Any) -> pl.DataFrame:
    """`rows`, each with its recommended action, shortfall, runner-up and support flag."""
    settings = given(settings)
    policy = load_policy(run, name, **{k: settings.get(k) for k in ("tau", "min_mean", "phi")})
    roles = IngestSettings(**Settings.merged(RunReader(run).settings, settings).of(IngestSettings))
    read = read_rows(rows, roles, policy.schema, policy.objective.gamma)
    decisions = policy.decide_encoded(read.states, read.steps, read.reward_so_far, read.allowed)
    columns, added = policy.schema.action_columns, dict[str, Any]()
    for prefix, labels in (("recommended", decisions.actions), ("runner_up", decisions.runner_up)):
        by_part = labels.reshape(len(labels), len(columns)).T
        added |= {f"{prefix}_{c}": part.tolist() for c, part in zip(columns, by_part, strict=True)}
    added |= {"shortfall": pl.Series(decisions.shortfall).fill_nan(None)}
    added |= {"supported": decisions.supported}
    if clash := sorted(added.keys() & set(read.table.columns)):
        raise InputError(f"The rows already have a column named {clash[0]}. Rename it.")
    return read.table.hstack(pl.DataFrame(added, strict=False))


def as_csv(table: pl.DataFrame) -> str:
    """CSV in which a spreadsheet runs nothing: text that looks like a formula gets a leading '."""

    def inert(cells: pl.Series) -> pl.Series:
        if cells.dtype.is_nested():
            cells = cells.to_frame().to_struct(cells.name).struct.json_encode()
        if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
            return cells
        text = cells.cast(pl.String)
        risky = text.str.contains(READ_AS_FORMULA) & text.cast(pl.Float64, strict=False).is_null()
        return ("'" + text).zip_with(risky.fill_null(False), text).alias(cells.name)

    names = inert(pl.Series(table.columns))
    return pl.DataFrame(dict(zip(names, map(inert, table), strict=True))).write_csv()


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Write CSV, or Parquet by the file's ending, whole or not at all."""
    draft = path.with_name(f".{path.name}.part")
    try:
        if path.suffix == ".parquet":
            table.write_parquet(draft)
        else:
            draft.write_text(as_csv(table), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise LowtailError(f"Could not write {path}: {error}.") from error
