"""Time ingest against a bare polars read, sort and write of the same file, and weigh both.

python benchmarks/ingest.py [--rows 10000000] [--format parquet] [--order sorted] [--repeats 3]
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.ingest import ingest_logs, source_digest
from lowtail.store.dataset import TRANSITIONS, write_manifest

FEATURES = 16
HORIZON = 20
FORMATS = {"parquet": "parquet", "csv": "csv", "arrow": "ipc", "jsonl": "ndjson"}
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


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
    getattr(log, f"write_{FORMATS[path.suffix[1:]]}")(path)


def bare_polars(path: Path, out: Path) -> None:
    log = getattr(pl, f"read_{FORMATS[path.suffix[1:]]}")(path)
    log.sort("episode", "step").write_parquet(out / "sorted.parquet")


def ingest(path: Path, out: Path) -> None:
    """All that the stage does: both digests, every check, and the stored dataset."""
    source_digest(path)
    write_manifest(ingest_logs(path, IngestSettings(), out / TRANSITIONS), out)


def measure(work: Callable[[Path, Path], None], path: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the most resident memory that the process has had, in GB."""
    with tempfile.TemporaryDirectory() as out:
        started, used = time.perf_counter(), time.process_time()
        work(path, Path(out))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
        return time.perf_counter() - started, time.process_time() - used, peak / 1e9


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--format", choices=FORMATS, default="parquet")
    parser.add_argument("--order", choices=("sorted", "shuffled"), default="shuffled")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"log.{options.format}"
        in_new_process(write_log, path, options.rows, options.order == "shuffled")
        figures = [
            [in_new_process(measure, work, path) for work in (bare_polars, ingest)]
            for _ in range(options.repeats)
        ]
    bare, ours = np.median(figures, axis=0)
    print(f"{options.rows:,} rows, {options.format}, {options.order}")
    for name, (seconds, cpu, peak) in {"polars": bare, "lowtail": ours}.items():
        print(f"{name}: {seconds:.1f} s, {cpu:.1f} CPU s, peak {peak:.2f} GB")
    print(f"ratio: {ours[0] / bare[0]:.2f} in time, {ours[1] / bare[1]:.2f} in CPU time")


if __name__ == "__main__":
    main()
