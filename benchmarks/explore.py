"""Online exploration.

    python benchmarks/explore.py lock [--horizons 10 30] [--seeds 0 1 2 3 4] [--no-peers]
    python benchmarks/explore.py tail
    python benchmarks/explore.py repair

lock: the episodes and seconds that Rep-UCB needs, and how often uniform play and d3rlpy's DQN reach
the reward in as many episodes. tail: UCB-driven CVaR learning on the demo's task. repair: `explore
--from` on a log that lacks a good action, beside uniform collection.
"""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from scipy.linalg import hadamard

import lowtail
from lowtail import sim
from lowtail.adapters.environments import Simulator
from lowtail.core.risk import cvar
from lowtail.sim.lock import BAD, combination_lock
from lowtail.sim.solver import policy_cvar

LOCK = "lowtail/CombinationLock-v0"
WAVE = 100


def true_returns(task: sim.Task, folder: Path, episodes: int) -> np.ndarray:
    policy = lowtail.load_policy(folder)
    return task.returns(lambda seen, *rest: policy.act(pl.DataFrame(seen), *rest), 1, episodes)


def lock(seed: int, horizon: int, peers: bool, folder: Path) -> dict[str, float]:
    options, started = {"task_seed": seed, "horizon": horizon}, time.perf_counter()
    settings = {"tau": 1, "target": 0.9, "episodes": 150 * horizon**2, "batch": 30 * horizon}
    done = lowtail.explore(LOCK, folder, env_options=options, seed=seed, **settings)
    task, episodes = combination_lock(seed, horizon), done.summary["exploration"]["episodes"]
    row = {"episodes": episodes, "seconds": time.perf_counter() - started}
    row["mean"] = true_returns(task, folder, 1000).mean()
    if peers:
        rng = np.random.default_rng(seed)
        uniform = task.returns(
            lambda _, step, so_far: rng.integers(10, size=len(so_far)), 0, episodes
        )
        row |= {"uniform_wins": (uniform >= 1).sum(), "dqn_wins": dqn_wins(options, episodes, seed)}
    return row


def dqn_wins(options: dict[str, int], episodes: int, seed: int) -> int:
    """Double DQN, with ε falling from 1 to 0.1, and an update for every four episodes."""
    import d3rlpy
    import structlog

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    d3rlpy.seed(seed)
    rng, horizon, wins = np.random.default_rng(seed), options["horizon"], 0
    config = d3rlpy.algos.DoubleDQNConfig(
        batch_size=128, learning_rate=1e-3, gamma=0.99, target_update_interval=100
    )
    agent, buffer = config.create(), None

    def observations(now) -> np.ndarray:
        return np.column_stack(list(now.seen.values()))

    def choose(now) -> np.ndarray:
        drawn, share = rng.integers(10, size=len(now.episodes)), max(0.1, 1 - 2 * first / episodes)
        greedy = drawn if buffer is None else agent.predict(observations(now))
        return np.where(rng.random(len(drawn)) < share, drawn, greedy)

    with Simulator(LOCK, options) as simulator:
        for first in range(0, episodes, WAVE):
            moves = list(simulator.play(choose, min(WAVE, episodes - first), horizon, 1.0, rng))
            steps = [
                (observations(m.before), m.actions[:, None], m.rewards[:, None]) for m in moves
            ]
            arrays = [np.stack(each, 1).astype(np.float32) for each in zip(*steps, strict=True)]
            played = [d3rlpy.dataset.Episode(*each, True) for each in zip(*arrays, strict=True)]
            wins += int((moves[-1].rewards == 1).sum())
            if buffer is None:
                buffer = d3rlpy.dataset.create_fifo_replay_buffer(500_000, played[:1])
                agent.create_impl(arrays[0].shape[2:], 10)
            for episode in played:
                buffer.append_episode(episode)
            for _ in range(len(played) // 4):
                agent.update(buffer.sample_transition_batch(config.batch_size))
    return wins


def tail(seed: int, folder: Path) -> dict[str, float]:
    task = sim.demo()
    best, spread = task.best_cvar(), np.full(task.logging_policy.shape, 1 / len(task.labels))
    uniform = policy_cvar(task.dynamics, spread, task.tau)
    lowtail.explore("lowtail/Demo-v0", folder, tau=task.tau, episodes=60_000, batch=5000, seed=seed)
    true = cvar(true_returns(task, folder, 100_000), task.tau)
    shares = {"regret": true, "mean_optimal": task.risk_neutral_cvar()}
    return {name: (best - value) / (best - uniform) for name, value in shares.items()}


def repair(seed: int, folder: Path) -> dict[str, float]:
    """A lock of 4 steps and 5 actions. Its logs mostly get to the last step, and never open it."""
    options = {"task_seed": seed, "horizon": 4, "actions": 5}
    task = combination_lock(seed, 4, 5)
    right = task.dynamics.mean_values()[np.arange(12) // 3, np.arange(12)].argmax(-1)
    practice = 0.8 * np.eye(5)[right] + 0.04
    practice[[9, 10]], practice[BAD::3] = (1 - np.eye(5)[right[[9, 10]]]) / 4, 0.2
    timid = replace(task, logging_policy=np.broadcast_to(practice, (4, 12, 5)))
    old = pl.DataFrame(timid.log(seed, 500))

    def best(states: pl.DataFrame, step: int, earned: np.ndarray) -> np.ndarray:
        codes = states.to_numpy() @ hadamard(8)
        return right[3 * codes[:, 3:7].argmax(1) + codes[:, :3].argmax(1)]

    def judged(logs: object, name: str) -> tuple[float, float]:
        run = lowtail.run(logs, folder / name, tau=1, seed=seed, baselines="none", policy=best)
        number = run.summary["policies"]["best"]["coverage"]["relative_condition_number"]
        return 1 - true_returns(task, run.path, 5000).mean(), number or np.inf

    found = {"before": judged(old, "before")}
    for episodes in (250 * 2**i for i in range(7)):
        settings = {"episodes": episodes, "batch": episodes // 6, "seed": seed}
        out, start = folder / f"more-{episodes}", folder / "before"
        logs = lowtail.explore(LOCK, out, start=start, env_options=options, **settings).logs
        found["explored"] = judged(logs, f"explored-{episodes}")
        if found["explored"][0] <= 0.1:
            break
    for times in (2, 8):
        more = pl.DataFrame(task.log(seed + 100, times * episodes))
        logs = pl.concat([old, more.with_columns(pl.col("episode") + 500)])
        found[f"uniform_{times}x"] = judged(logs, f"uniform-{times}")
    return {"episodes": episodes} | {
        f"{name}_{figure}": value
        for name, pair in found.items()
        for figure, value in zip(("regret", "condition"), pair, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["lock", "tail", "repair"])
    parser.add_argument("--horizons", nargs="+", type=int, default=[10, 30])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    horizons = options.horizons if options.task == "lock" else [None]
    for horizon, seed in itertools.product(horizons, options.seeds):
        with tempfile.TemporaryDirectory() as name:
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{name}/mlflow.db"
            if horizon:
                row = {"horizon": horizon} | lock(
                    seed, horizon, not options.no_peers, Path(name, "x")
                )
            else:
                row = {"tail": tail, "repair": repair}[options.task](seed, Path(name, "x"))
        print(f"seed={seed}", *(f"{k}={v:.5g}" for k, v in row.items()), flush=True)


if __name__ == "__main__":
    main()
