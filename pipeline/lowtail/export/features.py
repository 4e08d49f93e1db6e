"""The smooth class's dense features and their width, in the graph: see `model.fitted`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtail.core.transitions import Array
from lowtail.export.graph import Value, stacked
from lowtail.export.seeing import Sight, layer, passing_one
from lowtail.export.support import practice_tables
from lowtail.model.classes import with_constant
from lowtail.model.fitted import FeatureMap
from lowtail.model.network import REWARD, Network
from lowtail.model.representation import HIDDEN_NORM

SMALL = 2.0**-50
"""Stands for the 1 that carries biases, where a 1 would change a norm."""


def pair_forms(sight: Sight, networks: Sequence[Network]) -> tuple[Value, Value]:
    """`Network.joining`. Each layer is [n, M, A, W + 1], of which the last is `SMALL`."""
    states = stacked([passing_one(layer(each, "pair1")) for each in networks])
    states[:, -1, -1] = SMALL
    actions = [
        with_constant(each.action_codes).numpy() @ layer(each, "action") for each in networks
    ]
    both = (sight.hidden @ states + np.pad(actions, ((0, 0), (0, 0), (0, 1)))).op("Relu")
    pairs = both @ stacked([passing_one(_on_pairs(each, "pair2")) for each in networks])
    return both, pairs.op("Relu")


def dense_features(both: Value, pairs: Value, sight: Sight, maps: Sequence[FeatureMap]) -> Value:
    """`Representation.smooth`, whitened: [n, M, A, D]. A block member's are zero."""
    logits = stacked([_on_pairs(phi.representation.network, "latents") for phi in maps])
    latents = (pairs @ logits).op("Softmax")
    rest = [each.op("LpNormalization") for each in (pairs, both)]
    if any(map(has_many_labels, maps)):
        rest.append(sight.guess.reshape(0, 0, -1, 1))
    _, hidden, count = logits.shape
    layers = np.zeros((len(maps), count + 2 * hidden + len(rest) - 2, dense_size(maps)))
    normalised = count + np.add.outer([0, hidden], np.arange(hidden - 1)).ravel()
    for weights, phi in zip(layers, maps, strict=True):
        if len(whitening := phi.whitening.double().numpy()):
            own, end = weights[:, : phi.dense_size], len(whitening) - 1 - has_many_labels(phi)
            own[:count] = whitening[:count] + whitening[-1]  # the latents sum to the constant
            own[normalised] = HIDDEN_NORM * whitening[count:end]
            if has_many_labels(phi):
                own[-1] = whitening[end]
    return latents.concat(*rest) @ layers


def shifts(pairs: Value, maps: Sequence[FeatureMap], spacing: Array) -> Value:
    """The reward shift [n, M, A, 1], in steps of each member's grid."""
    networks, unit = [phi.representation.network for phi in maps], spacing[:, None, None]
    layers = stacked(
        [each.reward_scale * _on_pairs(each, "heads")[:, [REWARD]] for each in networks]
    )
    layers[:, -1] += [[each.reward_centre / SMALL] for each in networks]
    low, high = np.transpose([phi.shift_range for phi in maps])[..., None, None] / unit
    return (pairs @ (layers / unit)).op("Max", low).op("Min", high)


def widened(width: Value, sight: Sight, maps: Sequence[FeatureMap]) -> Value:
    """`FeatureMap._widened`, for the members that it applies to: [n, M, A, 1]."""
    gains, bases = (np.concatenate(each).astype(np.float32) for each in practice_tables(maps))
    totals = [phi.tallies.sum(1).numpy() + (0 if has_many_labels(phi) else np.inf) for phi in maps]
    chances = sight.guess * sight.clusters.pick(gains) + sight.clusters.pick(bases)
    chances = chances.reshape(0, 0, -1, 1)
    rows = sight.clusters.pick(np.concatenate(totals)[:, None])
    counting = (chances * rows + 1).op("Sqrt").op("Reciprocal")
    grown = width * chances.reduce("Max", 2).op("Div", chances).op("Sqrt")
    return grown.op("Min", counting.op("Max", width))


def has_many_labels(phi: FeatureMap) -> bool:
    return phi.hypothesis.family == "smooth" and phi.representation.inputs.has_many_labels


def dense_size(maps: Sequence[FeatureMap]) -> int:
    return max(phi.dense_size for phi in maps)


def _on_pairs(network: Network, name: str) -> Array:
    weights = layer(network, name).astype(float)
    weights[-1] /= SMALL
    return weights
