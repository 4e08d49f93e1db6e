"""Small MDPs, written as in `oracles`, as true models and as logs."""

import numpy as np
import polars as pl
import torch

from ingest.samples import read_logs
from lowtail.config.ingest import IngestSettings
from lowtail.core.model import Features, LowRankModel, Outcomes

GAMBLE = [
    [[(0.5, 0, 0), (0.5, 2, 1)], [(0.85, 4, 1), (0.15, -10, None)]],
    [[(0.5, 0, 1), (0.5, 2, 0)], [(0.9, 3, 0), (0.1, -8, 1)]],
]
"""Action 0 is safe. Action 1 has the better mean and the worse tail."""


def true_model(outcomes, start=None, widths=None, shifts=None):
    """The model with one sparse feature for each pair. States may differ in their actions."""
    shape = len(outcomes), max(map(len, outcomes))
    shifts = np.zeros(shape) if shifts is None else shifts
    known, offsets, indices, shares = {}, [0], [], []
    for state, action in np.ndindex(shape):
        for chance, reward, after in (outcomes[state][action : action + 1] or [[]])[0]:
            key = shape[0] if after is None else after, reward - shifts[state, action]
            indices.append(known.setdefault(key, len(known)))
            shares.append(chance)
        offsets.append(len(indices))
    successors, rewards = zip(*known, strict=True)
    measure = Outcomes(
        *(torch.tensor(successors), torch.tensor(rewards).float(), torch.zeros(0, len(known))),
        *(torch.tensor(offsets), torch.tensor(indices), torch.tensor(shares).float()),
    )
    features = Features(
        torch.zeros(*shape, 0),
        torch.arange(shape[0] * shape[1]).view(*shape, 1),
        torch.ones(*shape, 1),
        torch.tensor(shifts).float(),
        torch.zeros(shape) if widths is None else torch.tensor(widths).float(),
    )
    usable = torch.arange(shape[1]) < torch.tensor(list(map(len, outcomes)))[:, None]
    first = torch.eye(shape[0])[0] if start is None else torch.tensor(start).float()
    reach = float(shifts.min()), float(shifts.max())
    return LowRankModel(lambda step: (features, usable), measure, first, reach)


def log(outcomes, episodes, steps, seed=0, practice=None, start=None):
    """Episodes of `practice` [state, action], which is uniform by default. The state is `obs_0`."""
    rng, rows = np.random.default_rng(seed), []
    shape = len(outcomes), len(outcomes[0])
    practice = np.full(shape, 1 / shape[1]) if practice is None else np.asarray(practice)
    acting = practice.cumsum(1)
    moving = [[np.cumsum([p for p, _, _ in listed]) for listed in each] for each in outcomes]
    firsts = np.zeros(episodes, int) if start is None else rng.choice(shape[0], episodes, p=start)
    for episode, state in enumerate(firsts.tolist()):
        for step, (u, v) in enumerate(rng.random((steps, 2)) * (1 - 1e-9)):
            action = int(acting[state].searchsorted(u, "right"))
            _, reward, after = outcomes[state][action][
                moving[state][action].searchsorted(v, "right")
            ]
            ended = after is None
            rows.append((episode, step, state, action, float(reward), after or 0, ended))
            if ended:
                break
            state = after
    names = ["episode", "step", "obs_0", "action", "reward", "next_obs_0", "terminated"]
    return pl.DataFrame(rows, names, orient="row")


def transitions(frame, **settings):
    dataset = read_logs(frame, IngestSettings(**settings))
    return dataset.transitions(), dataset.objective


def low_rank_world(rng, states=12, actions=3, rank=3):
    """An MDP of this rank, its φ [state, action, rank] and its kernel [state, action, state]."""
    phi = rng.dirichlet([0.4] * rank, (states, actions))
    mu = np.kron(np.eye(rank), np.ones(states // rank)) * rng.uniform(0.5, 1, states) + 0.01
    kernel = phi @ (mu / mu.sum(1, keepdims=True))
    outcomes = [[[(p, t % 4, t) for t, p in enumerate(row)] for row in rows] for rows in kernel]
    return outcomes, phi, kernel
