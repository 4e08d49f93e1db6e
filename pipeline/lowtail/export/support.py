"""The members' votes on support, and what current practice favours, in the graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtail.core.transitions import Array
from lowtail.export.graph import Value
from lowtail.export.seeing import Sight
from lowtail.model.fitted import ENOUGH_ROWS, NETWORK_ROWS, RAREST, FeatureMap

STEEP = 2.0**60
"""Times this and clipped to [0, 1], a difference is a vote."""


def practice_tables(maps: Sequence[FeatureMap]) -> tuple[list[Array], list[Array]]:
    """In a cluster, `logging_policy` is the network's guess times a gain, plus a base: [K, A]."""
    tallies = [phi.tallies.double().numpy() + 1e-9 for phi in maps]
    totals = [each.sum(1, keepdims=True) + NETWORK_ROWS + 0 * each for each in tallies]
    return [NETWORK_ROWS / each for each in totals], list(map(np.divide, tallies, totals))


def usable_actions(sight: Sight, maps: Sequence[FeatureMap]) -> tuple[Value, Value]:
    """Whether most members support an action and know the state; their summed logging policy.

    Both are [n, A].
    """
    gains, bases = map(np.concatenate, practice_tables(maps))
    actions = gains.shape[1]
    needed = (RAREST / actions - bases) / gains  # the least guess that supports an action
    needed[np.concatenate([~phi.tallies.any(0).expand_as(phi.tallies) for phi in maps])] = 2
    needed[np.concatenate([phi.tallies >= ENOUGH_ROWS for phi in maps])] = -1
    scales = np.pad(gains, ((0, 0), (0, actions + 1)), constant_values=STEEP).astype(np.float32)
    offsets = np.pad(np.hstack([bases, -STEEP * needed]), ((0, 0), (0, 1))).astype(np.float32)
    opinions = sight.guess.concat(sight.guess, sight.nearness) * sight.clusters.pick(scales)
    opinions = (opinions + sight.clusters.pick(offsets)).op("Clip", 0, 1)
    practice, votes, familiar = opinions.reduce("Sum", 1, 2, keep=False).split(actions, actions, 1)
    return votes.op("Min", familiar).op("Greater", len(maps) / 2, gives=np.bool_), practice
