"""lowtail on default settings beside d3rlpy, on simulated tasks whose best CVaR is known.

    python benchmarks/compare.py [TASK ...] [--seeds 0] [--scale 1] [--cut N]
                                 [--skip timing peers ablations]

Regret is (best − achieved) / (best − logging policy), in true CVaR: 0 is the best policy that uses
only logged actions, and 1 is no gain. "d3rlpy" is the better of CQL and quantile CQL by true
rollouts, which is a choice that nobody without the simulator could make. "speedup" is d3rlpy's time
to fit and evaluate one policy, over that of the whole lowtail command.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from peer_time import d3rlpy_seconds

import lowtail
from lowtail import api, sim
from lowtail.core.risk import cvar

ROLLOUTS = 40_000
PEERS = ("cql", "qr-cql")
PEER_UPDATES = 4000
TASKS = sim.TASKS | {"gamblers-ruin": sim.gamblers_ruin}


class Case:
    """One task and seed, with a run folder."""

    def __init__(self, name: str, seed: int, scale: float, cut: int, folder: Path) -> None:
        self.task, self.seed = TASKS[name](seed), seed
        self.best, self.logged = self.task.best_cvar(), self.task.logged_cvar()
        self.logs, self.run = folder / f"{name}-{seed}.parquet", folder / f"{name}-{seed}"
        logs, last = pl.DataFrame(self.task.log(seed, round(scale * self.task.episodes))), cut - 1
        cut_off = pl.col("truncated") | ((pl.col("step") == last) & ~pl.col("terminated"))
        logs.filter(pl.col("step") <= last).with_columns(cut_off).write_parquet(self.logs)

    def true_cvar(self, name: str = "rep-lcb", *, forgetful: bool = False) -> float:
        """A `forgetful` policy is told that the episode is always on course, whatever it earned."""
        policy = lowtail.load_policy(self.run, name)

        def act(columns: sim.Columns, step: int, earned: object) -> object:
            told = earned.mean() if forgetful else earned
            return policy.act(pl.DataFrame(columns), step, told)

        return cvar(self.task.returns(act, self.seed, ROLLOUTS), self.task.tau)

    def regret(self, value: float) -> float:
        return (self.best - value) / (self.best - self.logged)

    def on_defaults(self) -> dict[str, float]:
        options = {"out": self.run, "tau": self.task.tau, "gamma": self.task.gamma}
        options |= {"seed": self.seed, "baselines": "none", "horizon": self.task.horizon}
        command = [sys.executable, "-m", "lowtail", "run", str(self.logs)]
        started = time.perf_counter()
        subprocess.run(
            command + [f"--{k}={v}" for k, v in options.items()], check=True, capture_output=True
        )
        seconds, true = time.perf_counter() - started, self.true_cvar()
        ours = api.report(self.run).summary["policies"]["rep-lcb"]
        low, high = ours["cvar"]["low"], ours["cvar"]["high"]
        return {
            "cvar": true,
            "regret": self.regret(true),
            "seconds": seconds,
            "covered": low <= true <= high,
            "width": (high - low) / (self.best - self.logged),
            "better": ours["verdict"] == "better",
        }

    def peers(self) -> dict[str, float]:
        api.baselines(self.run, baselines=PEERS, baseline_updates=PEER_UPDATES)
        return {"d3rlpy": min(self.regret(self.true_cvar(name)) for name in PEERS)}

    def ablations(self) -> dict[str, float]:
        api.baselines(self.run, baselines="unpenalised")
        found = {
            "no_penalty": self.true_cvar("unpenalised"),
            "no_budget": self.true_cvar(forgetful=True),
        }
        for family in ("block", "smooth"):
            api.fit(self.run, model_class=family)
            api.plan(self.run)
            found[f"{family}_only"] = self.true_cvar()
        return {name: self.regret(value) for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(sim.TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the logged episodes")
    parser.add_argument("--cut", type=int, default=10**6, help="steps to log of each episode")
    parser.add_argument("--skip", nargs="+", choices=["timing", "peers", "ablations"], default=[])
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        for name in options.tasks:
            for seed in options.seeds:
                case = Case(name, seed, options.scale, options.cut, Path(folder))
                row = case.on_defaults()
                if "timing" not in options.skip:
                    row["speedup"] = d3rlpy_seconds(case.run) / row["seconds"]
                row |= {} if "peers" in options.skip else case.peers()
                row |= {} if "ablations" in options.skip else case.ablations()
                print(name, f"seed={seed}", *(f"{k}={v:.3g}" for k, v in row.items()), flush=True)
                rows.append(row)
    means = pl.DataFrame(rows).drop("cvar").mean().row(0, named=True)
    print("mean", *(f"{name}={value:.3g}" for name, value in means.items()))


if __name__ == "__main__":
    main()
