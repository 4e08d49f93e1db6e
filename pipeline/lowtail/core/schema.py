"""What the numbers in `Transitions` mean, in the user's own columns and labels."""

from __future__ import annotations

import math
import sys
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from lowtail.core.transitions import UNSEEN, Array

Label = bool | int | float | str
FeatureKind = Literal["number", "integer", "flag", "text", "time"]


class Part(BaseModel):
    """One value a row: a whole column, or one place in a column of lists or records."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    column: str
    path: tuple[int | str, ...] = ()  # list positions and record keys, outermost first
    member: str | None = None  # the value is whether the list holds this item


class Feature(Part):
    """One column of `Transitions.states`. A time is counted in days since 1970."""

    kind: FeatureKind = "number"
    categories: tuple[str, ...] | None = None
    lag: int = 0  # how many steps ago the value was logged

    def show(self, value: float) -> str:
        """An encoded value as the user would write it."""
        if math.isnan(value):
            return "not measured"
        if self.categories is not None:
            return "a new category" if value == UNSEEN else self.categories[round(value)]
        if self.kind == "time":
            return str(np.datetime64(round(value * 86400), "s"))
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"


class ActionPart(Part):
    """One column of the action. Where it is binned, each label is a logged value of its bin."""

    labels: tuple[Label, ...]
    edges: tuple[float, ...] | None = None  # a bin holds its lower edge
    zero_apart: bool = False  # zero has a bin of its own

    @property
    def numeric(self) -> bool:
        return not isinstance(self.labels[0], bool | str)

    def bins(self, values: Array) -> Array:
        """The bin of each value. Bins that the logs left empty have a number but no label."""
        around_zero = (0.0, sys.float_info.min) if self.zero_apart else ()
        return np.searchsorted(sorted({*(self.edges or ()), *around_zero}), values, side="right")


class Schema(BaseModel):
    """Everything needed to encode raw rows as the logs were encoded. It travels with the policy.

    With a history, the features are the present state, and then the state, action and reward of
    each earlier step, the most recent first.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    features: tuple[Feature, ...]
    action_parts: tuple[ActionPart, ...]
    combinations: tuple[tuple[int, ...], ...]  # for each action, its label's index in each part
    reward_name: str = "reward"
    sense: Literal["reward", "cost"] = "reward"
    history: int = 0
    episode_column: str | None = None
    step_column: str | None = None
    latest_start: float | None = None  # where the step column is a count: its highest first value
    one_step: bool = False  # a bandit log: every decision starts an episode

    @property
    def sign(self) -> float:
        """Turns the user's figures into rewards, and back."""
        return -1.0 if self.sense == "cost" else 1.0

    @property
    def present_features(self) -> tuple[Feature, ...]:
        return tuple(feature for feature in self.features if not feature.lag)

    @property
    def state_columns(self) -> tuple[str, ...]:
        """The user's columns that hold the present state."""
        return tuple(dict.fromkeys(feature.column for feature in self.present_features))

    @property
    def category_counts(self) -> tuple[int, ...]:
        return tuple(len(feature.categories or ()) for feature in self.features)

    @property
    def action_columns(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.action_parts)

    @property
    def action_tuples(self) -> list[tuple[Label, ...]]:
        """Each action as one label for each action column."""
        return [
            tuple(part.labels[i] for part, i in zip(self.action_parts, indices, strict=True))
            for indices in self.combinations
        ]

    @property
    def action_labels(self) -> list[Label | tuple[Label, ...]]:
        """The user's labels in index order; a tuple each for a joint action."""
        return [labels if len(labels) > 1 else labels[0] for labels in self.action_tuples]

    @property
    def action_names(self) -> list[str]:
        return [" + ".join(map(str, labels)) for labels in self.action_tuples]

    @property
    def ordered_actions(self) -> bool:
        """Whether the action is one number, so that neighbouring actions are alike."""
        return len(self.action_parts) == 1 and self.action_parts[0].numeric

    @property
    def action_edges(self) -> dict[str, tuple[float, ...]]:
        """The bin edges of each binned action column."""
        return {part.name: part.edges for part in self.action_parts if part.edges is not None}

    def describe(self, column_index: int, value: float) -> str:
        """One cell of a state in the user's words, such as "segment = retail"."""
        feature = self.features[column_index]
        return f"{feature.name} = {feature.show(float(value))}"
