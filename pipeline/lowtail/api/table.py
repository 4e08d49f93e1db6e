"""Scoring a table of raw rows."""

from __future__ import annotations

import io
import json
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from lowtail.api import Location, given
from lowtail.api.policy import load_policy
from lowtail.config.ingest import IngestSettings
from lowtail.config.settings import Settings
from lowtail.errors import InputError, LowtailError
from lowtail.ingest import read_rows
from lowtail.store.files import flush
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
    shortfall = pl.Series(decisions.shortfall, dtype=pl.Float32).fill_nan(None)
    for key, values in (("shortfall", shortfall), ("supported", decisions.supported)):
        added[f"recommended_{key}" if key in read.table.columns else key] = values
    if clash := sorted(added.keys() & set(read.table.columns)):
        raise InputError(f"The rows already have a column named {clash[0]}. Rename it.")
    return read.table.hstack(pl.DataFrame(added, strict=False))


def as_csv(table: pl.DataFrame) -> str:
    """CSV in which a spreadsheet runs nothing: text that looks like a formula gets a leading '."""
    header = _inert(pl.Series(table.columns)).to_frame().transpose()
    body = pl.DataFrame([_inert(_printable(cells)) for cells in table])
    return header.write_csv(include_header=False) + body.write_csv(include_header=False)


def _printable(cells: pl.Series) -> pl.Series:
    """Text for what CSV has no cell for: lists and records as JSON, and bytes in hexadecimal."""
    if cells.dtype.is_nested():
        encode = partial(json.dumps, ensure_ascii=False, default=str)
        texts = [None if cell is None else encode(cell) for cell in cells.to_list()]
        return pl.Series(cells.name, texts, pl.String)
    if cells.dtype == pl.Duration:
        return cells.dt.to_string("iso")
    return cells.bin.encode("hex") if cells.dtype == pl.Binary else cells


def _inert(cells: pl.Series) -> pl.Series:
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return cells
    text = cells.cast(pl.String)
    number = text.cast(pl.Float64, strict=False).is_finite().fill_null(False)
    risky = text.str.contains(READ_AS_FORMULA).fill_null(False) & ~number
    return ("'" + text).zip_with(risky, text).alias(cells.name)


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Write CSV, or Parquet by the file's ending, whole or not at all."""
    ending, content = path.suffix.lower(), io.BytesIO()
    if ending == ".parquet":
        table.write_parquet(content)
    elif ending == ".csv":
        content.write(as_csv(table).encode())
    else:
        raise InputError(f"Cannot write {path}. Give --out a name that ends in .csv or .parquet.")
    draft = path.with_name(f".{path.name}.part")
    try:
        try:
            draft.write_bytes(content.getbuffer())
            flush(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        wrong_path = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        kind = InputError if wrong_path else LowtailError
        raise kind(f"Could not write {path}: {error.strerror}. Choose another --out.") from error
