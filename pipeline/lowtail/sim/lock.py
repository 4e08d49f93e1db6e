"""The combination lock of Zhang et al. (2022), the usual test of exploration."""

from __future__ import annotations

from itertools import product

import numpy as np
from scipy.linalg import hadamard

from lowtail.core.transitions import Array
from lowtail.sim.dynamics import Dynamics, Outcome
from lowtail.sim.task import Columns, Task

BAD = 2
NOISE = 0.1


def combination_lock(seed: int = 0, horizon: int = 10, actions: int = 10) -> Task:
    """Only one action in each good state leads on, and only the last such action pays 1.

    Each step has two good hidden states, and a bad one that is never left. A wrong action pays 0.1
    half the time, as a lure. The state and the step are seen one-hot, with noise, through a
    Hadamard matrix. The seed sets the combination.
    """
    combination = np.random.default_rng(seed).integers(actions, size=(horizon, 2))
    states = list(product(range(horizon), range(3)))

    def rule(state: tuple[int, int], action: int, _: int) -> list[Outcome]:
        step, kind = state
        last = step == horizon - 1
        first, second, bad = (None if last else (step + 1, each) for each in range(3))
        if kind == BAD:
            return [(1.0, bad, 0)]
        if action == combination[step, kind]:
            return [(0.5, first, last), (0.5, second, last)]
        return [(0.5, bad, 0.1), (0.5, bad, 0)]

    codes = np.hstack([np.tile(np.eye(3), (horizon, 1)), np.repeat(np.eye(horizon), 3, 0)])
    mixing = hadamard(1 << (codes.shape[1] - 1).bit_length())[: codes.shape[1]]

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        mixed = (codes[s] + rng.normal(0, NOISE, codes[s].shape)) @ mixing
        return {f"obs_{i}": column for i, column in enumerate(mixed.T.astype(np.float32))}

    start = [step == 0 and kind != BAD for step, kind in states]
    dynamics = Dynamics.from_rule(rule, states, actions, horizon, start, unit=0.1)
    uniform = np.broadcast_to(1 / actions, (horizon, len(states), actions))
    return Task(dynamics, observe, np.arange(actions), uniform, tau=1.0, episodes=1000)
