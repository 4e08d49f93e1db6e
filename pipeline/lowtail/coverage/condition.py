"""The relative condition number, C = max_x xᵀ E_π[φφᵀ] x / xᵀ E_logs[φφᵀ] x.

Theory defines C on the true φ. Surplus features inflate it towards the largest density ratio, so
it is computed on those directions of the fitted φ that predict outcomes on held-out episodes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lowtail.core.model import Features
from lowtail.core.objective import Objective
from lowtail.core.transitions import Array
from lowtail.model.clusters import ward_cuts
from lowtail.model.fitted import FittedModel, Located

SUCCESSOR_CELLS = 48
REWARD_BANDS = 8
MOST_ROWS = 200_000
NULL = 1e-9
"""A direction with less than this share of the largest eigenvalue is outside a matrix's span."""
STRAY = 1e-3
"""A policy that takes never-logged actions in more than this share of episodes leaves the span."""


def relative_condition_number(policy: Array, logs: Array) -> float:
    """The largest generalised eigenvalue of two second moments [D, D]. No ridge hides infinity."""
    scale = np.sqrt(np.maximum(np.diag(logs), np.abs(np.diag(policy)))) + 1e-300
    policy, logs = (matrix / np.outer(scale, scale) for matrix in (policy, logs))
    sizes, directions = np.linalg.eigh(logs)
    spanned = sizes > NULL * sizes[-1]
    outside = directions[:, ~spanned]
    if np.trace(outside.T @ policy @ outside) > math.sqrt(NULL) * np.trace(policy):
        return math.inf
    white = directions[:, spanned] / np.sqrt(sizes[spanned])
    return float(np.linalg.eigvalsh(white.T @ policy @ white)[-1])


@dataclass(frozen=True)
class Span:
    """The directions of φ that the data support, as weights on its dense and sparse parts."""

    model: FittedModel
    objective: Objective
    dense: Tensor  # [D, rank]
    sparse: Tensor  # [C, rank]
    logged: list[Tensor]  # for each step, the logs' rows at each anchor and action

    @classmethod
    def of(cls, model: FittedModel, objective: Objective, rows: Located, unseen: Tensor) -> Span:
        """Reduced-rank regression of outcomes on φ. The model never saw the `unseen` rows."""
        logged = logged_visits(model, rows, objective)
        rows, unseen = rows[:MOST_ROWS], unseen[:MOST_ROWS]
        phi, outcomes = model.feature_map, _outcome_indicators(model, rows)
        sizes, directions = torch.linalg.eigh(
            outcomes.T.double() @ outcomes.double() / len(outcomes)
        )
        outcomes = outcomes @ (directions / sizes.clamp(min=1e-12).sqrt())[:, sizes > 1e-7].float()
        fitted = rows[~unseen]
        share = float(phi.tallies.sum()) / len(fitted.actions)
        dense, sparse = _regress(
            phi.parts(fitted.seen, fitted.actions), outcomes[~unseen], phi.sizes
        )
        dense *= share
        predicted = phi(rows.seen, rows.actions).combine(dense, sparse)
        directions = torch.linalg.eigh(predicted[~unseen].T @ predicted[~unseen])[1].flip(1)
        guess, truth = (x[unseen] @ directions for x in (predicted, outcomes))
        gain = guess * (2 * truth - guess)
        holds = gain.sum(0) > 2 * gain.norm(dim=0)
        holds[0] = True
        basis = directions[:, holds]
        return cls(model, objective, dense @ basis, sparse @ basis, logged)

    @property
    def rank(self) -> int:
        return self.dense.shape[1]

    @property
    def spectrum(self) -> Array:
        """The eigenvalues of the logs' feature covariance, the largest first."""
        return np.linalg.eigvalsh(self._logs)[::-1]

    def condition_number(self, visits: Sequence[Tensor], *, logging: bool = False) -> float:
        """C of the policy with these chances [K, A] at each step.

        A network gives ordinary features to an action that was never logged, so those are counted
        apart. The `logging` policy's estimate gives them a little chance that is not real.
        """
        never = self.model.feature_map.tallies[self.model.anchors.clusters] == 0
        stray = sum(each[never & ~self.model.supported(t)].sum() for t, each in enumerate(visits))
        if stray > STRAY and not logging:
            return math.inf
        return relative_condition_number(self._second_moment(visits), self._logs)

    @cached_property
    def _logs(self) -> Array:
        return self._second_moment(self.logged)

    def _second_moment(self, visits: Sequence[Tensor]) -> Array:
        """E[φφᵀ], with step t weighted by γᵗ and the whole normalised to mass 1."""
        weighted = [self.objective.gamma**t * each.double() for t, each in enumerate(visits)]
        if self.model.stationary:
            weighted = [torch.stack(weighted).sum(0)]
        total = torch.zeros(self.rank, self.rank, dtype=torch.float64)
        for step, mass in enumerate(weighted):
            features = self.model.low_rank.at(step)[0].combine(self.dense, self.sparse)
            features = features.flatten(0, 1).double()
            total += features.T @ (features * mass.clamp(min=0).view(-1, 1))
        return (total / sum(mass.clamp(min=0).sum() for mass in weighted)).numpy()


def logged_visits(model: FittedModel, rows: Located, objective: Objective) -> list[Tensor]:
    """For each step within the horizon, the number of rows at each anchor and action."""
    shape = model.anchors.allowed.shape
    steps, order = rows.seen.steps.sort()
    pairs = (rows.anchors * shape[1] + rows.actions)[order].split(torch.bincount(steps).tolist())
    counts = (torch.bincount(each, minlength=shape.numel()) for each in pairs[: objective.steps])
    return [count.view(shape).float() for count in counts]


def _outcome_indicators(model: FittedModel, rows: Located) -> Tensor:
    """Which cell each row's successor is in, and which band its reward is in."""
    profiles = model.feature_map.representation.profiles()
    cells = ward_cuts(profiles, [SUCCESSOR_CELLS], gaps=0)[0][model.anchors.clusters]
    cells = torch.cat([cells + 1, cells.new_zeros(1)])[rows.successors]
    edges = np.unique(np.quantile(rows.rewards.numpy(), np.linspace(0, 1, REWARD_BANDS + 1)))
    bands = torch.from_numpy(np.searchsorted(edges, rows.rewards.numpy()))
    return torch.cat([one_hot(cells), one_hot(bands)], 1).float()


def _regress(parts: Features, targets: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    sums, counts = targets.new_zeros(len(sizes), targets.shape[1]), torch.zeros(len(sizes))
    for cells, shares in zip(parts.cells.T, parts.shares.T, strict=True):
        sums.index_add_(0, cells, targets * shares[:, None])
        counts.index_add_(0, cells, shares)
    means = torch.where(counts[:, None] > 0, sums / counts.clamp(min=1)[:, None], targets.mean(0))
    return parts.dense.T @ targets, means
