"""Merging logged outcomes into a list that does not grow with the logs.

Next states become anchors and rewards become bins. Every row keeps its full weight, where a
subsample would lose the rare rows that make the tail.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowtail.core.transitions import Array, Transitions
from lowtail.model.clusters import group_means, nearest
from lowtail.model.representation import Representation, Seen

BINS = 2**44
MASKED_ANCHORS = 4
"""Masks of allowed actions may multiply the number of anchors by this much."""


@dataclass(frozen=True)
class Anchors:
    """Logged states that stand for all others: one for each cluster and mask of allowed actions."""

    states: Array  # [K, F], raw
    clusters: Tensor  # [K]
    allowed: Tensor  # [K, A] bool

    def __len__(self) -> int:
        return len(self.clusters)

    @classmethod
    def choose(
        cls, representation: Representation, data: Transitions, now: Seen, following: Tensor
    ) -> Anchors:
        """For each cluster its most central state, with each mask that was seen there."""
        count = len(representation.centres)
        points = representation.embed(now.hidden)
        gap = (points - group_means(points, now.clusters, count)[now.clusters]).square().sum(1)
        order = gap.argsort(stable=True)
        central = order[np.unique(now.clusters[order].numpy(), return_index=True)[1]]
        clusters = torch.arange(count)
        allowed = torch.ones(count, data.action_count, dtype=torch.bool)
        if data.allowed is not None and data.next_allowed is not None:
            masks = torch.from_numpy(np.vstack([data.allowed, data.next_allowed[data.has_next]]))
            clusters, allowed = _commonest(torch.cat([now.clusters, following]), masks)
        return cls(now.states[central[clusters].numpy()], clusters, allowed)

    def of(self, clusters: Tensor, allowed: Array | None) -> Tensor:
        """The anchor of each state: the one in its cluster with the closest mask."""
        if allowed is None or not len(clusters):
            return torch.searchsorted(self.clusters, clusters)
        apart = 1.0 + self.allowed.shape[1]
        points = torch.column_stack([apart * clusters, torch.from_numpy(allowed)])
        return nearest(points, torch.column_stack([apart * self.clusters, self.allowed]).double())

    def successors(
        self,
        data: Transitions,
        now: Seen,
        following: Tensor,
        limit: int,
        rng: np.random.Generator,
    ) -> Tensor:
        """Each row's next anchor, or K where it ended.

        A row that was cut off with no next state keeps its reward, and draws a successor from the
        most similar rows that went on. At the step `limit`, where time ran out and hid any real
        end, it draws from those that ended too.
        """
        allowed = None if data.next_allowed is None else data.next_allowed[data.has_next]
        successors = np.full(len(data), len(self))
        successors[data.has_next] = self.of(following, allowed).numpy()
        cut, late = ~data.has_next & ~data.terminated, data.steps == limit
        if cut.any():
            successors[cut] = self.of(now.clusters, data.allowed).numpy()[cut]
            keys = _likeness(data, now.clusters.numpy())
            _borrow(successors, cut & ~late, data.has_next, keys, rng)
            _borrow(successors, cut & late, ~cut, keys, rng)
        return torch.from_numpy(successors)


def reward_width(successors: Tensor, rewards: Tensor, limit: int) -> float:
    """Rewards that share a successor are binned as finely as `limit` outcomes allow."""
    values, after = rewards.double().numpy(), successors.numpy()
    order = np.lexsort((values, after))
    ordered, new_successor = values[order], np.diff(after[order]) != 0
    width = float(values.std() or 1.0) / 256
    while width <= values.std() / 3:
        if (new_successor | (np.diff(np.round(ordered / width)) != 0)).sum() < limit:
            break
        width *= 1.3
    return width


def outcome_keys(successors: Tensor, rewards: Tensor, width: float) -> Tensor:
    """Each row's successor times `BINS`, plus its reward's bin."""
    bins = (rewards.double() / width).round().clamp(-BINS // 2, BINS // 2 - 1).long()
    return successors * BINS + bins + BINS // 2


def merge_outcomes(
    successors: Tensor, rewards: Tensor, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's outcome, and each outcome's successor and mean reward."""
    width = reward_width(successors, rewards, limit)
    keys, outcome = outcome_keys(successors, rewards, width).unique(return_inverse=True)
    means = group_means(rewards.double()[:, None], outcome, len(keys))[:, 0]
    return outcome, keys // BINS, means.float()


def _borrow(
    values: Array, needy: Array, donors: Array, keys: list[Array], rng: np.random.Generator
) -> None:
    """Give each needy row the value of a random donor that shares the first key that any does."""
    waiting, donors = np.flatnonzero(needy), np.flatnonzero(donors)
    for key in keys if len(waiting) else ():
        ranked = donors[np.argsort(key[donors], kind="stable")]
        low = np.searchsorted(key[ranked], key[waiting], "left")
        high = np.searchsorted(key[ranked], key[waiting], "right")
        found = high > low
        values[waiting[found]] = values[ranked[rng.integers(low[found], high[found])]]
        waiting = waiting[~found]


def _likeness(data: Transitions, clusters: Array) -> list[Array]:
    """Keys that rows share when they are alike, from the strictest to the loosest."""
    edges = np.unique(np.quantile(data.rewards, np.linspace(0, 1, 9)))
    band = np.searchsorted(edges, data.rewards)
    pair = clusters * data.action_count + data.actions
    return [pair * len(edges) + band, pair, clusters]


def _commonest(clusters: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct (cluster, mask) pairs, in order: each cluster's commonest few."""
    packed = np.packbits(masks.numpy(), axis=1)
    pattern = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_inverse=True)[1]
    key = clusters.numpy() * (pattern.max() + 1) + pattern
    _, rows, counts = np.unique(key, return_index=True, return_counts=True)
    rows = rows[np.lexsort((-counts, clusters.numpy()[rows]))]
    owners = clusters.numpy()[rows]
    rank = np.arange(len(rows)) - np.searchsorted(owners, owners)
    room = max(MASKED_ANCHORS * (int(owners[-1]) + 1), 512)
    rows = rows[np.sort(np.argsort(rank, kind="stable")[:room])]
    return clusters[rows], masks[rows]
