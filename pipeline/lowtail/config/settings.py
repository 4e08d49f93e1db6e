"""The settings of every stage after ingest, and all settings together."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ImportString, Json, NonNegativeInt, PositiveInt, ValidationError

from lowtail.config.ingest import IngestSettings
from lowtail.config.section import CommaSeparated, Section
from lowtail.errors import InputError

Function = ImportString[Callable[..., Any]]
Baseline = Literal["bc", "cql", "bcq", "qr-cql", "risk-neutral", "unpenalised", "all", "none"]


class FitSettings(Section):
    """Learning the model."""

    seed: NonNegativeInt = Field(default=0, description="Seed of every random choice.")
    model_class: Literal["block", "smooth"] | None = Field(
        default=None, description="Hypothesis class. By default held-out episodes choose."
    )
    updates: PositiveInt | None = Field(
        default=None, description="Network updates. By default they grow with the logs."
    )
    phi: Function | None = Field(
        default=None, exclude=True, description="module:function that gives a known φ."
    )
    device: str = Field(
        default="cpu",
        pattern=r"^(cpu|cuda(:\d+)?)$",
        description="Where the network and the planner run: cpu or cuda.",
    )


class PlanSettings(Section):
    """Planning, and the choice of threshold."""

    tau: float = Field(
        default=0.1, gt=0, le=1, description="Share of worst outcomes to average; 1 is the mean."
    )
    alpha: float = Field(default=0.8, ge=0, description="Strength of the pessimism.")
    penalty: Literal["deviation", "range"] = Field(
        default="deviation",
        description="Unit of the penalty: the next shortfall's deviation, or the range of returns.",
    )
    budgets: int = Field(default=128, ge=8, le=4096, description="Points on the grid of budgets.")
    min_mean: float | None = Field(
        default=None,
        description="Take the safest policy with this planned mean (for a cost: at most this).",
    )


class BaselineSettings(Section):
    """Policies to compare with."""

    baselines: Annotated[tuple[Baseline, ...], CommaSeparated] = Field(
        default=("bc", "cql", "risk-neutral", "unpenalised"),
        description="Any of bc, cql, bcq, qr-cql, risk-neutral and unpenalised; or all, or none.",
    )
    baseline_updates: PositiveInt = Field(
        default=2000, description="Gradient steps for each d3rlpy policy."
    )


class EvaluateSettings(Section):
    """Judging policies."""

    policy: Annotated[tuple[Function, ...], CommaSeparated] = Field(
        default=(), exclude=True, description="module:function of each policy of your own."
    )
    env: str | None = Field(
        default=None,
        exclude=True,
        description="A Gymnasium environment in which to play each policy too: [module:]Id-v0.",
    )
    env_options: Json[dict[str, Any]] | dict[str, Any] = Field(
        default={}, exclude=True, description='Its keywords, as JSON: {"map_name": "8x8"}.'
    )
    rollouts: int = Field(default=10_000, ge=2, description="Episodes to play for each policy.")


class Settings(EvaluateSettings, BaselineSettings, PlanSettings, FitSettings, IngestSettings):
    """Every setting. What names code is never saved, so that opening a run folder runs none."""

    engine: Literal["local", "ray"] = Field(
        default="local",
        exclude=True,
        description="Where the work runs: local, or ray (at RAY_ADDRESS, or else on this machine).",
    )

    @classmethod
    def merged(cls, *layers: Mapping[str, Any]) -> Self:
        """The later layers win. A bad key or value is an `InputError`."""
        values = {key: value for layer in layers for key, value in layer.items()}
        if values.get("horizon") == float("inf"):
            values["horizon"] = "inf"
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            if fault["type"] != "extra_forbidden":
                raise InputError(f"{key} cannot be {fault['input']!r}. {fault['msg']}.") from None
            close = get_close_matches(key, cls.model_fields, 1)
            advice = f"Did you mean {close[0]}?" if close else "See lowtail run --help."
            raise InputError(f"There is no setting {key!r}. {advice}") from None

    def of(self, section: type[Section]) -> dict[str, Any]:
        """The values of one group, as JSON holds them."""
        return self.model_dump(mode="json", include=set(section.model_fields))


SECTIONS: dict[str, type[Section]] = {
    "ingest": IngestSettings,
    "fit": FitSettings,
    "plan": PlanSettings,
    "baselines": BaselineSettings,
    "evaluate": EvaluateSettings,
}
"""Each group of settings, by the first stage that reads it."""
