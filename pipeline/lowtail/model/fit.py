"""From transitions to a fitted model: screen, train, cluster, choose the class, estimate μ."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
import torch

from lowtail.core.objective import Objective
from lowtail.core.parts import Parts
from lowtail.core.team import ALONE, Team
from lowtail.core.transitions import Array, Transitions
from lowtail.model.anchors import Anchors
from lowtail.model.classes import Family, Hypothesis
from lowtail.model.fitted import FittedModel, Located, cut_off_at, locate, see_rows
from lowtail.model.inputs import Inputs
from lowtail.model.network import Examples, Network, Training, train
from lowtail.model.representation import Representation, SuppliedFeatures, with_clock
from lowtail.model.screening import drifts, relevant_columns
from lowtail.model.selection import SHORTFALLS, STRENGTHS, WHOLE, Trial, finalist, partitions
from lowtail.model.sums import Draft, Sums

SCREENING_ROWS = 60_000
SUMMED_ROWS = 50_000
TRAINING_INPUTS = 100_000_000
"""The network trains on a sample if the rows would give more inputs than this. μ uses them all."""
FEW_REWARDS = 8
"""So few distinct rewards are outcomes as they stand. A shift would only blur them."""
CHOOSING_PARTS = 7
"""One episode in this many is kept from the network, to choose the class."""
SHORT_EPISODE = 16
AMPLE_ROWS = 32
"""For each state and action, on average."""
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
    warm: Network | None = None
    exploring: bool = False  # nothing is dropped or merged for want of evidence yet to be sought
    team: Team = ALONE


@dataclass(frozen=True)
class Learned:
    """The half of a fit that a team does together."""

    rows: int  # in all the parts
    limit: int
    held_out: Array  # the rows of the first part that the network never saw
    representations: list[Representation]
    losses: list[float]


@dataclass(frozen=True)
class Fit:
    """A model, and the evidence for it."""

    draft: Draft
    sums: Sums  # of the first part of the logs
    losses: list[float]  # the negative log-likelihood as training went, relative to the marginal
    errors: list[tuple[Hypothesis, float]]  # each class's held-out error, the chosen one first

    @property
    def model(self) -> FittedModel:
        return self.draft.finish(self.sums)


def sums_of(draft: Draft, data: Transitions) -> Sums:
    """What more rows add to a fit."""
    rows = locate(draft.phi.representation, draft.anchors, draft.limit, data)
    return reduce(add, map(draft.sums, rows.chunks(SUMMED_ROWS)))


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


def fit(logs: Parts[Transitions], recipe: Recipe, rng: np.random.Generator) -> Fit:
    """The network trains on most episodes, and the rest of the first part choose the class."""
    return conclude(learn(logs, recipe, rng), logs.first, recipe)


def learn(logs: Parts[Transitions], recipe: Recipe, rng: np.random.Generator) -> Learned:
    """Screen, train and cluster. Every worker of a team must bring the same `rng`."""
    limit = _time_limit(logs.first, recipe.objective)
    logs, groups = logs.map(lambda part: cut_off_at(part, limit)), logs.first.groups
    held_out = assign_folds(groups, CHOOSING_PARTS, rng) == 1
    return Learned(
        logs.rows, limit, held_out, *_represent(logs, np.unique(groups[held_out]), recipe, rng)
    )


def conclude(learned: Learned, first: Transitions, recipe: Recipe) -> Fit:
    """Choose the class, and count the first part."""
    limit, held_out, representations = learned.limit, learned.held_out, learned.representations
    data = cut_off_at(first, limit)
    view = _View.of(representations[0], data, limit)
    if recipe.supplied is not None:
        errors = [(Hypothesis("linear", math.inf, *partitions(view.representation)[0]), math.nan)]
    elif not held_out.any():
        family = recipe.family or "block"
        errors = [(Hypothesis(family, 1.0, *partitions(view.representation)[-1]), math.nan)]
    else:
        trial = _trial(view, held_out, recipe.objective)
        blobs = [_View.of(each, data, limit) for each in representations[1:]]
        strongest = _strongest_prior(view, data, learned.rows, recipe.objective)
        view, errors = _choose(trial, view, blobs, recipe, strongest)
        if recipe.exploring and view.representation.exact:
            errors = [(Hypothesis("block", 1.0, *partitions(view.representation)[-1]), math.nan)]
    draft = Draft.of(
        view.representation, errors[0][0], view.anchors, view.rows, limit, recipe.supplied
    )
    return Fit(draft, draft.sums(view.rows), learned.losses, errors)


def _trial(view: _View, held_out: Array, objective: Objective) -> Trial:
    representation, rows = view.representation, view.rows
    hidden = representation.hidden(representation.inputs(view.anchors.states))
    values = _discount(objective) * representation.network.value(hidden)
    following = torch.column_stack([values, representation.embed(hidden - hidden.mean(0))])
    following = torch.nn.functional.pad(following, (0, 0, 0, 1))[rows.successors]
    unseen = torch.from_numpy(held_out)
    return Trial(representation, rows.seen, rows.actions, rows.rewards, following, unseen)


def _choose(
    trial: Trial, learned: _View, blobs: list[_View], recipe: Recipe, strongest: float
) -> tuple[_View, list[tuple[Hypothesis, float]]]:
    """The view and the class to plan with, which comes first, and the other classes' errors.

    Where states never repeat, the network can memorise single rows, and the planner seeks out what
    it memorised. An average error hardly shows that, so there a class that leans less on the
    network wins whenever it rivals the best.
    """
    families: tuple[Family, ...] = (recipe.family,) if recipe.family else ("block", "smooth")
    scores = trial.scores(learned.representation, learned.rows.seen, families)
    scores = [each for each in scores if each.hypothesis.strength <= strongest]
    finalists = [finalist(scores, each) for each in families]
    view, chosen = learned, min(finalists, key=lambda each: each.errors[SHORTFALLS])
    if learned.representation.exact:
        if finalists[-1].rivals(chosen, 1.0):
            chosen = finalists[-1]
    elif "block" in families:
        leeway = 4.0 if recipe.exploring else 2.0
        for option, margin in [*((each, leeway) for each in blobs), (learned, 1.0)]:
            own = scores
            if option is not learned:
                own = trial.scores(option.representation, option.rows.seen, ("block",))
            block = finalist(own, "block")
            if block.rivals(chosen, margin) and block.resolves(finalists[0], margin):
                view, chosen = option, block
                break
    return view, [(each.hypothesis, each.errors[WHOLE]) for each in (chosen, *scores)]


def _strongest_prior(view: _View, data: Transitions, rows: int, objective: Objective) -> float:
    """Where states repeat, counts have no bias. The prior has a little, which held-out rows miss.

    It adds up along a long episode, and outlasts the penalty when there are many rows.
    """
    steps = min(len(data) / len(data.first_rows), objective.reach(objective.steps))
    ample = rows > AMPLE_ROWS * view.anchors.allowed.numel()
    if not view.representation.exact or (steps <= SHORT_EPISODE and not ample):
        return math.inf
    return max(2.0, STRENGTHS["smooth"][-1] * min(1, SHORT_EPISODE / steps) ** 2)


def _time_limit(data: Transitions, objective: Objective) -> int:
    """The last logged step, if every episode there is flagged as ended and the horizon is too."""
    last = int(data.steps.max())
    timed_out = (
        last > 0 and objective.steps <= last + 1 and data.terminated[data.steps == last].all()
    )
    return last if timed_out and objective.horizon is not None else -1


def _represent(
    logs: Parts[Transitions], unseen: Array, recipe: Recipe, rng: np.random.Generator
) -> tuple[list[Representation], list[float]]:
    """A network that never sees the groups `unseen`, with each way to cluster states."""
    data = logs.first
    sample = data.take(_sample(data, SCREENING_ROWS, rng))
    inputs = Inputs.fit(sample.states, data.categories)
    if recipe.supplied is None and not recipe.exploring:
        inputs = relevant_columns(sample, inputs)
    timed = recipe.objective.horizon is not None and drifts(sample, inputs, rng)
    last_step, room = int(data.steps.max()) if timed else None, max(1, inputs.starts[-1])

    def affordable(part: Transitions) -> Transitions:
        kept = _sample(part, TRAINING_INPUTS // room, rng)
        return part if kept.all() else part.take(kept)

    def examples(part: Transitions) -> Examples:
        return _examples(affordable(part.take(~np.isin(part.groups, unseen))), inputs, last_step)

    numeric = np.append(inputs.numeric, room) if timed else inputs.numeric
    updates = recipe.updates or max(100, round(UPDATES_A_ROOT * logs.rows**0.5))
    discount = _discount(recipe.objective)
    training = Training(updates, discount, recipe.device, recipe.warm, recipe.team)
    actions = data.action_count, recipe.ordered_actions
    network, losses = train(logs.map(examples), numeric, *actions, training, rng)
    shifted = len(np.unique(sample.rewards)) > FEW_REWARDS
    representation = Representation(inputs, network, last_step, shifted)
    return representation.clusterings(inputs(affordable(data).states), logs.rows, rng), losses


def _examples(data: Transitions, inputs: Inputs, last_step: int | None) -> Examples:
    states, next_states = inputs(data.states), inputs(data.next_states)
    if last_step is not None:
        # The next state shows no step, or the likelihood would be spent on predicting the clock.
        states = with_clock(states, torch.from_numpy(data.steps), last_step)
        next_states = with_clock(next_states, None, last_step)
    return Examples(
        states,
        torch.from_numpy(data.actions),
        torch.from_numpy(data.rewards).float(),
        next_states,
        torch.from_numpy(data.has_next).float(),
        torch.from_numpy(data.terminated).float(),
    )


def _discount(objective: Objective) -> float:
    """A discount that looks about as far ahead as the objective does."""
    return min(objective.gamma, 1 - 1 / objective.steps)


def _sample(data: Transitions, rows: int, rng: np.random.Generator) -> Array:
    """A mask of whole episodes, with at most about `rows` rows."""
    parts = min(math.ceil(len(data) / rows), len(np.unique(data.episodes)))
    return np.ones(len(data), bool) if parts == 1 else assign_folds(data.episodes, parts, rng) == 0
