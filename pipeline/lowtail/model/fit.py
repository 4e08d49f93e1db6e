"""From transitions to a fitted model: screen, train, cluster, choose the class, estimate μ."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from lowtail.core.objective import Objective
from lowtail.core.transitions import Array, Transitions
from lowtail.model.anchors import Anchors
from lowtail.model.classes import Family, Hypothesis
from lowtail.model.fitted import FittedModel, Located, cut_off_at, estimate, see_rows
from lowtail.model.inputs import Inputs
from lowtail.model.network import Examples, Training, train
from lowtail.model.representation import Representation, SuppliedFeatures, with_clock
from lowtail.model.screening import drifts, relevant_columns
from lowtail.model.selection import SHORTFALLS, WHOLE, Trial, finalist, partitions

SCREENING_ROWS = 60_000
TRAINING_INPUTS = 100_000_000
"""The network trains on a sample if the rows would give more inputs than this. μ uses them all."""
FEW_REWARDS = 8
"""So few distinct rewards are outcomes as they stand. A shift would only blur them."""
CHOOSING_PARTS = 7
"""One episode in this many is kept from the network, to choose the class."""
UPDATES_A_ROOT = 2.5
"""Network updates for each square root of the number of rows."""


@dataclass(frozen=True)
class Recipe:
    """How to fit. The defaults read everything from the data."""

    objective: Objective
    ordered_actions: bool = False
    family: Family | None = None
    updates: int | None = None
    supplied: SuppliedFeatures | None = None
    device: str = "cpu"


@dataclass(frozen=True)
class Fit:
    """A model, and the evidence for it."""

    model: FittedModel
    losses: list[float]  # the negative log-likelihood as training went, relative to the marginal
    errors: list[tuple[Hypothesis, float]]  # each class's held-out error, the chosen one first


def assign_folds(groups: Array, count: int, rng: np.random.Generator) -> Array:
    """A fold for each row, with folds of near-equal numbers of whole groups."""
    names, index = np.unique(groups, return_inverse=True)
    return (rng.permutation(len(names)) % count)[index]


@dataclass(frozen=True)
class _View:
    """The training rows, in the terms of one way to cluster states."""

    representation: Representation
    anchors: Anchors
    rows: Located

    @classmethod
    def of(cls, representation: Representation, data: Transitions, limit: int) -> _View:
        now, following = see_rows(representation, data)
        while len(used := now.clusters.unique()) < len(representation.centres):
            representation = replace(representation, centres=representation.centres[used])
            now, following = see_rows(representation, data)
        anchors = Anchors.choose(representation, data, now, following)
        return cls(representation, anchors, Located.of(anchors, data, now, following, limit))


def fit(data: Transitions, recipe: Recipe, rng: np.random.Generator) -> Fit:
    """Fit on `data` alone. The network trains on most episodes, and the rest choose the class."""
    limit = _time_limit(data, recipe.objective)
    data = cut_off_at(data, limit)
    held_out = assign_folds(data.groups, CHOOSING_PARTS, rng) == 1
    representations, losses = _represent(data, held_out, recipe, rng)
    view = _View.of(representations[0], data, limit)
    if recipe.supplied is not None:
        errors = [(Hypothesis("linear", math.inf, *partitions(view.representation)[0]), math.nan)]
    elif not held_out.any():
        errors = [(Hypothesis("block", 1.0, *partitions(view.representation)[-1]), math.nan)]
    else:
        trial = _trial(view, held_out, recipe.objective)
        blobs = [_View.of(each, data, limit) for each in representations[1:]]
        view, errors = _choose(trial, view, blobs, recipe.family)
    model = estimate(
        view.representation, errors[0][0], view.anchors, view.rows, limit, recipe.supplied
    )
    return Fit(model, losses, errors)


def _trial(view: _View, held_out: Array, objective: Objective) -> Trial:
    representation, rows = view.representation, view.rows
    hidden = representation.hidden(representation.inputs(view.anchors.states))
    values = _discount(objective) * representation.network.value(hidden)
    following = torch.column_stack([values, representation.embed(hidden - hidden.mean(0))])
    following = torch.nn.functional.pad(following, (0, 0, 0, 1))[rows.successors]
    unseen = torch.from_numpy(held_out)
    return Trial(representation, rows.seen, rows.actions, rows.rewards, following, unseen)


def _choose(
    trial: Trial, learned: _View, blobs: list[_View], family: Family | None
) -> tuple[_View, list[tuple[Hypothesis, float]]]:
    """The view and the class to plan with, which comes first, and the other classes' errors.

    Where states never repeat, the network can memorise single rows, and the planner seeks out what
    it memorised. An average error hardly shows that, so there a class that leans less on the
    network wins whenever it rivals the best.
    """
    families: tuple[Family, ...] = (family,) if family else ("block", "smooth")
    scores = trial.scores(learned.representation, learned.rows.seen, families)
    finalists = [finalist(scores, each) for each in families]
    view, chosen = learned, min(finalists, key=lambda each: each.errors[SHORTFALLS])
    if learned.representation.exact:
        if finalists[-1].rivals(chosen, 1.0):
            chosen = finalists[-1]
    elif "block" in families:
        for option, margin in [*((each, 2.0) for each in blobs), (learned, 1.0)]:
            own = scores
            if option is not learned:
                own = trial.scores(option.representation, option.rows.seen, ("block",))
            block = finalist(own, "block")
            if block.rivals(chosen, margin):
                view, chosen = option, block
                break
    return view, [(each.hypothesis, each.errors[WHOLE]) for each in (chosen, *scores)]


def _time_limit(data: Transitions, objective: Objective) -> int:
    """The last logged step, if every episode there is flagged as ended and the horizon is too."""
    last = int(data.steps.max())
    timed_out = (
        last > 0 and objective.steps <= last + 1 and data.terminated[data.steps == last].all()
    )
    return last if timed_out and objective.horizon is not None else -1


def _represent(
    data: Transitions, held_out: Array, recipe: Recipe, rng: np.random.Generator
) -> tuple[list[Representation], list[float]]:
    sample = data.take(_sample(data, SCREENING_ROWS, rng))
    inputs = Inputs.fit(sample.states, data.categories)
    if recipe.supplied is None:
        inputs = relevant_columns(sample, inputs)
    timed = recipe.objective.horizon is not None and drifts(sample, inputs, rng)
    last_step = int(data.steps.max()) if timed else None
    updates = recipe.updates or max(100, round(UPDATES_A_ROOT * len(data) ** 0.5))
    kept = _sample(data, TRAINING_INPUTS // max(1, inputs.starts[-1]), rng)
    if not kept.all() and (kept & ~held_out).any():
        data, held_out = data.take(kept), held_out[kept]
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
        # The next state shows no step, or the likelihood would be spent on predicting the clock.
        now, later = with_clock(states, steps, last_step), with_clock(next_states, None, last_step)
        examples = replace(examples, states=now, next_states=later)
    training = Training(updates, _discount(recipe.objective), recipe.device)
    examples = examples[torch.from_numpy(np.flatnonzero(~held_out))]
    actions = data.action_count, recipe.ordered_actions
    network, losses = train(examples, numeric, *actions, training, rng)
    shifted = len(np.unique(sample.rewards)) > FEW_REWARDS
    return Representation(inputs, network, last_step, shifted).clusterings(states, rng), losses


def _discount(objective: Objective) -> float:
    """A discount that looks about as far ahead as the objective does."""
    return min(objective.gamma, 1 - 1 / objective.steps)


def _sample(data: Transitions, rows: int, rng: np.random.Generator) -> Array:
    """A mask of whole episodes, with at most about `rows` rows."""
    parts = min(math.ceil(len(data) / rows), len(data.first_rows))
    return np.ones(len(data), bool) if parts == 1 else assign_folds(data.episodes, parts, rng) == 0
