"""The latent-variable model of outcomes, fitted by maximum likelihood.

With φ(s, a) a distribution over latents z and an encoder q(z | y), take μ_z(y) = q(z | y) p(y) /
q̄_z, where p is the outcomes' marginal and q̄ = E q. Then P(y | s, a) / p(y) = Σ_z φ_z q(z | y) /
q̄_z, so the likelihood needs no density model. Extra heads on the same layers predict the logged
action, the reward, the end and the logging policy's value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, one_hot

from lowtail.core.model import moved
from lowtail.core.parts import Parts
from lowtail.core.team import ALONE, Team
from lowtail.model.clusters import spacing
from lowtail.model.inputs import Ramps
from lowtail.model.optimiser import Optimiser

REWARD, VALUE, END = range(3)
WIDTH = 64
LATENTS = 48
BATCH = 384
BINS = 16
JITTER = 0.65
"""The noise added to numeric inputs, as a share of the distance between neighbouring states."""


@dataclass(frozen=True)
class Examples:
    """Transitions as the network reads them."""

    states: Tensor  # [N, Z]
    actions: Tensor  # [N]
    rewards: Tensor  # [N]
    next_states: Tensor  # [N, Z]
    continues: Tensor  # [N]: 1 where there is a next state
    ended: Tensor  # [N]: 1 where nothing follows. A row with neither was cut off.

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: Tensor) -> Examples:
        return Examples(*(getattr(self, f.name).index_select(0, rows) for f in fields(self)))


@dataclass(frozen=True)
class Network:
    """Layers and fixed encodings. Rewards and values leave it in the user's units."""

    weights: dict[str, Tensor]
    ramps: Ramps
    reward_ramps: Ramps
    action_codes: Tensor  # [A, ...]
    reward_centre: float
    reward_scale: float
    value_scale: float

    def _layer(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self.weights[name], self.weights[name + "_bias"])

    def encode(self, states: Tensor) -> Tensor:
        """The hidden form of each state."""
        return self._layer("state2", self._layer("state1", self.ramps(states)).relu_()).relu_()

    def join(self, hidden: Tensor, actions: Tensor | None = None) -> Tensor:
        """The hidden form of each state with its action, or with every action: [n, A, ...]."""
        return self.joining(hidden, actions)[1]

    def joining(self, hidden: Tensor, actions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both layers of `join`."""
        state, codes = self._layer("pair1", hidden), self._layer("action", self.action_codes)
        both = state[:, None] + codes if actions is None else state + codes.index_select(0, actions)
        return both.relu_(), self._layer("pair2", both).relu_()

    def latents(self, pairs: Tensor) -> Tensor:
        """φ(s, a)."""
        return self._layer("latents", pairs).softmax(-1)

    def reward(self, pairs: Tensor) -> Tensor:
        return self.reward_centre + self.reward_scale * self._layer("heads", pairs)[..., REWARD]

    def action_value(self, pairs: Tensor) -> Tensor:
        return self.value_scale * self._layer("heads", pairs)[..., VALUE]

    def value(self, hidden: Tensor) -> Tensor:
        return self.value_scale * self._layer("value", hidden)[..., 0]

    def logging_logits(self, hidden: Tensor) -> Tensor:
        return self._layer("policy", hidden)

    def losses(self, batch: Examples, discount: float) -> tuple[Tensor, Tensor]:
        """The negative log-likelihood, and the extra heads' loss."""
        both = self.encode(torch.cat([batch.states, batch.next_states]))
        hidden, following = both.chunk(2)
        following = following * batch.continues[:, None]
        pairs = self.join(hidden, batch.actions)
        reward = (batch.rewards - self.reward_centre) / self.reward_scale
        told = self.reward_ramps(reward[:, None])
        outcome = torch.cat([following, told.clamp(-5, 5), 2 * batch.ended[:, None]], 1)
        posterior = self._layer("outcome2", self._layer("outcome1", outcome).relu_()).softmax(-1)
        known = batch.continues + batch.ended
        share = known / known.sum().clamp(min=1)
        ratio = (self.latents(pairs) * posterior) @ (1 / (share @ posterior + 1e-8))
        likelihood = -share @ (ratio + 1e-6).log()

        with torch.no_grad():
            onward = discount * self.value(following) * batch.continues
            target = (batch.rewards + onward) / self.value_scale
            targets = torch.stack([reward, target, batch.ended], 1)
            emphasis = torch.stack([torch.full_like(known, 2.0), 2 * known, known], 1)
        extra = ((self._layer("heads", pairs) - targets).square() * emphasis).mean(0).sum()
        extra = extra + share @ (self._layer("value", hidden)[:, 0] - target).square()
        return likelihood, extra + cross_entropy(self.logging_logits(hidden), batch.actions)


@dataclass(frozen=True)
class Training:
    """How long and where to train."""

    updates: int
    discount: float  # of the value heads
    device: str = "cpu"
    warm: Network | None = None  # its layers are the starting point, wherever their shapes fit
    team: Team = ALONE  # each worker draws its own batches, and all take the same steps


def train(
    parts: Parts[Examples],
    numeric: np.ndarray,
    action_count: int,
    ordered: bool,
    training: Training,
    rng: np.random.Generator,
) -> tuple[Network, list[float]]:
    """A fitted network, and its negative log-likelihood as training went.

    The distance between neighbouring states sets the resolution. Where they lie close, the
    `numeric` inputs get fine ramps. Where they lie far apart, as behind many noisy columns, inputs
    are jittered by that distance, so that single rows cannot be memorised.
    """
    generator, examples = torch.Generator().manual_seed(int(rng.integers(2**62))), parts.first
    gap = spacing(examples.states[:, numeric], rng)
    bins = int(min(BINS, 1 / (gap + 1e-9) ** 1.5))
    ramps = Ramps.fit(examples.states[:20_000], numeric, bins if bins > 3 else 0)
    jitter = torch.zeros(examples.states.shape[1])
    jitter[numeric] = JITTER * gap
    network = _untrained(examples, ramps, _action_codes(action_count, ordered), training, generator)
    network, parts = _on(network, training.device), parts.map(lambda x: moved(x, training.device))
    optimiser, team = Optimiser(network.weights, training.team), training.team
    if team.rank:
        generator.manual_seed(generator.initial_seed() + team.rank)
    noise = (torch.randn(16 * BATCH, len(jitter), generator=generator) * jitter).to(training.device)
    curve, sources = [], parts.for_updates(training.updates, BATCH, team.rank, team.size)
    for update, examples in enumerate(sources):
        rows = torch.randint(len(examples), (BATCH,), generator=generator)
        batch = examples[rows.to(training.device)]
        for states, start in zip(
            (batch.states, batch.next_states), rng.integers(15 * BATCH, size=2), strict=True
        ):
            states += noise[start : start + BATCH]
        likelihood, extra = network.losses(batch, training.discount)
        done = update / training.updates
        optimiser.step(likelihood + extra, min((done + 1e-3) / 0.1, (1 - done) / 0.9))
        curve.append(likelihood.detach())
    smoothed = [float(part.mean()) for part in torch.stack(curve).tensor_split(min(20, len(curve)))]
    return _on(network, "cpu"), smoothed


def _action_codes(count: int, ordered: bool) -> Tensor:
    """Ordered actions share strength with their neighbours, through a thermometer code."""
    if not ordered or count <= 2:
        return 2 * one_hot(torch.arange(count)).float()
    steps = torch.ones(count, count).tril()[:, 1:] - 0.5
    return torch.cat([steps, torch.linspace(-2, 2, count)[:, None]], 1)


def _untrained(
    examples: Examples, ramps: Ramps, codes: Tensor, training: Training, generator: torch.Generator
) -> Network:
    centre, scale = float(examples.rewards.mean()), float(examples.rewards.std(correction=0)) or 1.0
    standard = (examples.rewards[:20_000, None] - centre) / scale
    reward_ramps = Ramps.fit(standard, np.zeros(1, int), 12)
    width, inputs = WIDTH, examples.states.shape[1] + len(ramps.source)
    shapes = {
        "state1": (width, inputs),
        "state2": (width, width),
        "action": (width, codes.shape[1]),
        "pair1": (width, width),
        "pair2": (width, width),
        "latents": (LATENTS, width),
        "outcome1": (width, width + len(reward_ramps.source) + 2),
        "outcome2": (LATENTS, width),
        "heads": (3, width),
        "value": (1, width),
        "policy": (len(codes), width),
    }
    weights = {}
    for name, shape in shapes.items():
        weights[name] = torch.randn(shape, generator=generator) / math.sqrt(2 * shape[1])
        weights[name + "_bias"] = torch.zeros(shape[0])
    earlier = training.warm.weights if training.warm else {}
    weights |= {k: v.clone() for k, v in earlier.items() if v.shape == weights[k].shape}
    reach = 1 / (1 - training.discount * float(examples.continues.mean()) + 1e-9)
    value_scale = math.sqrt(reach * scale**2 + (0.25 * reach * centre) ** 2)
    return Network(weights, ramps, reward_ramps, codes, centre, scale, value_scale)


def _on(network: Network, device: str) -> Network:
    return replace(
        moved(network, device),
        weights={name: weight.detach().to(device) for name, weight in network.weights.items()},
        ramps=moved(network.ramps, device),
        reward_ramps=moved(network.reward_ramps, device),
    )
