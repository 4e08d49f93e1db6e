"""Seconds for each stage and each way to call lowtail, by the size of the logs.

python benchmarks/speed.py [--rows 1000 50000 1000000] [--actions 2 100]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

import lowtail

STEPS, FEATURES = 10, 4
PAIRS = 2_000_000
"""With over two actions, the time of a million decisions is scaled up from a smaller batch."""


def logs(rows: int, actions: int) -> pl.DataFrame:
    """Continuous states that the action nudges, and a reward with a rare large loss."""
    rng, episodes, frames = np.random.default_rng(0), rows // STEPS, []
    states = rng.normal(size=(episodes, FEATURES))
    for step in range(STEPS):
        action = rng.integers(actions, size=episodes)
        push = action / (actions - 1)
        loss = 10 * (rng.random(episodes) < 0.05 * push)
        columns = {"episode": np.arange(episodes), "step": step, "action": action}
        columns |= {"reward": push * (1 + states[:, 0]) + states[:, 1] - loss}
        frames.append(pl.DataFrame(columns | {f"obs_{i}": x for i, x in enumerate(states.T)}))
        states = (
            0.7 * np.roll(states, -1, 1) + 0.3 * push[:, None] + rng.normal(0, 0.6, states.shape)
        )
    return pl.concat(frames)


def timed(call: Callable[[], object], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


def measure(rows: int, actions: int, folder: Path) -> dict[str, float]:
    file, run = folder / "logs.parquet", folder / f"{rows}-{actions}"
    logs(rows, actions).write_parquet(file)
    command = [sys.executable, "-m", "lowtail", "run", file, "--out", run, "--baselines", "none"]
    row = {"command": timed(lambda: subprocess.run(command, check=True, capture_output=True))}
    row |= json.loads((run / "summary.json").read_text())["seconds"]
    row["python_call"] = timed(lambda: lowtail.run(file, f"{run}-again", baselines="none"))
    policy = lowtail.load_policy(run)
    states = np.random.default_rng(1).normal(size=(min(1_000_000, PAIRS // actions), FEATURES))
    policy.act(states[:1], 3, 0.0)
    row["one_decision"] = timed(lambda: policy.act(states[:1], 3, 0.0), 50)
    batch = timed(lambda: policy.act(states, 3, states[:, 0]))
    row["million_decisions"] = batch * 1_000_000 / len(states)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 50_000, 1_000_000])
    parser.add_argument("--actions", nargs="+", type=int, default=[2, 100])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        for rows in options.rows:
            for actions in options.actions:
                row = measure(rows, actions, Path(folder))
                print(f"{rows=} {actions=}", *(f"{k}={v:.3g}" for k, v in row.items()), flush=True)


if __name__ == "__main__":
    main()
