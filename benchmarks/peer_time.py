"""The seconds that d3rlpy takes to give a policy and an estimate of its value."""

from __future__ import annotations

import io
import time
from contextlib import redirect_stdout
from pathlib import Path

import d3rlpy
import numpy as np

from lowtail.adapters.d3rlpy_baselines import BATCH, QUANTILES
from lowtail.adapters.d3rlpy_inputs import Encoder
from lowtail.store.dataset import read_objective, read_part

UPDATES = 2000


def d3rlpy_seconds(run: Path) -> float:
    """Quantile CQL, then fitted Q evaluation, on a run's rows. Imports and reading are free."""
    data = read_part(run, 0)
    inputs = Encoder.fit(data, read_objective(run))(data.states, data.steps)
    ends = np.isin(np.arange(len(data)), data.last_rows)
    head = d3rlpy.models.QRQFunctionFactory(n_quantiles=QUANTILES)
    settings = {"batch_size": BATCH, "q_func_factory": head, "target_update_interval": 200}
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    started = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        dataset = d3rlpy.dataset.MDPDataset(
            *(inputs, data.actions, data.rewards, ends),
            action_space=d3rlpy.ActionSpace.DISCRETE,
            action_size=data.action_count,
        )
        learner = d3rlpy.algos.DiscreteCQLConfig(alpha=0.1, **settings).create()
        learner.fit(dataset, UPDATES, UPDATES, **quiet)
        judge = d3rlpy.ope.DiscreteFQE(learner, d3rlpy.ope.FQEConfig(**settings))
        judge.fit(dataset, UPDATES, UPDATES, **quiet)
    return time.perf_counter() - started
