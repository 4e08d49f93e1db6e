"""What the likelihood has learned about states: features for pairs, and clusters of like states."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lowtail.core.transitions import Array
from lowtail.model.clusters import distinct, k_means, nearest
from lowtail.model.inputs import Inputs
from lowtail.model.network import Network

SuppliedFeatures = Callable[[Array], Array]
"""A known φ: raw states [n, F] to features [n, A, D]."""

CHUNK = 8192
HIDDEN_NORM = 0.3
CLUSTERS_A_ROOT = 3.0
"""Clusters for each square root of the number of rows."""
EMPHASIS = (1.0, 0.5, 0.5, 0.3)
"""In the embedding: of φ, the rewards, the values and the logging policy."""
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

    Where states repeat, each is a cluster of its own, and `centres` holds their inputs. Elsewhere
    clusters come from k-means on `embed`, in which states with like dynamics lie close.
    """

    inputs: Inputs
    network: Network
    last_step: int | None  # set where the step is an input: the last one logged
    projection: Tensor
    centres: Tensor
    exact: bool
    landmarks: Tensor  # inputs of logged states, spread over all of them
    reach: float  # a state further than this from every landmark is unlike any that was logged

    def hidden(self, inputs: Tensor, steps: Tensor | None = None) -> Tensor:
        """The network's form of each state, at `steps` or in the middle of an episode."""
        if self.last_step is not None:
            steps = torch.full((len(inputs),), self.last_step / 2) if steps is None else steps
            inputs = with_clock(inputs, steps, self.last_step)
        return torch.cat([self.network.encode(chunk) for chunk in inputs.split(CHUNK)])

    def embed(self, hidden: Tensor) -> Tensor:
        return hidden @ self.projection

    def see(self, states: Array, steps: Tensor) -> Seen:
        inputs = self.inputs(states)
        first, inverse = distinct(inputs)
        hidden = self.hidden(inputs[first])
        clusters = nearest(inputs[first] if self.exact else self.embed(hidden), self.centres)
        timed = hidden[inverse] if self.last_step is None else self.hidden(inputs, steps)
        gap = _gap(inputs[first], self.landmarks)
        familiar = (gap <= self.reach)[inverse] & torch.from_numpy(self.inputs.covers(states))
        return Seen(states, steps, timed, clusters[inverse], familiar)

    def smooth(self, hidden: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The smooth class's features, which are φ and the layer under it, and its reward shift."""
        pairs = self.network.join(hidden, actions)
        features = [self.network.latents(pairs), HIDDEN_NORM * normalize(pairs, dim=-1)]
        return torch.cat(features, -1), self.network.reward(pairs)

    def clustered(self, inputs: Tensor, rng: np.random.Generator) -> Representation:
        """A copy whose clusters cover `inputs`, the logged states. More rows earn more clusters."""
        count = int(min(CLUSTERS_A_ROOT * len(inputs) ** 0.5, 2000))
        sample = inputs[rng.permutation(len(inputs))[: 12 * count]]
        embedded = replace(self, projection=self._projection(self.hidden(sample[:EMBEDDING_ROWS])))
        first, _ = distinct(inputs)
        landmarks = k_means(inputs[first], LANDMARKS, rng)
        reach = 1.5 * float(_gap(inputs[first], landmarks).max()) + 0.5
        embedded = replace(embedded, landmarks=landmarks, reach=reach)
        if len(first) <= max(min(2 * count, len(inputs) / 4), 16):
            return replace(embedded, centres=inputs[first].double(), exact=True)
        points = embedded.embed(self.hidden(sample))
        centres = k_means(points, min(count, 1 + len(inputs) // 8), rng)
        return replace(embedded, centres=centres[nearest(points, centres).unique()], exact=False)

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
        directions = torch.linalg.svd((x @ fit)[:1000], full_matrices=False).Vh[:EMBEDDING]
        return (fit @ directions.T).float()


def _gap(inputs: Tensor, landmarks: Tensor) -> Tensor:
    return (inputs - landmarks[nearest(inputs, landmarks)]).norm(dim=1)


def with_clock(inputs: Tensor, steps: Tensor, last_step: int) -> Tensor:
    """`inputs`, and the step on the scale of a standardised column."""
    clock = 3.5 * (steps.float().clamp(max=last_step) / max(last_step, 1) - 0.5)
    return torch.cat([inputs, clock[:, None]], 1)
