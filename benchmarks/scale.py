"""Time and weigh a whole `lowtail run`, by the size of the logs.

python benchmarks/scale.py [--rows 100000 1000000 3000000 10000000] [OPTIONS OF lowtail run]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from lowtail.store.records import STAGES

FEATURES, STEPS, ACTIONS = 16, 20, 5
EPISODES_A_FILE = 50_000
SAMPLING = 0.1
"""Seconds between looks at the processes."""


def episodes(first: int, count: int) -> pl.DataFrame:
    """States that never repeat, in which every feature bears on a reward with a rare large loss."""
    rng, frames = np.random.default_rng(first), []
    states = rng.normal(size=(count, FEATURES))
    for step in range(STEPS):
        action = rng.integers(ACTIONS, size=count)
        push = action / (ACTIONS - 1)
        loss = 10 * (rng.random(count) < 0.05 * push)
        columns = {"episode": first + np.arange(count), "step": step, "action": action}
        columns |= {"reward": push * (1 + states[:, 0]) + states.sum(1) / 8 - loss}
        features = {f"obs_{i}": x.astype(np.float32) for i, x in enumerate(states.T)}
        frames.append(pl.DataFrame(columns | features))
        states = 0.7 * states + 0.1 * push[:, None] + rng.normal(0, 0.6, states.shape)
    return pl.concat(frames)


def write_log(path: Path, rows: int) -> None:
    """One Parquet file, in which an episode's rows lie far apart."""
    total = rows // STEPS
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, total, EPISODES_A_FILE):
            piece = episodes(first, min(EPISODES_A_FILE, total - first))
            piece.write_parquet(f"{folder}/{first:012d}.parquet")
        pl.scan_parquet(f"{folder}/*.parquet").sink_parquet(path)


def watch(command: list[str], environment: dict[str, str]) -> np.ndarray:
    """Rows of the time, and the CPU seconds and resident bytes of a process and all under it."""
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    samples, used = [], dict[int, float]()
    while process.poll() is None:
        resident = 0
        with suppress(psutil.NoSuchProcess):
            for each in (process, *process.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    used[each.pid] = sum(each.cpu_times()[:2])
                    resident += each.memory_info().rss
        samples.append((time.time(), sum(used.values()), resident))
        time.sleep(SAMPLING)
    if process.returncode:
        sys.exit(f"lowtail run ended with status {process.returncode}.")
    return np.array(samples)


def measure(rows: int, options: list[str], folder: Path) -> None:
    logs, run = folder / "logs.parquet", folder / "run"
    write_log(logs, rows)
    command = [sys.executable, "-m", "lowtail", "run", str(logs), "--out", str(run)]
    tracking = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    times, cpu, resident = watch(
        [*command, "--baselines", "none", *options], os.environ | tracking
    ).T
    records = {stage: json.loads((run / f"stages/{stage}.json").read_text()) for stage in STAGES}
    spans = {k: (v["started"], v["started"] + v["seconds"]) for k, v in records.items()}
    stored = sum(file["size"] for file in records["ingest"]["files"])
    print(f"{rows:,} rows: logs {logs.stat().st_size / 1e9:.2f} GB, dataset {stored / 1e9:.2f} GB")
    for name, (start, end) in (spans | {"whole run": (times[0], times[-1])}).items():
        used = np.diff(np.interp([start, end], times, cpu))[0]
        peak = resident[np.searchsorted(times, start) : np.searchsorted(times, end) + 1].max() / 1e9
        print(f"  {name:10}{end - start:7.1f} s{used:7.1f} CPU s   peak {peak:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [100_000, 1_000_000, 3_000_000, 10_000_000]
    parser.add_argument("--rows", nargs="+", type=int, default=sizes)
    arguments, options = parser.parse_known_args()
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            measure(rows, options, Path(folder))


if __name__ == "__main__":
    main()
