"""Public tasks, from 100,000 steps of a good policy that acts at random 30% of the time.

    python benchmarks/classic.py [TASK ...] [--seeds 0 1 2] [--peers bc cql bcq qr-cql]

Every figure is a CVaR by true rollouts. "d3rlpy" is the best of its policies on those same
rollouts, which is a choice that nobody without the simulator could make. ICU-Sepsis needs the dev
extra.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distribution

import gymnasium as gym
import numpy as np
import polars as pl

import lowtail
from lowtail.core.risk import cvar
from lowtail.stages.baselines import PEERS

LOGGED_STEPS, RANDOM = 100_000, 0.3
Array = np.ndarray


@dataclass
class World:
    """A batch simulator: `move(states, actions, rng)` gives next states, rewards and ends."""

    start: Callable[[int, np.random.Generator], Array]
    move: Callable[[Array, Array, np.random.Generator], tuple[Array, Array, Array]]
    good: Callable[[Array], Array]
    actions: int
    horizon: int
    tau: float

    def play(self, act: Callable, count: int, rng: np.random.Generator) -> pl.DataFrame:
        states, episodes, earned, frames = (
            self.start(count, rng),
            np.arange(count),
            np.zeros(count),
            [],
        )
        for step in range(self.horizon):
            actions = np.asarray(act(states, step, earned))
            after, rewards, ended = self.move(states, actions, rng)
            columns = {"episode": episodes, "step": step, "action": actions, "reward": rewards}
            columns |= {f"obs_{i}": x for i, x in enumerate(states.T)}
            columns |= {f"next_obs_{i}": x for i, x in enumerate(after.T)}
            frames.append(pl.DataFrame(columns | {"terminated": ended}))
            states, episodes, earned = after[~ended], episodes[~ended], (earned + rewards)[~ended]
            if not len(states):
                break
        return pl.concat(frames).sort("episode", "step")

    def log(self, seed: int) -> pl.DataFrame:
        rng = np.random.default_rng(seed)

        def practice(states: Array, step: int, earned: Array) -> Array:
            random = rng.integers(self.actions, size=len(states))
            return np.where(rng.random(len(states)) < RANDOM, random, self.good(states))

        frame = self.play(practice, 15_000, rng)
        return frame.filter(pl.col("episode") <= frame["episode"][LOGGED_STEPS])

    def score(self, frame: pl.DataFrame) -> float:
        return cvar(frame.group_by("episode").agg(pl.sum("reward"))["reward"].to_numpy(), self.tau)


def tabular(
    chances: Array, after: Array, rewards: Array, ends: Array, first: Array, **task
) -> World:
    """From [state, action, outcome] tables. The good policy is the best for a discount of 0.99."""
    values, cumulative = np.zeros(len(first)), chances.cumsum(-1)
    for _ in range(300):
        table = (chances * (rewards + 0.99 * ~ends * values[after])).sum(-1)
        values = table.max(1)

    def move(states: Array, actions: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        below = cumulative[states[:, 0], actions] < rng.random((len(states), 1))
        at = states[:, 0], actions, below.sum(1).clip(max=chances.shape[-1] - 1)
        return after[at][:, None], rewards[at].astype(float), ends[at]

    def start(count: int, rng: np.random.Generator) -> Array:
        return rng.choice(len(first), (count, 1), p=first)

    return World(
        start, move, lambda states: table.argmax(1)[states[:, 0]], chances.shape[1], **task
    )


def toy_text(name: str, tau: float) -> World:
    env = gym.make(name, is_slippery=True).unwrapped
    table = np.zeros((env.observation_space.n, env.action_space.n, 3, 4))
    for state, action in np.ndindex(table.shape[:2]):
        table[state, action, : len(env.P[state][action])] = env.P[state][action]
    chances, after, rewards, ends = np.moveaxis(table, -1, 0)
    first = env.initial_state_distrib
    return tabular(chances, after.astype(int), rewards, ends > 0, first, horizon=200, tau=tau)


def sepsis() -> World:
    file = np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))
    kernel, died, survived = file["tx_mat"], 713, 714
    after = np.argsort(-kernel, -1)[..., : (kernel > 0).sum(-1).max()]
    chances = np.take_along_axis(kernel, after, -1)
    return tabular(
        chances, after, after == survived, after >= died, file["d_0"], horizon=500, tau=1
    )


def cart_pole() -> World:
    """Gymnasium's CartPole for 200 steps, with a tenth of the actions flipped."""

    def move(states: Array, actions: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        env = gym.make_vec("CartPole-v1", len(states), vectorization_mode="vector_entry_point")
        env.reset(seed=0)
        env.unwrapped.state = states.T.copy()
        after, rewards, ended, _, _ = env.step(actions ^ (rng.random(len(states)) < 0.1))
        return after.astype(float), rewards.astype(float), ended

    def start(count: int, rng: np.random.Generator) -> Array:
        return rng.uniform(-0.05, 0.05, (count, 4))

    return World(start, move, lambda states: 1 * (states @ [0.03, 0.1, 1, 0.3] > 0), 2, 200, 0.1)


WORLDS = {
    "cliff": lambda: toy_text("CliffWalking-v0", 0.1),
    "lake": lambda: toy_text("FrozenLake8x8-v1", 1),
    "sepsis": sepsis,
    "cartpole": cart_pole,
}


def measure(world: World, seed: int, peers: list[str], folder: str) -> dict[str, float]:
    logs, started = world.log(seed), time.perf_counter()
    labelled = {"categorical": "obs_0"} if logs["obs_0"].dtype.is_integer() else {}
    settings = {"tau": world.tau, "seed": seed, "horizon": world.horizon} | labelled
    result = lowtail.run(logs, folder, baselines="none", **settings)
    row = {"seconds": time.perf_counter() - started, "logged": world.score(logs)}
    if peers:
        lowtail.api.baselines(folder, baselines=peers, baseline_updates=4000)
    for name in ("rep-lcb", *peers):
        act = lowtail.load_policy(folder, name).act
        episodes = 2000 if world.tau < 1 else 5000
        row[name] = world.score(world.play(act, episodes, np.random.default_rng([seed, 1])))
    return row | result.summary["policies"]["rep-lcb"]["cvar"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(WORLDS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peers", nargs="*", default=PEERS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        for name in options.tasks:
            for seed in options.seeds:
                row = measure(WORLDS[name](), seed, options.peers, f"{folder}/{name}-{seed}")
                print(name, f"seed={seed}", *(f"{k}={v:.4g}" for k, v in row.items()), flush=True)


if __name__ == "__main__":
    main()
