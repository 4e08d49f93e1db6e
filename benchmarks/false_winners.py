"""How often the verdict is "better" on logs in which actions have no effect at all.

python benchmarks/false_winners.py [--runs 40] [--episodes 2000]
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections import Counter

import polars as pl

import lowtail
from lowtail import sim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--episodes", type=int, default=2000)
    options, counts = parser.parse_args(), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        for seed in range(options.runs):
            task = sim.placebo(seed)
            logs = pl.DataFrame(task.log(seed, options.episodes))
            settings = {"tau": task.tau, "seed": seed, "baselines": "risk-neutral,unpenalised"}
            summary = lowtail.run(logs, f"{folder}/{seed}", **settings).summary
            ours = summary["policies"]["rep-lcb"]
            counts[ours["verdict"]] += 1
            counts["any policy recommended"] += summary["recommended"] != "logged"
            counts["covered"] += ours["cvar"]["low"] <= task.logged_cvar() <= ours["cvar"]["high"]
    print(f"Of {options.runs} runs:", ", ".join(f"{k} {v}" for k, v in sorted(counts.items())))


if __name__ == "__main__":
    main()
