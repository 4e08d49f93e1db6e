"""The settings of online exploration."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, PositiveInt

from lowtail.config.section import Section
from lowtail.config.settings import Settings


class ExploreSettings(Section):
    """Collecting episodes in a simulator."""

    episodes: PositiveInt = Field(
        default=10_000, description="Episodes to play in all. Raise it to go on."
    )
    batch: PositiveInt | None = Field(
        default=None, description="Exploring episodes a round. By default, about 60 rounds' worth."
    )
    bonus: float = Field(
        default=1.0, ge=0, description="Strength of the optimism, in ranges of the return."
    )
    target: float | None = Field(
        default=None, description="Stop once a policy's trial shows at least this CVaR."
    )
    horizon: PositiveInt | Literal["inf"] | None = Field(
        default=None,
        description="Steps to plan for, or inf. By default the time limit, or the longest episode.",
    )


class OnlineSettings(ExploreSettings, Settings):
    """Those, with the settings of the fit and the planner that exploration reuses."""


REUSED = ("tau", "gamma", "seed", "env_options", "alpha", "budgets", "device")
