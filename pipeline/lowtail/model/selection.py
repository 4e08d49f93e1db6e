"""Choosing the class and its rank on episodes that the network never saw.

Each class predicts, for a held-out row, what the planner would ask of it: the shortfall of the
reward plus the next state's value, at many thresholds, and where the next state lies. The error of
a planner's own inputs sees rare disasters that a likelihood hardly notices.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowtail.core.grid import Grid, slide
from lowtail.model.classes import Family, Hypothesis, gram, whitening, with_constant
from lowtail.model.clusters import group_sums, ward_cuts
from lowtail.model.representation import CHUNK, Representation, Seen

WHOLE, SHORTFALLS = range(2)
STRENGTHS = {"block": (0.5, 2.0), "smooth": (0.5, 2.0, 8.0, 32.0, 128.0)}
"""Choices of κ. A strong pooled prior would lend every action the risks of the others."""
THRESHOLDS = 16
CUTS = 12
ONWARD_DIRECTIONS = 12
LEEWAY = 0.008
"""How much of the whole error a stronger prior may cost."""
ONWARD = 3.0
"""In the error, the weight of the next state beside that of the shortfalls."""


@dataclass(frozen=True)
class Scored:
    """A class, with each held-out row's part in its error. Predicting the mean scores 1 in all."""

    hypothesis: Hypothesis
    by_row: Tensor  # [n, 2]: the whole error, and that in the shortfalls alone
    errors: list[float]  # their sums

    def rivals(self, best: Scored, margin: float) -> bool:
        """Whether its error in the shortfalls is within `margin` standard errors of `best`'s."""
        return self._excess(best, margin, SHORTFALLS) <= 0

    def resolves(self, other: Scored, margin: float) -> bool:
        """Whether it tells states apart about as well as `other`, by the whole error."""
        return self._excess(other, margin, WHOLE) <= LEEWAY

    def _excess(self, other: Scored, margin: float, kind: int) -> float:
        noise = float((self.by_row - other.by_row)[:, kind].norm())
        return self.errors[kind] - other.errors[kind] - margin * noise


def finalist(scores: list[Scored], family: Family) -> Scored:
    """A family's class: its cells by the whole error, and then its prior by the shortfalls'.

    Where the next state lies tells cells apart far better than shortfalls do. But it asks for more
    detail than planning needs, and so for a weaker prior than planning does best with. A smooth
    prior is the strongest that rivals the best, since counts pass their noise to the planner.
    """
    own = [each for each in scores if each.hypothesis.family == family]
    lead = min(
        (each for each in own if each.hypothesis.counted), key=lambda each: each.errors[WHOLE]
    )
    alike = [each for each in own if each.hypothesis.shares_cells(lead.hypothesis)]
    alike = [each for each in alike if each.errors[WHOLE] <= lead.errors[WHOLE] + LEEWAY]
    best = min(alike, key=lambda each: each.errors[SHORTFALLS])
    if family == "block":
        return best
    rivals = [each for each in alike if each.rivals(best, 1.0)]
    return max(rivals, key=lambda each: each.hypothesis.strength)


def partitions(representation: Representation) -> list[tuple[Tensor, Tensor]]:
    """Cells from one in all to one a cluster and, with drift, periods from one to many."""
    count = len(representation.centres)
    sizes = sorted({round(count ** (i / CUTS)) for i in range(CUTS)})
    cuts = [*ward_cuts(representation.profiles(), sizes), torch.arange(count)]
    steps = 1 + (representation.last_step or 0)
    periods = sorted({min(steps, each) for each in (1, 2, 4, 16)})
    return [(cells, torch.arange(steps) * each // steps) for cells in cuts for each in periods]


class Trial:
    """The held-out rows' targets, and the smooth class's predictions of them."""

    def __init__(
        self,
        representation: Representation,
        seen: Seen,
        actions: Tensor,
        rewards: Tensor,
        following: Tensor,
        held_out: Tensor,
    ) -> None:
        """`following` is each row's discounted next value, then its next state's embedding."""
        self._actions, self._held_out = actions, held_out.nonzero()[:, 0]
        features, shift = representation.smooth(seen.hidden, actions)
        values = rewards + following[:, 0]
        low, high = torch.quantile(values[:100_000], torch.tensor([0.002, 0.998])).tolist()
        step = (high - low) / THRESHOLDS or 1.0
        self._grid = Grid(step, math.ceil(low / step), THRESHOLDS + 1)
        shift = (shift - shift.median()).clamp(-2 * THRESHOLDS * step, 2 * THRESHOLDS * step)
        self._wide = self._grid.less(float(shift.min()), float(shift.max()))
        self._shift = shift[held_out]

        plain = (self._grid.points.float() - values[:, None]).relu()
        shifted = (self._wide.points.float() - (values - shift)[:, None]).relu()
        onward = following[:, 1 : 1 + ONWARD_DIRECTIONS]
        onward = onward * (ONWARD * plain.var(0).sum() / (onward.var(0).sum() + 1e-12)).sqrt()
        self._plain, self._shifted = torch.cat([plain, onward], 1), torch.cat([shifted, onward], 1)
        self._truth = self._plain[held_out]

        # A rare action counts for more than its rows, since the planner may well choose it.
        practice = representation.network.logging_logits(seen.hidden[held_out]).softmax(-1)
        chance = practice.gather(1, actions[held_out, None])[:, 0]
        weights = chance.clamp(min=0.25 / practice.shape[1]).rsqrt()
        spread = weights @ (self._truth - self._truth.mean(0)).square().sum(1)
        self._weights = weights / (spread + 1e-12)

        unseen, features = features[held_out], features.index_fill_(0, self._held_out, 0)
        white = whitening(gram(features))
        chunks = zip(features.split(CHUNK), self._shifted.split(CHUNK), strict=True)
        weights = torch.stack([(rows @ white).T @ targets for rows, targets in chunks]).sum(0)
        self._smooth = self._unshifted(unseen @ white @ weights)

    def scores(
        self, representation: Representation, seen: Seen, families: tuple[Family, ...]
    ) -> list[Scored]:
        """Every class of `families` on the clusters of `seen`, the best first."""
        options, found = partitions(representation), []
        if "smooth" in families:
            errors = self._summed((self._truth - self._smooth).square())
            found.append(self._scored(Hypothesis("smooth", math.inf, *options[0]), errors))
        count = int(self._actions.max()) + 1
        finest = Hypothesis("block", 0.0, *options[-1]).slots(seen) * count + self._actions
        _, first, lots = np.unique(finest.numpy(), return_index=True, return_inverse=True)
        seen, actions = seen[torch.from_numpy(first)], self._actions[first]
        for family in families:
            targets = self._plain if family == "block" else self._shifted
            others = _Others(targets, torch.from_numpy(lots), self._held_out)
            for cells, periods in options:
                slots = Hypothesis(family, 0.0, cells, periods).slots(seen)
                local, counts = others(slots * count + actions)
                if family == "block":
                    prior = others(cells[seen.clusters])[0]
                else:
                    prior, local = self._smooth, self._unshifted(local)
                miss, move = self._truth - prior, local - prior
                a, b, c = map(self._summed, (miss.square(), miss * move, move.square()))
                for strength in STRENGTHS[family]:
                    share = (counts / (counts + strength))[:, None]
                    hypothesis = Hypothesis(family, strength, cells, periods)
                    found.append(self._scored(hypothesis, a - 2 * share * b + share**2 * c))
        return sorted(found, key=lambda scored: scored.errors[WHOLE])

    def _summed(self, terms: Tensor) -> Tensor:
        shortfalls = torch.arange(terms.shape[1]) < self._grid.size
        return terms @ torch.column_stack([torch.ones(len(shortfalls)), shortfalls])

    def _scored(self, hypothesis: Hypothesis, errors: Tensor) -> Scored:
        by_row = self._weights[:, None] * errors
        return Scored(hypothesis, by_row, by_row.sum(0).tolist())

    def _unshifted(self, table: Tensor) -> Tensor:
        wide, rows = self._wide, torch.arange(len(table))
        hinges = table[:, None, : wide.size]
        hinges = slide(hinges, wide, rows, self._shift, self._grid, torch.zeros(1))[:, 0]
        return torch.cat([hinges, table[:, wide.size :]], 1)


class _Others:
    """Leave-one-out means, over groups that are unions of `lots`, the finest grouping of rows."""

    def __init__(self, targets: Tensor, lots: Tensor, held_out: Tensor) -> None:
        targets, self._overall = with_constant(targets), targets.mean(0)
        self._sums = group_sums(targets, lots, int(lots.max()) + 1)
        self._own, self._lots = targets[held_out], lots[held_out]

    def __call__(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """For each held-out row, the mean target of the others in its group, and their count."""
        sums = group_sums(self._sums, groups, int(groups.max()) + 1)
        rest = sums.index_select(0, groups[self._lots]).sub_(self._own)
        means = rest[:, :-1] / rest[:, -1:]
        means[rest[:, -1] == 0] = self._overall
        return means, rest[:, -1]
