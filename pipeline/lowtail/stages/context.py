"""What the stages of one command share. Each thing is loaded from the run folder at most once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from lowtail.adapters.functions import supplied_features
from lowtail.config.settings import Settings
from lowtail.core.grid import Grid
from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array, Transitions
from lowtail.coverage.condition import Span
from lowtail.errors import InputError
from lowtail.evaluation.fold import Fold, earnings_grid
from lowtail.model.fit import assign_folds
from lowtail.model.fitted import FittedModel, Located
from lowtail.model.representation import SuppliedFeatures
from lowtail.planning.policy import Member
from lowtail.store import dataset
from lowtail.store.members import PLAN, read_models, read_plans
from lowtail.store.run_reader import RunReader

FOLDS = 4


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
    def data(self) -> Transitions:
        return dataset.read_transitions(self.run.path)

    @cached_property
    def supplied(self) -> SuppliedFeatures | None:
        return supplied_features(self.settings.phi, self.schema)

    @cached_property
    def device(self) -> str:
        if self.settings.device != "cpu" and not torch.cuda.is_available():
            raise InputError("device is cuda, but torch finds no GPU. Use --device cpu.")
        return self.settings.device

    @cached_property
    def models(self) -> list[FittedModel]:
        return read_models(self.run.path, self.supplied)

    @cached_property
    def members(self) -> list[Member]:
        return list(map(Member, self.models, read_plans(self.run.path / PLAN)))

    @cached_property
    def tau(self) -> float:
        return float(self.run.records["plan"].params["tau"])

    def split(self, seed: int) -> list[Array]:
        """For each member, a mask of the rows that it must never see. One group cannot be split."""
        folds = assign_folds(self.data.groups, FOLDS, np.random.default_rng(seed))
        if not folds.any():
            return [folds > 0]
        return [folds == fold for fold in range(folds.max() + 1)]

    @cached_property
    def held_out(self) -> list[Array]:
        return self.split(self.run.records["fit"].params["seed"])

    def training(self, index: int) -> Transitions:
        return self.data.take(~self.held_out[index])

    def fold(self, index: int, data: Transitions | None = None) -> Fold:
        """A member's model, with its held-out episodes or with other `data`."""
        unseen = data or self.data.take(self.held_out[index])
        groups = int((data or self.data).groups.max()) + 1
        return Fold(self.models[index], unseen, self.objective, self.grid(index), groups)

    def grid(self, index: int) -> Grid:
        """The grid on which a member's model replays policies."""
        budgets = self.members[index].plans.budgeted.grid
        return earnings_grid(budgets, self.training(index), self.objective)

    @cached_property
    def located(self) -> Located:
        """All the logs, in the first member's terms. Coverage is measured there."""
        return self.models[0].locate(self.data)

    @cached_property
    def span(self) -> Span:
        unseen = torch.from_numpy(self.held_out[0])
        return Span.of(self.models[0], self.objective, self.located, unseen)
