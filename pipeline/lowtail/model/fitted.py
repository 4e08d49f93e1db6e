"""A fitted low-rank MDP: φ for any state, μ from the logs, and the logging policy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowtail.core.model import Features, LowRankModel, Outcomes, pieces
from lowtail.core.transitions import Transitions
from lowtail.model.anchors import Anchors
from lowtail.model.classes import Hypothesis, with_constant
from lowtail.model.representation import FORM, Representation, Seen, SuppliedFeatures

CACHED_FEATURES = 40_000_000
RAREST = 0.1
"""An action is supported where current practice takes it this often, as a share of uniform."""
NETWORK_ROWS = 20.0
"""In the logging policy, the network's opinion is worth this many rows of a cluster."""
ENOUGH_ROWS = 12
"""An action that a cluster logged this often is supported, however rare it is there."""


@dataclass(frozen=True)
class Located:
    """Transitions in a model's own terms."""

    seen: Seen
    actions: Tensor  # [N]
    rewards: Tensor  # [N]
    anchors: Tensor  # [N]
    successors: Tensor  # [N]: K where the episode ended
    first: Tensor  # [N] bool: the rows that give the start distribution

    def __getitem__(self, rows: Tensor | slice) -> Located:
        return Located(*(getattr(self, each.name)[rows] for each in fields(self)))

    def chunks(self, size: int) -> Iterator[Located]:
        return (self[start : start + size] for start in range(0, len(self.actions), size))

    @classmethod
    def of(
        cls, anchors: Anchors, data: Transitions, now: Seen, following: Tensor, limit: int
    ) -> Located:
        return cls(
            now,
            torch.from_numpy(data.actions),
            torch.from_numpy(data.rewards).float(),
            anchors.of(now.clusters, data.allowed),
            anchors.successors(data, now, following, limit, np.random.default_rng(0)),
            now.steps == 0,
        )


def cut_off_at(data: Transitions, limit: int) -> Transitions:
    """`data` with no ends at the step `limit`: a clock that runs out is no fact about a state."""
    return replace(data, terminated=data.terminated & (data.steps != limit))


def see_rows(representation: Representation, data: Transitions) -> tuple[Seen, Tensor]:
    """Every row's state, and the clusters of the next states that are known.

    Most next states are the next row's state, which is then not seen twice.
    """
    now = representation.see(data.states, torch.from_numpy(data.steps))
    following, fresh = now.clusters.roll(-1), data.has_next.copy()
    here, there = data.states[1:], data.next_states[:-1]
    fresh[:-1] &= ~((here == there) | (np.isnan(here) & np.isnan(there))).all(1)
    steps = torch.from_numpy(data.steps[fresh] + 1)
    following[fresh] = representation.see(data.next_states[fresh], steps).clusters
    return now, following[data.has_next]


def locate(
    representation: Representation, anchors: Anchors, limit: int, data: Transitions
) -> Located:
    data = cut_off_at(data, limit)
    return Located.of(anchors, data, *see_rows(representation, data), limit)


@dataclass(frozen=True)
class FeatureMap:
    """φ(s, a), with the statistics of the logs that say how far to trust it."""

    representation: Representation
    hypothesis: Hypothesis
    whitening: Tensor  # [raw features, D]: after it, the dense features have Σ = I
    dense_scale: float
    shift_range: tuple[float, float]
    entries: Tensor  # [slots, A]: each logged pair's place in the sparse part, or -1
    sizes: Tensor  # [C]: the rows behind each sparse feature. Whole cells come last.
    tallies: Tensor  # [clusters, A]: how often each action was logged
    supplied: SuppliedFeatures | None = field(default=None, metadata={"stored": False})

    @property
    def dense_size(self) -> int:
        return self.whitening.shape[1]

    def logging_policy(self, seen: Seen, allowed: Tensor | None = None) -> Tensor:
        """The chance [n, A] that current practice takes each action."""
        guess = self.representation.network.logging_logits(seen.hidden).softmax(-1)
        weights = self.tallies[seen.clusters] + NETWORK_ROWS * guess + 1e-9
        weights = weights if allowed is None else weights * allowed
        return weights / weights.sum(1, keepdim=True)

    def supported(self, seen: Seen, practice: Tensor) -> Tensor:
        """Which actions [n, A] the logs say enough about, given the logging policy there."""
        often = (practice >= RAREST / practice.shape[1]) & self.tallies.any(0)
        return often | (self.tallies[seen.clusters] >= ENOUGH_ROWS)

    def raw(self, seen: Seen, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The dense features before whitening, [P, ...], and the reward shift, [P]."""
        family, nothing = self.hypothesis.family, torch.zeros(len(actions))
        if family == "block":
            return torch.zeros(len(actions), 0), nothing
        if family == "linear":
            assert self.supplied is not None
            table = torch.as_tensor(self.supplied(seen.states), dtype=torch.float32)
            features = table[torch.arange(len(actions)), actions]
            return with_constant(features / self.dense_scale), nothing
        smooth, shift = self.representation.smooth(seen.hidden, actions)
        return smooth, shift.clamp(*self.shift_range)

    def parts(self, seen: Seen, actions: Tensor) -> Features:
        """Each part of φ at full strength, as its own regression sees a row. Leading shape [P]."""
        dense, shift = self.raw(seen, actions)
        dense = dense @ self.whitening
        cells, hypothesis = torch.zeros(len(actions), 0, dtype=torch.long), self.hypothesis
        if hypothesis.counted:
            cells = self.entries[hypothesis.slots(seen), actions][:, None]
        if hypothesis.family == "block":
            whole = len(self.sizes) - hypothesis.cell_count + hypothesis.cells[seen.clusters]
            cells = torch.column_stack([cells, whole])
        return Features(dense, cells.clamp(min=0), (cells >= 0).float(), shift, dense.norm(dim=1))

    def __call__(self, seen: Seen, actions: Tensor) -> Features:
        """φ of each state with its action: counts and their prior, blended. Leading shape [P]."""
        features = self.parts(seen, actions)
        if self.hypothesis.counted:
            rows = self.sizes[features.cells[:, 0]] * features.shares[:, 0]
            strength = self.hypothesis.strength
            prior = strength / (rows + strength)
            features = replace(
                features,
                dense=features.dense.mul_(prior[:, None]),
                shares=torch.column_stack([1 - prior, prior])[:, : features.cells.shape[1]],
                width=(1 / (rows + strength) + (prior * features.width) ** 2).sqrt(),
            )
        if self.hypothesis.family != "smooth" or not self.representation.inputs.has_many_labels:
            return features
        return replace(features, width=self._widened(features.width, seen, actions))

    def _widened(self, width: Tensor, seen: Seen, actions: Tensor) -> Tensor:
        """A rare action's width, grown towards that of counting its rows.

        The regression takes the features as given. But a label has no neighbours to share strength
        with, so among many labels a rare action's features are themselves fitted to a few rows.
        """
        practice = self.logging_policy(seen)
        chance = practice.gather(1, actions[:, None])[:, 0]
        counting = (1 + chance * self.tallies.sum(1)[seen.clusters]).rsqrt()
        return (width * (practice.amax(1) / chance).sqrt()).clamp(width, counting.maximum(width))


@dataclass(frozen=True)
class FittedModel:
    """φ and μ, learned from one set of episodes."""

    feature_map: FeatureMap
    anchors: Anchors
    outcomes: Outcomes
    start: Tensor  # [K]
    limit: int  # the step at which the logs' episodes all ran out of time, or -1
    doubt: float = 1.0  # the share of the penalty that its errors call for

    @property
    def stationary(self) -> bool:
        return self.feature_map.representation.last_step is None

    def locate(self, data: Transitions) -> Located:
        return locate(self.feature_map.representation, self.anchors, self.limit, data)

    def practice(self, step: int) -> Tensor:
        """The logging policy [K, A] at the anchors."""
        return self._support(step).practice

    def supported(self, step: int) -> Tensor:
        """The anchors' allowed actions [K, A] that the logs say enough about."""
        return self._support(step).supported

    @cached_property
    def low_rank(self) -> LowRankModel:
        """The model as the planner takes it."""
        return LowRankModel(self._at, self.outcomes, self.start, self.feature_map.shift_range)

    def rest(self) -> None:
        """Let go of the tables at the anchors, if they are large. They come back when asked for."""
        if len(self._tables) * self._table_size > CACHED_FEATURES / 16:
            self._tables.clear()

    def _at(self, step: int) -> tuple[Features, Tensor]:
        """Steps are asked for in sweeps, so a full cache keeps what it has, bar the latest."""
        step, tables = self._clock(step), self._tables
        if (table := tables.get(step)) is None:
            for latest in list(tables)[max(0, CACHED_FEATURES // self._table_size - 1) :]:
                tables.pop(latest, None)
            seen, allowed = self._seen(step), self.anchors.allowed
            states, actions = torch.ones_like(allowed).nonzero(as_tuple=True)
            runs = pieces(len(states), FORM)
            pairs = Features.joined([self.feature_map(seen[states[i]], actions[i]) for i in runs])
            table = tables[step] = pairs.unflatten(allowed.shape)
        return table, self._support(step).usable

    def _support(self, step: int) -> _Support:
        if (step := self._clock(step)) not in self._supports:
            phi, seen, allowed = self.feature_map, self._seen(step), self.anchors.allowed
            practice = phi.logging_policy(seen, allowed)
            supported = phi.supported(seen, phi.logging_policy(seen)) & allowed
            usable = supported.scatter(1, practice.argmax(1, keepdim=True), True)
            self._supports[step] = _Support(practice, supported, usable)
        return self._supports[step]

    def _clock(self, step: int) -> int:
        return min(step, self.feature_map.representation.last_step or 0)

    def _seen(self, step: int) -> Seen:
        steps = torch.full((len(self.anchors),), step)
        seen = self.feature_map.representation.see(self.anchors.states, steps)
        return replace(seen, clusters=self.anchors.clusters)

    @cached_property
    def _tables(self) -> dict[int, Features]:
        return {}

    @cached_property
    def _supports(self) -> dict[int, _Support]:
        return {}

    @property
    def _table_size(self) -> int:
        return self.anchors.allowed.numel() * (len(self.outcomes.dense) + 8)


class _Support(NamedTuple):
    practice: Tensor
    supported: Tensor
    usable: Tensor  # supported, or the fallback where nothing is
