"""Finding the roles and each row's episode, and sending whole episodes to buckets."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.transitions import Array
from lowtail.ingest import buckets, scratch
from lowtail.ingest.build import name_episodes
from lowtail.ingest.cells import as_ids
from lowtail.ingest.episodes import Layout, with_episodes
from lowtail.ingest.peers import Each, Peers, settle
from lowtail.ingest.pieces import Chunk
from lowtail.ingest.roles import Roles, find_roles, require_roles


@dataclass(frozen=True)
class Surveyed:
    """A chunk whose rows know their episodes."""

    chunk: Chunk
    roles: Roles
    layout: Layout
    ids: Path  # one a row
    groups: Path | None  # the different ones
    started: int  # episodes that start in it, where no column names them


def survey(
    chunks: list[Chunk], settings: IngestSettings, folder: Path, each: Each
) -> list[Surveyed]:
    return settle(_survey, [(chunk, settings, folder) for chunk in chunks], each, folder)


def _survey(job: tuple[Chunk, IngestSettings, Path], peers: Peers) -> Surveyed:
    chunk, settings, folder = job
    table = chunk.load(peers)
    roles = find_roles(table, settings)
    require_roles(table, settings, roles)
    layout, ids = name_episodes(table, roles, settings)
    groups = None
    if roles.group:
        own = as_ids(table, roles.group, "group").unique().to_frame("group")
        groups = scratch.save(own, folder / f"groups-{peers.index}.arrow")
    path = scratch.save(ids.to_frame("id"), folder / f"ids-{peers.index}.arrow")
    return Surveyed(chunk, roles, layout, path, groups, 0 if roles.episode else ids[-1] + 1)


def all_groups(chunks: list[Surveyed]) -> pl.DataFrame | None:
    """The different groups, sorted."""
    found: list[pl.DataFrame] = []
    for path in (chunk.groups for chunk in chunks if chunk.groups):
        found.append(scratch.load(path))
        if sum(map(len, found[1:])) > len(found[0]):
            found = [pl.concat(found).unique()]
    return pl.concat(found).unique().sort("group") if found else None


def spill(chunks: list[Surveyed], count: int, folder: Path, each: Each) -> tuple[list[Path], Array]:
    """The files from which to gather a bucket, and the rows in each of the `count` buckets."""
    paths = [folder / f"episodes-{index}" for index in range(len(chunks))]
    before = accumulate((chunk.started for chunk in chunks[:-1]), initial=0)
    jobs = [(*job, count) for job in zip(chunks, before, paths, strict=True)]
    return paths, np.sum(list(each(_spill, jobs)), axis=0)


def _spill(job: tuple[Surveyed, int, Path, int]) -> Array:
    surveyed, before, path, count = job
    ids = scratch.load(surveyed.ids).to_series()
    ids = ids if surveyed.roles.episode else ids + before
    table = with_episodes(surveyed.chunk.load().keep(surveyed.roles.used), ids)
    return scratch.scatter(table.frame, buckets.of_ids(ids, count), count, path)
