"""Settings that say how to read the logs."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from lowtail.config.section import CommaSeparated, Names, Section


class IngestSettings(Section):
    """Column roles, and what the logs leave unsaid."""

    episode: str | None = Field(default=None, description="Column that names the episode.")
    step: str | None = Field(default=None, description="Column that orders an episode's rows.")
    state: Names | None = Field(default=None, description="State columns: names or globs.")
    next_state: Names | None = Field(
        default=None, description="Next-state columns: names or globs."
    )
    action: Names | None = Field(
        default=None, description="Action column, or several for a joint action."
    )
    reward: str | None = Field(default=None, description="Reward column, or a SQL expression.")
    cost: str | None = Field(
        default=None, description="Cost column or expression, in place of a reward."
    )
    terminated: str | None = Field(default=None, description="Column that flags a real end.")
    truncated: str | None = Field(default=None, description="Column that flags a cut-off.")
    propensity: str | None = Field(
        default=None, description="Column of the logged action's probability."
    )
    allowed: str | None = Field(default=None, description="Column that lists the allowed actions.")
    group: str | None = Field(default=None, description="Column whose episodes stay in one fold.")
    ends: Literal["terminated", "cut-off"] | None = Field(
        default=None,
        description="What an episode's last row means where the logs have no end flag.",
    )
    horizon: PositiveInt | Literal["inf"] | None = Field(
        default=None, description="Steps to plan for, or inf. The default is the longest episode."
    )
    gamma: float = Field(default=1.0, gt=0, le=1, description="Discount for each step.")
    ignore: Names = Field(
        default=(), description="Columns to leave out of the state: names or globs."
    )
    categorical: Names = Field(
        default=(),
        description="Columns whose values are labels, even where they look like numbers.",
    )
    compare: Names = Field(
        default=(), description="Columns that hold the actions of your own policies."
    )
    history: int = Field(default=0, ge=0, le=100, description="Earlier rows to add to each state.")
    action_bins: int | None = Field(
        default=None,
        ge=2,
        le=256,
        description="Bins for a numeric action that has more values than this.",
    )
    action_edges: Annotated[tuple[float, ...], CommaSeparated] | None = Field(
        default=None, description="Edges between the bins of a numeric action."
    )
    encoding: str = Field(
        default="utf-8", description="Encoding of text files, such as cp1252 or utf-16."
    )
    decimal: Literal["point", "comma"] | None = Field(
        default=None, description="The decimal mark, where numbers such as 1,234 leave it open."
    )
    sheet: str | None = Field(
        default=None, description="Sheet to read from a workbook that has several."
    )
