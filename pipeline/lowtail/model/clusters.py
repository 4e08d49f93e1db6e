"""Grouping states: into anchors by k-means, and anchors into coarser cells by Ward's method."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lowtail.core.transitions import Array

CHUNK = 1024
POINTS_A_CENTRE = 12
ROUNDS = 4
CLEAR_GAP = 1.25
TIGHT = 1.4
FIRM = 6
"""A centre of fewer points is mostly their noise, which would fill the gaps between blobs."""
STRAY = 9.0
"""A point is in no blob if it lies this many median deviations further out than is usual."""


def distinct(points: Tensor) -> tuple[Tensor, Tensor]:
    """One row index for each distinct row, and for each row the position of its own among those."""
    words = np.ascontiguousarray(points.numpy()).view(np.int32)
    keys = np.einsum("nf,f->n", words, _mixers(words.shape[1]))
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(inverse)


@lru_cache(16)
def _mixers(count: int) -> Array:
    return np.random.default_rng(0).integers(-(2**63), 2**63, count) | 1


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """The index of each point's nearest centre."""
    middle = centres.mean(0)  # distances lose their digits far from the origin
    size, across = (centres - middle).square().sum(1), -2 * (centres - middle).T
    chunks = (points - middle).split(CHUNK)
    found = [torch.addmm(size, chunk, across).numpy().argmin(1) for chunk in chunks]
    return torch.from_numpy(np.concatenate(found))


def distance_to(points: Tensor, centres: Tensor) -> Tensor:
    return (points - centres[nearest(points, centres)]).norm(dim=1)


def k_means(points: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """At most `count` centres. Seeding by distance gives rare, unusual states their own."""
    points = points[rng.permutation(len(points))[: POINTS_A_CENTRE * count]]
    centres, gap = points[:0], torch.ones(len(points))
    while len(centres) < count and gap.max() > 1e-10:
        batch = min(count - len(centres), 1 + len(centres) // 4)
        odds = gap / torch.from_numpy(rng.exponential(size=len(gap)))
        fresh = points[odds.topk(min(batch, int((gap > 1e-10).sum()))).indices]
        to_fresh = (points - fresh[nearest(points, fresh)]).square().sum(1)
        gap = torch.minimum(gap, to_fresh) if len(centres) else to_fresh
        centres = torch.cat([centres, fresh])
    return _settled(points, centres)


def halved(points: Tensor, groups: Tensor, size: int) -> Tensor:
    """`groups`, cut at the mean of their widest column until none has over `size` unlike points."""
    while True:
        sizes = torch.bincount(groups)
        offsets = points - group_means(points, groups, len(sizes))[groups]
        widest = group_means(offsets.square(), groups, len(sizes)).argmax(1)[groups]
        above = (offsets.gather(1, widest[:, None])[:, 0] > 0) & (sizes > size)[groups]
        names, groups = (2 * groups + above).unique(return_inverse=True)
        if len(names) == len(sizes):
            return groups


def separate_blobs(points: Tensor, count: int, rng: np.random.Generator) -> Tensor | None:
    """The centres of fewer than `count` blobs: tight ones, or those at a gap in Ward's tree."""
    centres = k_means(points, count, rng)
    if len(centres) < 8:
        return None
    if (tight := _tight_blobs(points, centres)) is not None:
        return tight
    centres = _settled(points, centres)
    centres = centres[torch.bincount(nearest(points, centres), minlength=len(centres)) >= FIRM]
    if len(centres) < 8:
        return None
    tree = _ward(centres := _settled(points, centres))
    sizes, widths = _gaps(tree)
    if widths[0] < CLEAR_GAP:
        return None
    clear = sizes[widths >= max(CLEAR_GAP, widths[0] ** 0.5)]
    blobs = _cut(tree, int(clear.max()))[nearest(points, centres)].unique(return_inverse=True)[1]
    return _settled(points, group_means(points, blobs, int(blobs.max()) + 1))


def _tight_blobs(points: Tensor, centres: Tensor) -> Tensor | None:
    """Centres joined where they lie within the noise of each other, if that leaves points close.

    Under noise in many dimensions, splitting a blob hardly brings its points nearer to a centre.
    Unlike Ward's heights, the links do not depend on how common each blob is.
    """
    from scipy.cluster.hierarchy import fcluster, single

    gaps = distance_to(points, centres)
    linked = fcluster(single(centres.double().numpy()), _radius(gaps), "distance")
    owners = torch.from_numpy(linked)[nearest(points, centres)].unique(return_inverse=True)[1]
    blobs = _settled(points, group_means(points, owners, int(owners.max()) + 1))
    tight = distance_to(points, blobs).quantile(0.8) <= TIGHT * gaps.quantile(0.8)
    return blobs if tight and 1 < len(blobs) <= len(centres) / 1.5 else None


def _radius(gaps: Tensor) -> float:
    return float(gaps.median() + STRAY * (gaps - gaps.median()).abs().median())


def with_strays(points: Tensor, blobs: Tensor) -> Tensor:
    """`blobs`, and a centre for each knot of points outside them: a state too rare for a gap."""
    gaps = distance_to(points, blobs)
    radius = _radius(gaps)
    strays, found = points[gaps > radius], [blobs]
    while len(strays) and len(found) <= len(blobs):
        knot = (strays - strays[0]).norm(dim=1) <= 1.2 * radius
        found.append(strays[knot].mean(0, keepdim=True))
        strays = strays[~knot]
    return torch.cat(found)


def _settled(points: Tensor, centres: Tensor) -> Tensor:
    for _ in range(ROUNDS):
        owners = nearest(points, centres).unique(return_inverse=True)[1]
        centres = group_means(points, owners, int(owners.max()) + 1)
    return centres


def group_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, groups, values)


def group_means(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The mean row of each group; zeros for an empty one."""
    sizes = torch.bincount(groups, minlength=count).clamp(min=1)
    return group_sums(values, groups, count) / sizes[:, None]


def ward_cuts(centres: Tensor, counts: list[int], gaps: int = 2) -> list[Tensor]:
    """For each of `counts`, the cell of every centre when Ward's tree is cut into that many.

    The cuts at the tree's widest `gaps` are added: separate hidden states show there.
    """
    if len(centres) < 2:
        return [torch.zeros(len(centres), dtype=torch.long) for _ in counts]
    tree = _ward(centres)
    return [_cut(tree, count) for count in sorted({*counts, *_gaps(tree)[0][:gaps].tolist()})]


def _ward(centres: Tensor) -> Array:
    from scipy.cluster.hierarchy import ward  # slow to import, and unused in serving

    return ward(centres.double().numpy())


def _cut(tree: Array, count: int) -> Tensor:
    from scipy.cluster.hierarchy import fcluster

    return torch.from_numpy(fcluster(tree, count, "maxclust") - 1).long()


def _gaps(tree: Array) -> tuple[Array, Array]:
    """Numbers of cells, and the ratio of the merge heights around each cut: the widest first."""
    heights = tree[::-1, 2][: len(tree) // 2 + 1] + 1e-9
    widths = heights[:-1] / heights[1:]
    order = np.argsort(-widths, kind="stable")
    return order + 2, widths[order]


def spacing(points: Tensor, rng: np.random.Generator) -> float:
    """The usual distance from a point to its nearest neighbour, for each dimension."""
    order = rng.permutation(len(points))
    probes = min(256, len(points) // 2)
    if not probes or not points.shape[1]:
        return 0.0
    these, others = points[order[:probes]], points[order[probes:20_000]]
    return float((these - others[nearest(these, others)]).square().mean(1).sqrt().median())
