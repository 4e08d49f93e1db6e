"""μ and Σ, as sums over rows. Each part of the logs gives its own, and they add up."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lowtail.core.model import Outcomes
from lowtail.model.anchors import BINS, Anchors, outcome_keys, reward_width
from lowtail.model.classes import Hypothesis, gram, whitening
from lowtail.model.clusters import group_sums
from lowtail.model.disasters import DOUBT, disasters, shared_risks
from lowtail.model.fitted import FeatureMap, FittedModel, Located
from lowtail.model.reduction import leading_directions, probes, rank_for
from lowtail.model.representation import CHUNK, Representation, SuppliedFeatures

OUTCOMES = 2500
PLACES = 2**24
"""More than there are outcomes. A link is a sparse feature times this, plus an outcome's place."""


@dataclass(frozen=True)
class Sums:
    """All that a model needs of some rows."""

    outcomes: Tensor  # [O] int64: their keys, in order
    by_outcome: Tensor  # [O, 2 + D]: the rows, their rewards, and their dense features
    links: Tensor  # int64, in order: which sparse features led to which outcomes...
    counts: Tensor  # ...and how often
    gram: Tensor  # [D, D]
    tallies: Tensor  # [clusters, A]
    starts: Tensor  # [K]

    def __add__(self, other: Sums) -> Sums:
        outcomes, places = torch.cat([self.outcomes, other.outcomes]).unique(return_inverse=True)
        renumbered = [
            sums.links - sums.links % PLACES + place[sums.links % PLACES]
            for sums, place in zip(
                (self, other), places.tensor_split([len(self.outcomes)]), strict=True
            )
        ]
        links, which = torch.cat(renumbered).unique(return_inverse=True)
        return Sums(
            outcomes,
            group_sums(torch.cat([self.by_outcome, other.by_outcome]), places, len(outcomes)),
            links,
            group_sums(torch.cat([self.counts, other.counts]), which, len(links)),
            self.gram + other.gram,
            self.tallies + other.tallies,
            self.starts + other.starts,
        )


@dataclass(frozen=True)
class Draft:
    """A model with φ chosen, and nothing counted yet."""

    phi: FeatureMap
    anchors: Anchors
    limit: int
    width: float  # of the rewards' bins

    @classmethod
    def of(
        cls,
        representation: Representation,
        hypothesis: Hypothesis,
        anchors: Anchors,
        rows: Located,
        limit: int,
        supplied: SuppliedFeatures | None,
    ) -> Draft:
        """`rows`, a sample, set the scales."""
        shifted = hypothesis.family == "smooth" and representation.shifted
        low, high = np.quantile(rows.rewards.numpy(), [0.002, 0.998]) * shifted
        empty = torch.zeros(0, 0)
        phi = FeatureMap(representation, hypothesis, empty, 1.0, (low, high), empty, empty, empty)
        phi, shift = replace(phi, supplied=supplied), torch.zeros(1)
        if shifted:
            shift = torch.cat([phi.raw(each.seen, each.actions)[1] for each in rows.chunks(CHUNK)])
        if supplied:
            norms = phi.raw(rows.seen, rows.actions)[0][:, :-1].norm(dim=1)
            phi = replace(phi, dense_scale=float(norms.median()) or 1.0)
        phi = replace(phi, shift_range=(float(shift.min()), float(shift.max())))
        width = reward_width(rows.successors, rows.rewards - shift, max(OUTCOMES, 3 * len(anchors)))
        return cls(phi, anchors, limit, width)

    def sums(self, rows: Located) -> Sums:
        dense, shift = self.phi.raw(rows.seen, rows.actions)
        rewards, hypothesis = rows.rewards - shift, self.phi.hypothesis
        keys, places = outcome_keys(rows.successors, rewards, self.width).unique(True, True)
        columns = torch.ones(len(rewards), 1).double(), rewards[:, None].double(), dense
        by_outcome = torch.cat(
            [group_sums(each, places, len(keys)).double() for each in columns], 1
        )
        count, clusters = self._actions, rows.seen.clusters
        cells = [hypothesis.slots(rows.seen) * count + rows.actions] * hypothesis.counted
        cells += [self._pairs + hypothesis.cells[clusters]] * (hypothesis.family == "block")
        links = torch.cat([places[:0], *(each * PLACES + places for each in cells)])
        size = len(hypothesis.cells) * count
        tallies = torch.bincount(clusters * count + rows.actions, minlength=size).view(-1, count)
        starts = torch.bincount(rows.anchors[rows.first], minlength=len(self.anchors))
        links, counts = links.unique(return_counts=True)
        return Sums(keys, by_outcome, links, counts, gram(dense), tallies, starts)

    def finish(self, sums: Sums) -> FittedModel:
        """The model to plan with: a block one shares its risks, and a smooth one is reduced."""
        model, rows = self.plain(sums), sums.by_outcome[:, 0]
        phi, outcomes, representation = model.feature_map, model.outcomes, self.phi.representation
        hidden = representation.hidden(representation.inputs(self.anchors.states))
        ahead = torch.column_stack([representation.network.value(hidden), hidden])
        onward = torch.block_diag(ahead, torch.ones(1, 1))[outcomes.successors]
        worth = outcomes.rewards + onward[:, 0]
        rank = rank_for(float(rows.sum()))
        if phi.hypothesis.family == "smooth" and len(rows) > 2 * rank:
            tests = probes(onward[:, 1:], [worth, outcomes.rewards], rows)
            basis = leading_directions(outcomes.dense.double(), tests, rank)
            phi = replace(phi, whitening=(phi.whitening.double() @ basis).float())
            outcomes = replace(outcomes, dense=basis.T.float() @ outcomes.dense)
            return replace(model, feature_map=phi, outcomes=outcomes)
        if phi.hypothesis.family == "block" and (bad := disasters(worth, rows)).any():
            sizes = phi.sizes[: -phi.hypothesis.cell_count]
            return replace(model, outcomes=shared_risks(outcomes, bad, rows, sizes), doubt=DOUBT)
        return model

    def plain(self, sums: Sums) -> FittedModel:
        """Counts for the sparse part of μ, and ridge regression for the dense part."""
        hypothesis = self.phi.hypothesis
        wholes = hypothesis.cell_count * (hypothesis.family == "block")
        sizes = group_sums(sums.counts, sums.links // PLACES, self._pairs + wholes)
        kept = (sizes > 0) | (torch.arange(len(sizes)) >= self._pairs)
        places = torch.where(kept, kept.cumsum(0) - 1, -1)
        cells, sizes, white = places[sums.links // PLACES], sizes[kept], whitening(sums.gram)
        phi = replace(
            self.phi,
            whitening=white,
            entries=places[: self._pairs].view(-1, self._actions),
            sizes=sizes.float(),
            tallies=sums.tallies.float(),
        )
        outcomes = Outcomes(
            sums.outcomes // BINS,
            (sums.by_outcome[:, 1] / sums.by_outcome[:, 0]).float(),
            (sums.by_outcome[:, 2:] @ white.double()).T.float().contiguous(),
            torch.searchsorted(cells, torch.arange(len(sizes) + 1)),
            sums.links % PLACES,
            sums.counts / sizes[cells],
        )
        return FittedModel(phi, self.anchors, outcomes, sums.starts / sums.starts.sum(), self.limit)

    @property
    def _actions(self) -> int:
        return self.anchors.allowed.shape[1]

    @property
    def _pairs(self) -> int:
        hypothesis = self.phi.hypothesis
        return (int(hypothesis.periods.max()) + 1) * hypothesis.cell_count * self._actions
