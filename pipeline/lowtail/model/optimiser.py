"""Gradient steps: orthogonalised momentum for the hidden layers, and AdamW for the rest."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lowtail.core.team import ALONE, Team

RATE = 0.012
WEIGHT_DECAY = 1.0
MATRIX_RATE = 0.1
MATRIX_DECAY = 0.1
MOMENTUM = 0.9
ROUNDS = 4
HIDDEN = ("state2", "pair1", "pair2", "latents", "outcome2")


class Optimiser:
    """Muon (Jordan et al., 2024) moves a layer equally in every direction of its gradient.

    So the weak directions, which rare states excite, are learned in far fewer updates. Both rules
    are in functional form, since torch's classes spend a second importing a compiler.
    """

    def __init__(self, weights: dict[str, Tensor], team: Team = ALONE) -> None:
        self._average = team.average
        self._matrices = [weights[name].requires_grad_() for name in HIDDEN]
        self._others = [w.requires_grad_() for name, w in weights.items() if name not in HIDDEN]
        self._moments = [[torch.zeros_like(weight) for weight in self._others] for _ in range(2)]
        self._steps = [weight.new_zeros(()) for weight in self._others]
        self._velocity = torch.zeros_like(_stacked(self._matrices))

    def step(self, loss: Tensor, pace: float) -> None:
        """One update, at `pace` times the full rate."""
        gradients = self._average(list(torch.autograd.grad(loss, self._matrices + self._others)))
        with torch.no_grad():
            stacked = _stacked(gradients[: len(HIDDEN)])
            self._velocity.lerp_(stacked, 1 - MOMENTUM)
            moves = _orthogonal(stacked.lerp_(self._velocity, MOMENTUM))
            for weight, move in zip(self._matrices, moves, strict=True):
                weight.mul_(1 - pace * MATRIX_RATE * MATRIX_DECAY)
                weight.sub_(move[: len(weight)], alpha=pace * MATRIX_RATE)
            first, second = self._moments
            adamw(
                *(self._others, gradients[len(HIDDEN) :], first, second, [], self._steps),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.98,
                lr=pace * RATE,
                weight_decay=WEIGHT_DECAY,
                eps=1e-8,
                maximize=False,
            )


def _stacked(matrices: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(matrices, batch_first=True)


def _orthogonal(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values pushed towards 1, by a Newton-Schulz iteration."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x
