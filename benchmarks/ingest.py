"""Time ingest against a bare polars read, sort and write of the same file.

python benchmarks/ingest.py [--rows 10000000] [--format parquet] [--order sorted] [--repeats 3]
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.ingest import read_logs, source_digest
from lowtail.store.dataset import write_dataset

FEATURES = 16
HORIZON = 20


def write_log(path: Path, rows: int, shuffled: bool) -> None:
    rng = np.random.default_rng(0)
    place = rng.permutation(rows) if shuffled else np.arange(rows)
    log = pl.DataFrame(
        {
            "episode": place // HORIZON,
            "step": place % HORIZON,
            **{f"obs_{i}": rng.standard_normal(rows, np.float32) for i in range(FEATURES)},
            "action": rng.integers(0, 5, rows),
            "reward": rng.standard_normal(rows).round(2),
        }
    )
    (log.write_csv if path.suffix == ".csv" else log.write_parquet)(path)


def bare_polars(path: Path, out: Path) -> None:
    log = (pl.read_csv if path.suffix == ".csv" else pl.read_parquet)(path)
    log.sort("episode", "step").write_parquet(out / "sorted.parquet")


def ingest(path: Path, out: Path) -> None:
    """All that the stage does: both digests, every check, and the stored dataset."""
    source_digest(path)
    write_dataset(read_logs(path, IngestSettings()), out)


def seconds(work: Callable[[Path, Path], None], path: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        work(path, Path(out))
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--format", choices=("parquet", "csv"), default="parquet")
    parser.add_argument("--order", choices=("sorted", "shuffled"), default="shuffled")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"log.{options.format}"
        write_log(path, options.rows, options.order == "shuffled")
        times = [
            (seconds(bare_polars, path), seconds(ingest, path)) for _ in range(options.repeats)
        ]
    bare, ours = np.median(times, axis=0)
    print(
        f"{options.rows:,} rows, {options.format}, {options.order}: "
        f"polars {bare:.1f} s, lowtail {ours:.1f} s, ratio {ours / bare:.2f}"
    )


if __name__ == "__main__":
    main()
