"""Loading a run's policies to act with."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch

from lowtail.config.settings import Settings
from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.planning.policy import Choices, Ensemble
from lowtail.stages.baselines import FOLDER, PEERS
from lowtail.stages.candidates import our_policy
from lowtail.stages.context import Context
from lowtail.stages.plan import aim_of
from lowtail.stages.workers import in_threads, one_core_each
from lowtail.store.records import LOGGED, PRIMARY
from lowtail.store.rounds import Round, read_policy, read_rounds
from lowtail.store.run_reader import RunReader

ROWS_A_JOB = 25_000
PAIRS_A_JOB = 200_000


@dataclass(frozen=True)
class Served:
    """A policy on encoded states, with what it takes to encode them."""

    schema: Schema
    objective: Objective
    threshold: float
    choose: Callable[[Array, Array, Array, Array], Choices]

    def decide(self, states: Array, steps: Array, earned: Array, allowed: Array) -> Choices:
        """A large batch is shared among the cores."""
        size = min(ROWS_A_JOB, 1 + PAIRS_A_JOB // allowed.shape[1])
        with one_core_each(), torch.inference_mode():
            if len(states) <= size:
                return self.choose(states, steps, earned, allowed)
            jobs = np.array_split(np.lexsort((*states.T[:2], steps)), 1 + len(states) // size)
            asked = ((states[rows], steps[rows], earned[rows], allowed[rows]) for rows in jobs)
            parts = list(in_threads(lambda job: astuple(self.choose(*job)), asked))
        order = np.argsort(np.concatenate(jobs))
        return Choices(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))


def load_served(path: str | os.PathLike[str], name: str, given: dict[str, Any]) -> Served:
    run = RunReader(path)
    context = Context(run, Settings.merged(given), lambda done, total: None)
    if "ingest" not in run.records and (rounds := read_rounds(run.path))[1:]:
        return _explored(context, rounds, name, given)
    run.require("fit")
    run.require("plan")
    trained = run.require("baselines").params["baselines"] if "baselines" in run.records else []
    names = list(dict.fromkeys([PRIMARY, "risk-neutral", *trained]))
    if name == LOGGED:
        raise InputError("logged is current practice: there is nothing to load, just keep to it.")
    if name not in names:
        raise InputError(f"{path} has no policy {name!r}. It has {', '.join(names)}.")
    if name in PEERS:
        return Served(context.schema, context.objective, math.inf, _peer(context, name))
    members, settings = our_policy(context, name)
    if "tau" in given or "min_mean" in given:
        settings |= {"min_mean": None} | context.settings.model_dump(include=set(given))
    aim = aim_of([member.plans for member in members], settings, context.schema.sign, strict=True)
    ensemble = Ensemble(members, aim.threshold)
    return Served(context.schema, context.objective, aim.threshold, ensemble.decide)


def _explored(context: Context, rounds: list[Round], name: str, given: dict[str, Any]) -> Served:
    """An exploration's best policy, or that of the round which `name` gives."""
    named = {f"round-{done.number}": done for done in rounds[1:]}
    done = (named | {PRIMARY: rounds[rounds[-1].best or -1]}).get(name)
    if done is None or done.learned is None:
        raise InputError(
            f"{context.run.path} has no policy {name!r}. It has round-1 to round-{len(named)}, "
            "and with no name gives the best."
        )
    member = read_policy(context.run.path, done)
    settings = done.params | {"min_mean": None} | context.settings.model_dump(include=set(given))
    aim = aim_of([member.plans], settings, 1.0, strict=True)
    decide = Ensemble([member], aim.threshold).decide
    return Served(done.learned.columns, done.learned.objective, aim.threshold, decide)


def _peer(context: Context, name: str) -> Callable[[Array, Array, Array, Array], Choices]:
    """A d3rlpy policy has no shortfall. Its support is judged by our first model."""
    from lowtail.adapters.d3rlpy_baselines import load_baseline

    baseline, phi = load_baseline(context.run.path / FOLDER / name), context.models[0].feature_map

    def choose(states: Array, steps: Array, earned: Array, allowed: Array) -> Choices:
        actions, rows = baseline.act(states, steps, allowed), np.arange(len(states))
        others = allowed & (np.arange(allowed.shape[1]) != actions[:, None])
        second = np.where(others.any(1), baseline.act(states, steps, others), -1)
        seen = phi.representation.see(states, torch.from_numpy(steps))
        supported = phi.supported(seen, phi.logging_policy(seen))[rows, actions] & seen.familiar
        return Choices(actions, second, np.full(len(states), np.nan), supported.numpy())

    return choose
