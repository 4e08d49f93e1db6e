"""What the stages of one command share. Each thing is loaded from the run folder at most once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lowtail.adapters.functions import supplied_features
from lowtail.config.settings import Settings
from lowtail.core.grid import Grid
from lowtail.core.objective import Objective
from lowtail.core.parts import Parts
from lowtail.core.schema import Schema
from lowtail.core.totals import Totals
from lowtail.core.transitions import Array, Transitions
from lowtail.coverage.condition import Span
from lowtail.evaluation.fold import earnings_grid
from lowtail.model.fit import assign_folds
from lowtail.model.fitted import FittedModel, Located
from lowtail.model.representation import SuppliedFeatures
from lowtail.planning.policy import Member
from lowtail.stages.workers import Done, Job, checked_device, in_threads
from lowtail.store import dataset
from lowtail.store.members import PLAN, read_models, read_plans
from lowtail.store.run_reader import RunReader

FOLDS = 4
MOST_GROUPS = 2**15
"""Past this many, groups are pooled. Pools are still independent, so intervals still hold."""


class Share(NamedTuple):
    """The rows of some parts that one member never saw."""

    member: int
    parts: range


@dataclass
class Context:
    """A run folder, and the settings of this command."""

    run: RunReader
    settings: Settings
    progress: Callable[[int, int], None]

    @cached_property
    def schema(self) -> Schema:
        return dataset.read_schema(self.run.path)

    @cached_property
    def objective(self) -> Objective:
        return dataset.read_objective(self.run.path)

    @cached_property
    def logs(self) -> Parts[Transitions]:
        read = partial(_read_part, self.run.path)
        return Parts(read(0), dataset.part_count(self.run.path), read)

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.logs, self.objective)

    @cached_property
    def supplied(self) -> SuppliedFeatures | None:
        return supplied_features(self.settings.phi, self.schema)

    @cached_property
    def device(self) -> str:
        return checked_device(self.settings.device)

    @cached_property
    def models(self) -> list[FittedModel]:
        return read_models(self.run.path, self.supplied)

    @cached_property
    def members(self) -> list[Member]:
        return list(map(Member, self.models, read_plans(self.run.path / PLAN)))

    @cached_property
    def tau(self) -> float:
        return float(self.run.records["plan"].params["tau"])

    def each(self, work: Callable[[Job], Done], jobs: Sequence[Job]) -> Iterator[Done]:
        """`work` for each job, side by side, with the results in order."""
        self.progress(0, len(jobs))
        for done, result in enumerate(in_threads(work, jobs), 1):
            self.progress(done, len(jobs))
            yield result

    @cached_property
    def folds(self) -> Array:
        return self.split(self.run.records["fit"].params["seed"])

    def split(self, seed: int) -> Array:
        """For each group, the member that must never see it. A lone group is seen by all."""
        present = np.unique(self.logs.first.groups)
        folds = np.arange(min(dataset.group_count(self.run.path), MOST_GROUPS)) % FOLDS
        folds[present] = assign_folds(present, FOLDS, np.random.default_rng(seed))
        return folds % min(len(present), FOLDS) if len(present) > 1 else np.full(len(folds), -1)

    def training(self, member: int) -> Parts[Transitions]:
        return self.logs.map(lambda part: part.take(self.folds[part.groups] != member))

    @cached_property
    def shares(self) -> list[Share]:
        """All the held-out rows, in shares of about one part's size."""
        starts, count = range(0, self.logs.count, FOLDS), self.logs.count
        blocks = [range(start, min(start + FOLDS, count)) for start in starts]
        return [Share(member, parts) for parts in blocks for member in range(len(self.models))]

    def held_out(self, share: Share) -> Transitions:
        parts = (self.logs[index] for index in share.parts)
        return Transitions.joined([p.take(self.folds[p.groups] == share.member) for p in parts])

    def grid(self, member: int) -> Grid:
        """The grid on which a member's model replays policies."""
        budgets = self.members[member].plans.budgeted.grid
        return earnings_grid(budgets, self.training(member).first, self.objective)

    @cached_property
    def located(self) -> Located:
        """The first part of the logs, in the first member's terms. Coverage is measured there."""
        return self.models[0].locate(self.logs.first)

    @cached_property
    def span(self) -> Span:
        unseen = torch.from_numpy(self.folds[self.logs.first.groups] == 0)
        return Span.of(self.models[0], self.objective, self.located, unseen)


def _read_part(folder: Path, index: int) -> Transitions:
    part = dataset.read_part(folder, index)
    return replace(part, groups=part.groups % MOST_GROUPS)
