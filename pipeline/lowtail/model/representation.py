"""What the likelihood has learned about states: features for pairs, and clusters of like states."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lowtail.core.transitions import Array
from lowtail.model.clusters import (
    distance_to,
    distinct,
    k_means,
    nearest,
    separate_blobs,
    with_strays,
)
from lowtail.model.inputs import Inputs
from lowtail.model.network import LATENTS, WIDTH, Network

SuppliedFeatures = Callable[[Array], Array]
"""A known φ: raw states [n, F] to features [n, A, D]."""

CHUNK = 8192
FORM = LATENTS + 2 * WIDTH
"""The numbers that the network makes of one pair."""
INPUTS_A_PIECE = 1_000_000
HIDDEN_NORM = 0.3
CLUSTERS_A_ROOT = 3.0
"""Clusters for each square root of the number of rows."""
EMPHASIS = (1.0, 0.5, 0.5, 0.3)
"""In the embedding: of φ, the rewards, the values and the logging policy."""
NOTHING = torch.zeros(0, 0)
MOST_CLUSTERS = 2000
LANDMARKS = 64
EMBEDDING = 24
EMBEDDING_ROWS = 4000


@dataclass(frozen=True)
class Seen:
    """States, as a representation sees them."""

    states: Array  # [n, F], raw
    steps: Tensor  # [n]
    hidden: Tensor  # [n, ...]
    clusters: Tensor  # [n] int64
    familiar: Tensor  # [n] bool: like some state that was logged

    def __getitem__(self, rows: Tensor | slice) -> Seen:
        states = self.states[rows if isinstance(rows, slice) else rows.numpy()]
        tensors = self.steps, self.hidden, self.clusters, self.familiar
        return Seen(states, *(tensor[rows] for tensor in tensors))


@dataclass(frozen=True)
class Representation:
    """The network, and clusters that never depend on the step.

    Where states repeat, exactly or as separate blobs, each is a cluster of its own. Elsewhere
    clusters come from k-means on `embed`, in which states with like dynamics lie close.
    """

    inputs: Inputs
    network: Network
    last_step: int | None  # set where the step is an input: the last one logged
    shifted: bool  # the smooth class takes the predicted reward out of its outcomes
    projection: Tensor = NOTHING
    centres: Tensor = NOTHING
    exact: bool = True  # `centres` are inputs, not points of the embedding
    landmarks: Tensor = NOTHING  # inputs of logged states, spread over all of them
    reach: float = 0.0  # a state further than this from every landmark is unlike any logged one

    def hidden(self, inputs: Tensor, steps: Tensor | None = None) -> Tensor:
        """The network's form of each state, at `steps` or in the middle of an episode."""
        if self.last_step is not None:
            inputs = with_clock(inputs, steps, self.last_step)
        return torch.cat([self.network.encode(chunk) for chunk in inputs.split(CHUNK)])

    def embed(self, hidden: Tensor) -> Tensor:
        return hidden @ self.projection

    def see(self, states: Array, steps: Tensor) -> Seen:
        """In pieces, since a category becomes as many inputs as it has labels."""
        size = max(CHUNK, INPUTS_A_PIECE // self.landmarks.shape[1])
        starts = range(0, max(1, len(states)), size)
        pieces = [self._see(states[i : i + size], steps[i : i + size]) for i in starts]
        return Seen(states, steps, *map(torch.cat, zip(*pieces, strict=True)))

    def _see(self, states: Array, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.inputs(states)
        first, inverse = distinct(inputs)
        hidden = self.hidden(inputs[first])
        clusters = nearest(inputs[first] if self.exact else self.embed(hidden), self.centres)
        timed = hidden[inverse] if self.last_step is None else self.hidden(inputs, steps)
        gap = distance_to(inputs[first], self.landmarks)
        familiar = (gap <= self.reach)[inverse] & torch.from_numpy(self.inputs.covers(states))
        return timed, clusters[inverse], familiar

    def smooth(self, hidden: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The smooth class's features, ending in a constant, and its reward shift.

        They are φ and the two layers under it. Among many labels, which share no strength, they
        also hold the action's logging probability: what practice favours is often better.
        """
        if len(actions) <= CHUNK:
            return self._smooth(hidden, actions)
        features, shift = torch.empty(0), torch.empty(len(actions))
        for start in range(0, len(actions), CHUNK):
            rows = slice(start, start + CHUNK)
            piece, shift[rows] = self._smooth(hidden[rows], actions[rows])
            features = features if start else torch.empty(len(actions), piece.shape[1])
            features[rows] = piece
        return features, shift

    def _smooth(self, hidden: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        first, pairs = self.network.joining(hidden, actions)
        features = [self.network.latents(pairs)]
        features += [normalize(layer, dim=-1).mul_(HIDDEN_NORM) for layer in (pairs, first)]
        if self.inputs.has_many_labels:
            practice = self.network.logging_logits(hidden).softmax(-1)
            features.append(practice.gather(1, actions[:, None]))
        shift = self.network.reward(pairs) if self.shifted else torch.zeros(len(actions))
        return torch.cat([*features, torch.ones(len(actions), 1)], -1), shift

    def clusterings(
        self, inputs: Tensor, rows: int, rng: np.random.Generator
    ) -> list[Representation]:
        """Copies whose clusters cover `inputs`, a sample of states. More `rows` earn more clusters.

        There is a second one where the states fall into separate blobs, with a cluster for each.
        """
        count = int(min(CLUSTERS_A_ROOT * rows**0.5, MOST_CLUSTERS))
        sample, states = (
            inputs[rng.permutation(len(inputs))[: 12 * count]],
            inputs[distinct(inputs)[0]],
        )
        hidden, landmarks = self.hidden(sample), k_means(states, LANDMARKS, rng)
        reach = 1.5 * float(distance_to(states, landmarks).max()) + 0.5
        projection = self._projection(hidden[:EMBEDDING_ROWS])
        base = replace(self, projection=projection, landmarks=landmarks, reach=reach, exact=True)
        if len(states) <= max(min(2 * count, len(inputs) / 4), 16):
            return [replace(base, centres=states.double())]
        points, count = base.embed(hidden), min(count, 1 + len(inputs) // 8)
        learned = replace(base, centres=k_means(points, count, rng), exact=False)
        blobs = separate_blobs(sample, count // 2, rng)
        if blobs is None:
            return [learned]
        return [learned, replace(base, centres=with_strays(states, blobs))]

    def profiles(self) -> Tensor:
        """Where each cluster lies in the embedding."""
        if not self.exact:
            return self.centres
        return self.embed(self.hidden(self.centres.float()))

    def _projection(self, hidden: Tensor) -> Tensor:
        """The linear map of `hidden` that best keeps √φ(s, ·), the rewards and the values apart."""
        network = self.network
        logging = network.logging_logits(hidden).softmax(-1)
        usual = logging.mean(0)
        actions = usual.topk(min(len(usual), 8)).indices
        pairs = network.join(hidden)[:, actions]
        parts = [network.latents(pairs).sqrt(), network.reward(pairs), network.action_value(pairs)]
        parts = [part.flatten(1) - part.flatten(1).mean(0) for part in (*parts, logging.sqrt())]
        scaled = [w * part / (part.norm() + 1e-6) for w, part in zip(EMPHASIS, parts, strict=True)]
        x, y = (
            (hidden - hidden.mean(0)).double(),
            torch.cat(scaled, 1).double() * len(hidden) ** 0.5,
        )
        gram = x.T @ x
        ridge = (1e-4 * gram.diag().mean() + 1e-9) * torch.eye(len(gram))
        fit = torch.linalg.solve(gram + ridge, x.T @ y)
        root = torch.linalg.cholesky(gram + ridge).T
        directions = torch.linalg.svd(root @ fit, full_matrices=False).Vh[:EMBEDDING]
        return (fit @ directions.T).float()


def with_clock(inputs: Tensor, steps: Tensor | None, last_step: int) -> Tensor:
    """`inputs`, and the step on the scale of a standardised column. With none, the middle one."""
    if steps is None:
        return torch.nn.functional.pad(inputs, (0, 1))
    clock = 3.5 * (steps.float().clamp(max=last_step) / max(last_step, 1) - 0.5)
    return torch.cat([inputs, clock[:, None]], 1)
