"""Microseconds for one decision: the ONNX file, the live policy, and d3rlpy's predict.

python benchmarks/decision.py [TASK ...] [--rows 12000]

Each runs on one thread, in turn, and its best time counts. d3rlpy has its default network and a
standard scaler, and is handed numbers that are already encoded; the others get raw values.
"onnx" gives all four outputs, and "onnx-action" only the action, as d3rlpy does.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import d3rlpy
import numpy as np
import polars as pl
import torch

import lowtail
from lowtail import api
from lowtail.adapters.d3rlpy_baselines import QUANTILES
from lowtail.adapters.d3rlpy_inputs import Encoder
from lowtail.api.export import export
from lowtail.sim import TASKS
from lowtail.store.dataset import read_objective, read_part

ROUNDS, CALLS = 40, 25
Call = Callable[[], object]


def onnx_calls(file: Path, row: pl.DataFrame) -> dict[str, Call]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    session = onnxruntime.InferenceSession(file, options)
    request = {"step": np.array([[0]]), "reward_so_far": np.array([[0.0]])}
    for name, columns in json.loads(session.get_modelmeta().custom_metadata_map["inputs"]).items():
        cells = row.select(column["name"] for column in columns).to_numpy()
        request[name] = cells.astype(object if columns[0]["kind"] == "text" else float)
    pruned = onnxruntime.RunOptions()
    pruned.only_execute_path_to_fetches = True
    return {
        "onnx": partial(session.run, None, request),
        "onnx-action": partial(session.run, ["action"], request, pruned),
    }


def d3rlpy_call(run: Path, head: Any) -> Call:
    """Untrained, since the time does not depend on the weights."""
    data = read_part(run, 0)
    inputs = Encoder.fit(data, read_objective(run))(data.states, data.steps)
    scaler = d3rlpy.preprocessing.StandardObservationScaler(inputs.mean(0), inputs.std(0))
    config = d3rlpy.algos.DiscreteCQLConfig(observation_scaler=scaler, q_func_factory=head)
    learner = config.create(device=False)
    learner.create_impl(inputs.shape[1:], data.action_count)
    return partial(learner.predict, inputs[:1])


def best_times(calls: dict[str, Call]) -> dict[str, float]:
    best = dict.fromkeys(calls, np.inf)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            for _ in range(1 if name == "live" else CALLS):
                started = time.perf_counter()
                call()
                best[name] = min(best[name], 1e6 * (time.perf_counter() - started))
    return best


def measure(name: str, rows: int, run: Path) -> str:
    task = TASKS[name](0)
    logs = pl.DataFrame(task.log(0, rows // task.horizon))
    api.ingest(logs, run, tau=task.tau, gamma=task.gamma)
    api.fit(run)
    members = api.plan(run).summary["fit"]["members"]
    file, policy = export(run).onnx, lowtail.load_policy(run)
    times = best_times(
        {
            **onnx_calls(file, logs[:1]),
            "live": partial(policy.act, logs[:1], 0, 0.0),
            "cql": d3rlpy_call(run, d3rlpy.models.MeanQFunctionFactory()),
            "qr-cql": d3rlpy_call(run, d3rlpy.models.QRQFunctionFactory(n_quantiles=QUANTILES)),
        }
    )
    smooth = sum(member["class"].startswith("smooth") for member in members)
    facts = f"actions={len(task.labels)} steps={task.horizon} smooth_members={smooth}"
    pairs = product(("onnx", "onnx-action"), ("cql", "qr-cql"))
    ratios = [f"{ours}/{peer}={times[ours] / times[peer]:.2f}" for ours, peer in pairs]
    figures = [f"{key}={value:.0f}" for key, value in times.items()]
    return " ".join([name, facts, f"MB={file.stat().st_size / 1e6:.1f}", *figures, *ratios])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", default=["demo", "reactor", "quota", "press", "hedging"]
    )
    parser.add_argument("--rows", type=int, default=12_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        for name in options.tasks:
            print(measure(name, options.rows, Path(folder, name)), flush=True)


if __name__ == "__main__":
    main()
