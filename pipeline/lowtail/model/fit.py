"""From transitions to a fitted model: screen, train, cluster, choose the class, estimate μ."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lowtail.core.objective import Objective
from lowtail.core.transitions import Array, Transitions
from lowtail.model.anchors import Anchors
from lowtail.model.classes import Hypothesis, Trial, with_constant
from lowtail.model.clusters import ward_cuts
from lowtail.model.fitted import FittedModel, Located, cut_off_at, estimate, see_rows
from lowtail.model.inputs import Inputs
from lowtail.model.network import Examples, Training, train
from lowtail.model.representation import Representation, SuppliedFeatures, with_clock
from lowtail.model.screening import drifts, relevant_columns

SCREENING_ROWS = 60_000
CHOOSING_PARTS = 7
"""One episode in this many is kept from the network, to choose the class."""
UPDATES_A_ROOT = 3.0
"""Network updates for each square root of the number of rows."""
ONWARD_DIRECTIONS = 12


@dataclass(frozen=True)
class Recipe:
    """How to fit. The defaults read everything from the data."""

    objective: Objective
    ordered_actions: bool = False
    family: str | None = None
    updates: int | None = None
    supplied: SuppliedFeatures | None = None
    device: str = "cpu"


@dataclass(frozen=True)
class Fit:
    """A model, and the evidence for it."""

    model: FittedModel
    losses: list[float]  # the negative log-likelihood as training went, relative to the marginal
    errors: list[tuple[Hypothesis, float]]  # each class's held-out error, the best first


def assign_folds(groups: Array, count: int, rng: np.random.Generator) -> Array:
    """A fold for each row, with folds of near-equal numbers of whole groups."""
    names, index = np.unique(groups, return_inverse=True)
    return (rng.permutation(len(names)) % count)[index]


def fit(data: Transitions, recipe: Recipe, rng: np.random.Generator) -> Fit:
    """Fit on `data` alone. The network trains on most episodes, and the rest choose the class."""
    limit = _time_limit(data, recipe.objective)
    data = cut_off_at(data, limit)
    held_out = assign_folds(data.groups, CHOOSING_PARTS, rng) == 1
    representation, losses = _represent(data, held_out, recipe, rng)
    now, following = see_rows(representation, data)
    anchors = Anchors.choose(representation, data, now, following)
    rows = Located.of(anchors, data, now, following, limit)
    partitions = _partitions(representation)
    if recipe.supplied is not None:
        errors = [(Hypothesis("linear", math.inf, *partitions[0]), math.nan)]
    elif not held_out.any():
        errors = [(Hypothesis("block", 1.0, *partitions[-1]), math.nan)]
    else:
        trial = _trial(representation, anchors, rows, held_out, recipe.objective)
        errors = [
            each for each in trial.errors(partitions) if recipe.family in (None, each[0].family)
        ]
        errors.sort(key=lambda each: each[1])
    model = estimate(representation, errors[0][0], anchors, rows, limit, recipe.supplied)
    return Fit(model, losses, errors)


def _time_limit(data: Transitions, objective: Objective) -> int:
    """The last logged step, if every episode there is flagged as ended and the horizon is too."""
    last = int(data.steps.max())
    timed_out = (
        last > 0 and objective.steps <= last + 1 and data.terminated[data.steps == last].all()
    )
    return last if timed_out and objective.horizon is not None else -1


def _represent(
    data: Transitions, held_out: Array, recipe: Recipe, rng: np.random.Generator
) -> tuple[Representation, list[float]]:
    sample = _sample(data, SCREENING_ROWS, rng)
    inputs = Inputs.fit(sample.states, data.categories)
    if recipe.supplied is None:
        inputs = relevant_columns(sample, inputs)
    timed = recipe.objective.horizon is not None and drifts(sample, inputs, rng)
    last_step = int(data.steps.max()) if timed else None
    states, next_states, numeric = inputs(data.states), inputs(data.next_states), inputs.numeric
    examples = Examples(
        states,
        torch.from_numpy(data.actions),
        torch.from_numpy(data.rewards).float(),
        next_states,
        torch.from_numpy(data.has_next).float(),
        torch.from_numpy(data.terminated).float(),
    )
    if last_step is not None:
        steps, numeric = torch.from_numpy(data.steps), np.append(numeric, states.shape[1])
        now, later = (
            with_clock(states, steps, last_step),
            with_clock(next_states, 0 * steps + last_step / 2, last_step),
        )
        examples = replace(examples, states=now, next_states=later)
    updates = recipe.updates or max(100, round(UPDATES_A_ROOT * len(data) ** 0.5))
    training = Training(updates, _discount(recipe.objective), recipe.device)
    examples = examples[torch.from_numpy(np.flatnonzero(~held_out))]
    actions = data.action_count, recipe.ordered_actions
    network, losses = train(examples, numeric, *actions, training, rng)
    empty = torch.zeros(0, 0)
    representation = Representation(inputs, network, last_step, empty, empty, False, empty, 0.0)
    return representation.clustered(states, rng), losses


def _discount(objective: Objective) -> float:
    """A discount that looks about as far ahead as the objective does."""
    return min(objective.gamma, 1 - 1 / objective.steps)


def _sample(data: Transitions, rows: int, rng: np.random.Generator) -> Transitions:
    """Whole episodes, with at most about `rows` rows."""
    parts = min(math.ceil(len(data) / rows), len(data.first_rows))
    return data if parts == 1 else data.take(assign_folds(data.episodes, parts, rng) == 0)


def _partitions(representation: Representation) -> list[tuple[Tensor, Tensor]]:
    """Cells from one to a cluster each, and with drift, periods from one to a step each."""
    count = len(representation.centres)
    sizes = sorted({round(count ** (i / 14)) for i in range(14)})
    cuts = [*ward_cuts(representation.profiles(), sizes), torch.arange(count)]
    steps = 1 + (representation.last_step or 0)
    periods = sorted({min(steps, each) for each in (1, 2, 4, 16)})
    return [(cells, torch.arange(steps) * each // steps) for cells in cuts for each in periods]


def _trial(
    representation: Representation,
    anchors: Anchors,
    rows: Located,
    held_out: Array,
    objective: Objective,
) -> Trial:
    network, hidden = representation.network, representation.inputs(anchors.states)
    hidden = representation.hidden(hidden)
    onward = representation.embed(hidden - hidden.mean(0))[:, :ONWARD_DIRECTIONS]
    after = torch.column_stack([_discount(objective) * network.value(hidden), onward])
    after = torch.nn.functional.pad(after, (0, 0, 0, 1))[rows.successors]
    features, shift = representation.smooth(rows.seen.hidden, rows.actions)
    practice = network.logging_logits(rows.seen.hidden).softmax(-1)
    chance = practice.gather(1, rows.actions[:, None])[:, 0].clamp(min=0.25 / practice.shape[1])
    return Trial(
        *(rows.seen, rows.actions, rows.rewards + after[:, 0], after[:, 1:]),
        *(with_constant(features), shift, torch.from_numpy(held_out), chance.rsqrt()),
    )
