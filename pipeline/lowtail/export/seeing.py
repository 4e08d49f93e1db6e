"""`Representation.see` and the logging policy's network, in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowtail.core.transitions import Array
from lowtail.export.graph import Value, stacked
from lowtail.export.request import Request
from lowtail.export.rescaling import ONE, STRANGE, input_width, rescaled
from lowtail.model.network import Network
from lowtail.model.representation import Representation, with_clock

FAR = 1e12
"""A squared distance that no inputs reach."""
STEEP_RAMP = 1e3
"""A ramp steeper than this would lose digits as one product."""


@dataclass(frozen=True)
class Sight:
    """States, as every member sees them."""

    hidden: Value  # [n, M, 1, W + 1]: the last is 1
    guess: Value  # [n, M, 1, A]: the network's chance of each action under current practice
    clusters: Value  # [n, M, 1] int64, numbered through all the members
    nearness: Value  # [n, M, 1, 1]: positive where the state is familiar


def see(request: Request, members: Sequence[Representation], horizon: int | None) -> Sight:
    width = input_width([each.inputs for each in members])
    inputs = rescaled(request, [each.inputs for each in members])
    first = _first_layer(inputs, members, width)
    timed = any(each.last_step is not None for each in members)
    untimed_too = timed and not all(each.exact for each in members)
    if timed:
        clocks = np.stack([_clock(each, horizon or 1) for each in members], 1)[:, :, None]
        clocks = np.concatenate([clocks, 0 * clocks], 2) if untimed_too else clocks
        first += request.steps.pick(clocks.astype(np.float32))
    second = stacked([passing_one(layer(each.network, "state2")) for each in members])
    hidden = untimed = (first.op("Relu") @ second).op("Relu")
    if untimed_too:
        hidden, untimed = hidden.split(1, 1, axis=2)
    guess = (hidden @ stacked([layer(each.network, "policy") for each in members])).op("Softmax")
    clusters = _clusters(inputs, untimed, members, width)
    return Sight(hidden, guess, clusters, _nearness(inputs, members, width))


def layer(network: Network, name: str) -> Array:
    """A layer [inputs + 1, outputs], for inputs that end in 1."""
    return np.vstack([network.weights[name].T.numpy(), network.weights[name + "_bias"].numpy()])


def passing_one(weights: Array) -> Array:
    """The layer, with outputs that end in 1 too."""
    return np.column_stack([weights, np.arange(len(weights)) == len(weights) - 1])


def _on_inputs(weights: Array, width: int) -> Array:
    """A layer on one member's inputs, stretched to the padded ones."""
    return np.insert(weights, [len(weights) - 1] * (width - len(weights)), 0, axis=0)


def _first_layer(inputs: Value, members: Sequence[Representation], width: int) -> Value:
    """Before its activation, and with the clock in the middle of an episode."""
    parts = zip(*(_unclocked(each, width) for each in members), strict=True)
    sources, middles, slopes, weights = map(stacked, parts)
    if not slopes.size:
        return inputs @ weights
    if slopes.max() > STEEP_RAMP:
        ramps = (inputs @ sources - middles) * slopes
    else:
        sources[:, [ONE]] = -middles
        ramps = inputs @ (sources * slopes)
    return inputs.concat(ramps.op("Clip", -0.5, 0.5)) @ weights


def _unclocked(member: Representation, width: int) -> tuple[Array, Array, Array, Array]:
    """The state's ramps' sources [Z, R], middles and slopes [1, R]; and the first layer."""
    ramps, count = member.network.ramps, member.landmarks.shape[1]
    weights, own = layer(member.network, "state1"), (ramps.source < count).numpy()
    source, slope, middle = (each.numpy() for each in (ramps.source, ramps.slope, ramps.middle))
    on_ramps = weights[len(weights) - 1 - len(own) : -1]
    bias = weights[-1] + np.clip(-slope * middle, -0.5, 0.5)[~own] @ on_ramps[~own]
    direct = _on_inputs(passing_one(np.vstack([weights[:count], bias])), width)
    first = np.vstack([direct, np.pad(on_ramps[own], ((0, 0), (0, 1)))])
    return np.arange(width)[:, None] == source[own], middle[None, own], slope[None, own], first


def _clock(member: Representation, steps: int) -> Array:
    """What each step adds to the first layer: [steps, W + 1]."""
    weights = passing_one(layer(member.network, "state1"))[:-1]
    if member.last_step is None:
        return np.zeros((steps, weights.shape[1]))
    blank, ramps = torch.zeros(steps, member.landmarks.shape[1]), member.network.ramps
    now, middle = (with_clock(blank, at, member.last_step) for at in (torch.arange(steps), None))
    return (ramps(now) - ramps(middle)).numpy() @ weights


def _distances(centres: Tensor) -> Array:
    """The layer that gives |x − centre|² − |x|² for each centre."""
    points = centres.double().numpy()
    return np.vstack([-2 * points.T, np.square(points).sum(1)])


def _padded(distances: Array, count: int) -> Array:
    """With centres that are never the nearest, up to `count`."""
    result = np.pad(distances, ((0, 0), (0, count - distances.shape[1])))
    result[-1, distances.shape[1] :] = FAR
    return result


def _clusters(inputs: Value, hidden: Value, members: Sequence[Representation], width: int) -> Value:
    """The nearest centre: among the inputs for an exact member, and otherwise in its embedding."""
    sizes, parts = [len(each.centres) for each in members], []
    if any(each.exact for each in members):  # logged states may lie very close: use doubles
        layers = np.zeros((len(members), width, max(sizes)))
        for weights, each in zip(layers, members, strict=True):
            if each.exact:
                weights[:] = _on_inputs(_padded(_distances(each.centres), max(sizes)), width)
        parts.append(inputs.cast(np.float64) @ layers)
    if not all(each.exact for each in members):
        embeddings, distances = zip(*(_embedded(each, max(sizes)) for each in members), strict=True)
        parts.append(hidden @ stacked(embeddings) @ stacked(distances))
    total = parts[0] if len(parts) == 1 else parts[0] + parts[1].cast(np.float64)
    nearest = total.op("ArgMin", gives=np.int64, axis=3, keepdims=0)
    return nearest + np.cumsum([0, *sizes[:-1]])[:, None]


def _embedded(member: Representation, count: int) -> tuple[Array, Array]:
    """The layer that embeds a hidden form about the centres' mean, and that of its distances."""
    if member.exact:
        return np.zeros((1, 1)), np.zeros((1, 1))
    middle = member.centres.mean(0)
    embedding = passing_one(torch.vstack([member.projection, -middle]).numpy())
    return embedding, _padded(_distances(member.centres - middle), count)


def _nearness(inputs: Value, members: Sequence[Representation], width: int) -> Value:
    """reach², less the squared distance to the nearest landmark."""
    count = max(len(each.landmarks) for each in members)
    layers = stacked([_on_inputs(-_padded(_distances(m.landmarks), count), width) for m in members])
    layers[:, ONE] += [[each.reach**2 + 1] for each in members]  # |inputs|² counts the last 1
    layers[:, STRANGE] = -FAR
    return (inputs @ layers).reduce("Max", 3) - inputs.reduce("SumSquare", 3)
