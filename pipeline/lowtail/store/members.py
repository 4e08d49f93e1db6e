"""Where a run folder keeps its models and plans."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from lowtail.errors import InputError
from lowtail.model.fitted import FittedModel
from lowtail.model.representation import SuppliedFeatures
from lowtail.planning.threshold import Plans
from lowtail.store.tensors import read_tensors, write_tensors

MODEL, PLAN, UNPENALISED = "model", "plan", "baselines/unpenalised"


def write_members(folder: Path, members: list[FittedModel] | list[Plans]) -> None:
    for index, member in enumerate(members):
        write_tensors(folder / f"member-{index}.safetensors", member)


def read_models(run: Path, supplied: SuppliedFeatures | None) -> list[FittedModel]:
    """The models. Those of a linear MDP need its φ again, since no code is ever stored."""
    models = [read_tensors(file, FittedModel) for file in _files(run / MODEL)]
    if models[0].feature_map.hypothesis.family != "linear":
        return models
    if supplied is None:
        raise InputError(
            f"{run} was fitted on a φ of your own, which is not stored. "
            "Give it again: --phi module:function, or phi= in Python."
        )
    return [replace(m, feature_map=replace(m.feature_map, supplied=supplied)) for m in models]


def read_plans(folder: Path) -> list[Plans]:
    return [read_tensors(file, Plans) for file in _files(folder)]


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("member-*.safetensors"))
