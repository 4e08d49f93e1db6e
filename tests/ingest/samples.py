"""Small logs for the ingest tests, and short ways to read them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.transitions import Transitions
from lowtail.errors import InputError
from lowtail.ingest import buckets, ingest_logs
from lowtail.ingest.dataset import Ingested, to_transitions
from lowtail.ingest.peers import Each
from lowtail.ingest.sources import read_table


@dataclass(frozen=True)
class Dataset(Ingested):
    """With every part in memory, one below the other."""

    table: pl.DataFrame

    def transitions(self) -> Transitions:
        return to_transitions(self.table, self.schema, self.loose)


def read_logs(source: object, settings: IngestSettings, each: Each = map) -> Dataset:
    with TemporaryDirectory() as name:
        folder = Path(name, "parts")
        ingested = ingest_logs(source, settings, folder, each)
        return Dataset(**vars(ingested), table=pl.read_parquet(folder))


def read(source: object, **settings: object) -> Dataset:
    """The dataset in one part. In several, the logs must give the same one, or the same error."""
    given = IngestSettings(**settings)
    try:
        rows = len(read_table(source, given))
    except InputError:
        rows = 1
    whole, split = (outcome(source, given, size) for size in (buckets.PART_ROWS, 1 + rows // 4))
    assert_alike(whole, split)
    if isinstance(whole, InputError):
        raise whole
    return whole


def outcome(source: object, settings: IngestSettings, part_rows: int) -> Dataset | InputError:
    with mock.patch.object(buckets, "PART_ROWS", part_rows):
        try:
            return read_logs(source, settings)
        except InputError as error:
            return error


def assert_alike(whole: Dataset | InputError, split: Dataset | InputError) -> None:
    """Parts change only the order of the episodes, and so the numbers of rows that stand alone."""
    if isinstance(whole, InputError) or isinstance(split, InputError):
        assert str(split) == str(whole)
        return
    assert (split.schema, split.objective) == (whole.schema, whole.objective)
    assert (split.summary, split.groups) == (whole.summary, whole.groups)
    table, notes, expected = split.table.drop("group_index", strict=False), split.notes, whole.notes
    if whole.loose or "each row is an episode" in said(whole):
        assert table["episode"].to_list() == list(range(table.height))
        table = table.sort(table.columns[2:]).with_columns(whole.table["episode"])
        example = ("Episode 0 ", "  step 0")
        notes, expected = ([n for n in ns if not n.startswith(example)] for ns in (notes, expected))
    assert notes == expected
    assert table.schema == whole.table.schema
    assert table.sort("episode", "step").equals(whole.table)


def said(dataset: Dataset) -> str:
    return "\n".join(dataset.notes)


def plain(**changes: object) -> pl.DataFrame:
    """Episodes of 2 and 3 steps. A change of None drops the column."""
    columns = {
        "episode": [0, 0, 1, 1, 1],
        "step": [0, 1, 0, 1, 2],
        "x": [0.5, 1.5, 2.5, 3.5, 4.5],
        "action": [0, 1, 1, 0, 1],
        "reward": [1.0, 2.0, 3.0, 4.0, 5.0],
    } | changes
    return pl.DataFrame({k: v for k, v in columns.items() if v is not None}, strict=False)


def business(episodes: int = 6, seed: int = 0) -> pl.DataFrame:
    """Ragged episodes with padded ids, text, decimals, counts, flags and empty cells."""
    rng = np.random.default_rng(seed)
    rows = [
        {
            "episode": f"{episode:03d}",
            "step": step,
            "segment": ["retail", "small firm", "café"][episode % 3],
            "balance": None if (episode, step) == (1, 1) else round(rng.uniform(9, 4000), 2),
            "tickets": int(rng.integers(5)),
            "active": bool(rng.integers(2)),
            "action": ["low", "high", "none"][rng.integers(3)],
            "reward": round(rng.normal(0, 900), 2),
            "done": step == 2 and episode % 2 == 0,
        }
        for episode in range(episodes)
        for step in range(3 + episode % 2)
    ]
    return pl.DataFrame(rows)


def assert_same(one: Dataset, other: Dataset) -> None:
    assert one.schema == other.schema
    assert one.objective == other.objective
    assert one.table.schema == other.table.schema
    assert one.table.equals(other.table)
