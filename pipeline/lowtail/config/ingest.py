"""Settings that say how to read the logs."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, PositiveInt

from lowtail.config.section import Names, Section


class IngestSettings(Section):
    """Column roles, and what the logs leave unsaid."""

    episode: str | None = Field(None, description="Column that names the episode.")
    step: str | None = Field(None, description="Column that orders an episode's rows.")
    state: Names | None = Field(None, description="State columns: names or globs.")
    next_state: Names | None = Field(None, description="Next-state columns: names or globs.")
    action: Names | None = Field(None, description="Action column, or several for a joint action.")
    reward: str | None = Field(None, description="Reward column, or a SQL expression.")
    cost: str | None = Field(None, description="Cost column or expression, in place of a reward.")
    terminated: str | None = Field(None, description="Column that flags a real end.")
    truncated: str | None = Field(None, description="Column that flags a cut-off.")
    propensity: str | None = Field(None, description="Column of the logged action's probability.")
    allowed: str | None = Field(None, description="Column that lists the allowed actions.")
    group: str | None = Field(None, description="Column whose episodes stay in one fold.")
    ends: Literal["terminated", "cut-off"] | None = Field(
        None, description="What an episode's last row means where the logs have no end flag."
    )
    horizon: PositiveInt | Literal["inf"] | None = Field(
        None, description="Steps to plan for, or inf. The default is the longest episode."
    )
    gamma: float = Field(1.0, gt=0, le=1, description="Discount for each step.")
