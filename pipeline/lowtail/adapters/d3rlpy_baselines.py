"""d3rlpy's discrete offline learners, trained on the same rows and objective as our policy."""

from __future__ import annotations

import io
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_model

from lowtail.adapters.d3rlpy_inputs import Encoder, batch_arrays
from lowtail.core.objective import Objective
from lowtail.core.parts import Parts
from lowtail.core.transitions import Array, Transitions
from lowtail.errors import InputError

BASELINES = ("bc", "cql", "bcq", "qr-cql")
"""Behaviour cloning, conservative and batch-constrained Q-learning, and quantile CQL's tail."""

BATCH = 128
QUANTILES = 20
CURVE_POINTS = 40
SCORED_AT_ONCE = 8192
LONG_HORIZON, LONG_GAMMA = 20, 0.995
"""Over this many steps or more, Q-learning is steadier with a slight discount."""

_DESCRIPTION, _WEIGHTS = "baseline.json", "weights.safetensors"


@dataclass(frozen=True)
class Baseline:
    """A trained d3rlpy learner, with the encoding of its inputs."""

    name: str
    tau: float
    encode: Encoder
    learner: Any
    curves: dict[str, list[float]]  # each loss, averaged over equal stretches of training

    def scores(self, states: Array, steps: Array) -> Array:
        """[n, F] and [n] to [n, A], higher being better. For "bc" they are log-probabilities."""
        scores = np.empty((len(states), self.learner.action_size))
        with torch.no_grad():
            for start in range(0, len(states), SCORED_AT_ONCE):
                part = slice(start, start + SCORED_AT_ONCE)
                scores[part] = self._score(torch.from_numpy(self.encode(states[part], steps[part])))
        return scores

    def act(self, states: Array, steps: Array, allowed: Array) -> Array:
        """The allowed action [n] with the best score."""
        scores = np.nan_to_num(self.scores(states, steps))
        return np.where(allowed, scores, -np.inf).argmax(1)

    def save(self, folder: Path) -> None:
        """Write the weights as safetensors and the rest as JSON, where d3rlpy would pickle."""
        folder.mkdir(parents=True, exist_ok=True)
        save_model(_networks(self.learner), str(folder / _WEIGHTS))
        description = {
            "name": self.name,
            "tau": self.tau,
            "encoder": asdict(self.encode),
            "action_count": self.learner.action_size,
            "config": json.loads(self.learner.config.serialize()),
            "curves": self.curves,
        }
        (folder / _DESCRIPTION).write_text(json.dumps(description, indent=2), encoding="utf-8")

    def _score(self, inputs: torch.Tensor) -> Array:
        modules = self.learner.impl.modules
        if self.name == "bc":
            return modules.imitator(inputs).logits.numpy()
        output = modules.q_funcs[0](inputs)
        if self.name == "qr-cql":  # the head's quantiles are not in order
            tail = (self.tau * QUANTILES - torch.arange(QUANTILES)).clamp(0, 1)
            return (output.quantiles.sort(dim=-1).values @ tail / tail.sum()).numpy()
        if self.name == "cql":
            return output.q_value.numpy()
        # BCQ ranks the actions that it permits by value, and the rest below them by likelihood.
        logits = modules.imitator(inputs).logits
        rarity = logits - logits.amax(dim=1, keepdim=True)
        permitted = rarity > math.log(self.learner.config.action_flexibility)
        values = output.q_value - output.q_value.amin(dim=1, keepdim=True)
        return torch.where(permitted, values, rarity).numpy()


def train_baseline(
    name: str, logs: Parts[Transitions], objective: Objective, tau: float, seed: int, updates: int
) -> Baseline:
    """Train one of `BASELINES`, with no output and no use of the global random generators."""
    if name not in BASELINES:
        raise InputError(f"There is no baseline {name!r}. Choose from {', '.join(BASELINES)}.")
    data = logs.first
    encode, rng = Encoder.fit(data, objective), np.random.default_rng(seed)
    learner = _build(_config(name, data, objective), encode, data.action_count, seed)
    losses = []
    with torch.enable_grad(), _one_thread():
        for data in logs.for_updates(updates, BATCH):
            arrays = batch_arrays(data, rng.integers(len(data), size=BATCH), objective, encode, rng)
            batch = _d3rlpy().dataset.TransitionMiniBatch(**arrays, transitions=[])
            losses.append(learner.update(batch))
    stretches = np.array_split(np.arange(updates), min(CURVE_POINTS, updates))
    curves = {
        loss: [float(np.mean([losses[i][loss] for i in stretch])) for stretch in stretches]
        for loss in losses[0]
    }
    return Baseline(name, tau, encode, learner, curves)


def load_baseline(folder: Path) -> Baseline:
    """The baseline that `Baseline.save` wrote."""
    saved = json.loads((folder / _DESCRIPTION).read_bytes())
    encode = Encoder(**saved["encoder"])
    config = _config_type(saved["name"]).deserialize_from_dict(saved["config"])
    learner = _build(config, encode, saved["action_count"], seed=0)
    load_model(_networks(learner), folder / _WEIGHTS)
    return Baseline(saved["name"], saved["tau"], encode, learner, saved["curves"])


def _config_type(name: str) -> Any:
    algos = _d3rlpy().algos
    special = {"bc": algos.DiscreteBCConfig, "bcq": algos.DiscreteBCQConfig}
    return special.get(name, algos.DiscreteCQLConfig)


def _config(name: str, data: Transitions, objective: Objective) -> Any:
    """Settings for a short run. With d3rlpy's defaults the target network would never update."""
    d3rlpy, spread = _d3rlpy(), float(data.rewards.std())
    q_learning = {
        "learning_rate": 5e-4,
        "gamma": min(objective.gamma, 1.0 if objective.steps < LONG_HORIZON else LONG_GAMMA),
        "target_update_interval": 200,
        "reward_scaler": d3rlpy.preprocessing.MultiplyRewardScaler(1 / (spread or 1)),
    }
    quantile_head = d3rlpy.models.QRQFunctionFactory(n_quantiles=QUANTILES)
    settings: dict[str, dict[str, Any]] = {
        "bc": {"beta": 0.0},  # a penalty on the logits flattens the probabilities
        "bcq": q_learning | {"beta": 0.0, "action_flexibility": 0.1},
        "cql": q_learning | {"alpha": 0.1},
        "qr-cql": q_learning | {"alpha": 0.1, "q_func_factory": quantile_head},
    }
    return _config_type(name)(batch_size=BATCH, **settings[name])


def _build(config: Any, encode: Encoder, action_count: int, seed: int) -> Any:
    learner = config.create(device=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        learner.create_impl((encode.width,), action_count)
    return learner


def _networks(learner: Any) -> torch.nn.Module:
    """The networks that decide, without the target copy that only training needs."""
    modules = learner.impl.modules.get_torch_modules()
    return torch.nn.ModuleDict({name: m for name, m in modules.items() if name != "targ_q_funcs"})


@contextmanager
def _one_thread() -> Iterator[None]:
    """Batches this small gain little from threads, and crawl when those compete for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@cache
def _d3rlpy() -> Any:
    """Import d3rlpy, which is slow, prints a notice and changes settings of the whole process."""
    import structlog

    precision, logging = torch.get_float32_matmul_precision(), structlog.get_config()
    with (
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        import d3rlpy
    torch.set_float32_matmul_precision(precision)
    structlog.configure(**logging)
    return d3rlpy
