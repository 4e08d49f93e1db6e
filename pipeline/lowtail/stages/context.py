"""What the stages of one command share. Each thing is loaded from the run folder at most once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lowtail.adapters.functions import supplied_features
from lowtail.adapters.ray_engine import in_tasks
from lowtail.config.settings import Settings
from lowtail.core.grid import Grid
from lowtail.core.objective import Objective
from lowtail.core.parts import Parts
from lowtail.core.schema import Schema
from lowtail.core.team import ALONE, Team
from lowtail.core.totals import Totals
from lowtail.core.transitions import Array, Transitions
from lowtail.coverage.condition import Span
from lowtail.errors import InputError
from lowtail.evaluation.fold import earnings_grid
from lowtail.model.fit import assign_folds
from lowtail.model.fitted import FittedModel, Located
from lowtail.model.representation import SuppliedFeatures
from lowtail.planning.policy import Member
from lowtail.stages.workers import Done, Job, checked_device, in_threads, on_one_core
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

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads all else for itself. During the fit, the folds are not yet on record."""
        unsaved = {"folds": self.folds} if "folds" in vars(self) else {}
        return _in_a_worker, (self.run.path, self.settings), unsaved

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
        if self.settings.engine == "ray" and self.settings.device != "cpu":
            raise InputError("The Ray engine runs on CPUs. Use --device cpu, or --engine local.")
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

    def each(
        self, work: Callable[[Job], Done], jobs: Sequence[Job], *, threads: bool = True
    ) -> Iterator[Done]:
        """`work` for each job, side by side, with the results in order. A job may run twice.

        Without `threads`, a process does one job at a time.
        """
        self.progress(0, len(jobs))
        if self.settings.engine == "ray":
            results = in_tasks(self.run.path, partial(on_one_core, work), jobs)
        else:
            results = in_threads(work, jobs) if threads else map(work, jobs)
        for done, result in enumerate(results, 1):
            self.progress(done, len(jobs))
            yield result

    def together(
        self, work: Callable[[Team, Job], Done], jobs: Sequence[Job], scratch: Path
    ) -> list[Done]:
        """`each` for training. On Ray one team meets in `scratch`, and takes them in turn."""
        if self.settings.engine != "ray":
            return list(self.each(partial(work, ALONE), jobs))
        from lowtail.adapters.ray_training import in_a_team

        def in_turn(team: Team) -> list[Done]:
            return [on_one_core(partial(work, team), job) for job in jobs]

        return in_a_team(scratch, in_turn)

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
        """All the held-out rows, member by member, in shares of about one part's size."""
        starts, count = range(0, self.logs.count, FOLDS), self.logs.count
        blocks = [range(start, min(start + FOLDS, count)) for start in starts]
        return [Share(member, parts) for member in range(len(self.models)) for parts in blocks]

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


def _in_a_worker(path: Path, settings: Settings) -> Context:
    return Context(RunReader(path), settings, lambda done, total: None)


def _read_part(folder: Path, index: int) -> Transitions:
    part = dataset.read_part(folder, index)
    return replace(part, groups=part.groups % MOST_GROUPS)
