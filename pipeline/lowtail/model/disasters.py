"""Rates of rare disasters, shared between pairs by empirical Bayes.

A pair with 200 rows and a true rate of 1% shows no disaster one time in seven, and the planner
prefers just those pairs. So each rate becomes its posterior mean, under a prior that is fitted to
the pairs that pay about as much when all goes well. The prior may take any shape (Kiefer and
Wolfowitz, 1956): where risk is all or nothing, safe pairs stay safe.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from lowtail.core.model import Outcomes
from lowtail.model.clusters import group_sums

COMMONEST = 0.2
"""Disasters are at most this share of rows..."""
FEWEST = 20
"""...and at least this many."""
ODDS = torch.cat([torch.tensor([1e-6]), torch.logspace(-3, 2, 24)]).double()
SHARPNESS = 16
"""The prior mixes a beta law about each of `ODDS`. They overlap, so enough rows reach any rate."""
KNOTS = 24
BANDWIDTH = 0.2
"""In standard deviations of the pairs' usual rewards."""
EVEN = 0.02
ROUNDS = 30
STAND_INS = 3
DOUBT = 0.35
"""The share of the penalty that is kept. Posterior rates already allow for most of the luck."""


def disasters(worth: Tensor, rows: Tensor) -> Tensor:
    """The outcomes below a gap in `worth` that is wider than the others' standard deviation."""
    order = worth.argsort(stable=True)
    ranked, counts = worth[order].double(), rows[order].double()
    above = [each.sum() - each.cumsum(0)[:-1] for each in (counts * ranked**k for k in range(3))]
    spread = (above[2] / above[0] - (above[1] / above[0]).square()).relu().sqrt()
    below, gaps = counts.sum() - above[0], ranked.diff()
    clear = gaps * ((gaps > spread) & (below >= FEWEST) & (below <= COMMONEST * counts.sum()))
    return worth <= worth[order[clear.argmax()]] if clear.any() else worth < worth.min()


def posterior_rates(hits: Tensor, rows: Tensor, usual: Tensor) -> Tensor:
    """The posterior mean rate of each pair, from its `hits` in `rows`, and its `usual` reward."""
    hits, rows, usual = hits.double(), rows.double(), usual.double()
    a, b = SHARPNESS * (1 + ODDS), SHARPNESS * (1 + 1 / ODDS)
    bad, good = a + hits[:, None], b + (rows - hits)[:, None]
    likelihood = posterior = (_log_beta(bad, good) - _log_beta(a, b)).softmax(1)
    knots = usual.quantile(torch.linspace(0, 1, KNOTS, dtype=torch.float64))
    distance = (usual[:, None] - knots) / (BANDWIDTH * usual.std(correction=0) + 1e-300)
    own, near = (-distance.square()).softmax(1), (-distance.square()).exp() + EVEN
    for _ in range(ROUNDS):
        prior = own @ (near.T @ posterior / near.sum(0)[:, None])
        posterior = torch.nn.functional.normalize(prior * likelihood, p=1, eps=1e-300)
    return (posterior * bad / (bad + good)).sum(1)


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def shared_risks(outcomes: Outcomes, bad: Tensor, rows: Tensor, sizes: Tensor) -> Outcomes:
    """μ with posterior rates for its first sparse features, which have `sizes` rows.

    `bad` and `rows` describe each outcome. A pair that never met a disaster borrows typical ones.
    """
    cells, indices = torch.repeat_interleave(outcomes.offsets.diff()), outcomes.indices
    shares, hit = outcomes.shares.double(), bad[indices]
    terms = torch.stack([hit, ~hit, ~hit * outcomes.rewards[indices]], 1) * shares[:, None]
    lost, kept, paid = group_sums(terms, cells, outcomes.sparse_size).T
    pairs = (kept[: len(sizes)] > 0).nonzero()[:, 0]
    if not len(pairs):
        return outcomes
    rates, sizes = lost.clone(), sizes[pairs]
    rates[pairs] = posterior_rates(lost[pairs] * sizes, sizes, paid[pairs] / kept[pairs])
    shares *= torch.where(hit, (rates / lost)[cells], ((1 - rates) / kept)[cells])

    ranked = bad.nonzero()[:, 0][outcomes.rewards[bad].argsort(stable=True)]
    levels = (torch.arange(STAND_INS) + 0.5) / STAND_INS * rows[bad].sum()
    typical = ranked[torch.searchsorted(rows[ranked].cumsum(0), levels)]
    spared = pairs[lost[pairs] == 0].repeat_interleave(STAND_INS)
    cells, order = torch.cat([cells, spared]).sort(stable=True)
    return replace(
        outcomes,
        offsets=torch.searchsorted(cells, torch.arange(len(outcomes.offsets))),
        indices=torch.cat([indices, typical.repeat(len(spared) // STAND_INS)])[order],
        shares=torch.cat([shares, rates[spared] / STAND_INS])[order].float(),
    )
