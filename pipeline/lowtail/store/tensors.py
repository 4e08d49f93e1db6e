"""Dataclasses of tensors as safetensors files. Opening one runs no code from it.

The tensors are named by their path of field names. Everything else is JSON in the file's header,
and the type that the reader asks for says how to put them together.
"""

from __future__ import annotations

import json
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save

Stored = TypeVar("Stored")


def write_tensors(path: Path, record: object) -> None:
    tensors: dict[str, torch.Tensor] = {}
    header = json.dumps(_flatten(record, "", tensors))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(save(tensors, {"lowtail": header}))


def read_tensors(path: Path, kind: type[Stored]) -> Stored:
    with safe_open(path, "pt") as file:
        return _build(kind, json.loads(file.metadata()["lowtail"]), file)


def _stored_fields(record: Any) -> list[Field[Any]]:
    return [field for field in fields(record) if field.metadata.get("stored", True)]


def _flatten(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        tensors[name] = torch.as_tensor(value).clone(memory_format=torch.contiguous_format)
        return name
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in _stored_fields(value)}
    if isinstance(value, dict):
        return {key: _flatten(item, f"{name}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_flatten(item, f"{name}/{i}", tensors) for i, item in enumerate(value)]
    return value


def _build(kind: Any, value: Any, file: Any) -> Any:
    if kind in (torch.Tensor, np.ndarray):
        tensor = file.get_tensor(value).clone()  # a copy outlives a rerun that replaces the file
        return tensor if kind is torch.Tensor else tensor.numpy()
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{key: _build(hints[key], item, file) for key, item in value.items()})
    if get_origin(kind) is dict:
        return {key: _build(get_args(kind)[1], item, file) for key, item in value.items()}
    if get_origin(kind) in (list, tuple):
        return get_origin(kind)(_build(get_args(kind)[0], item, file) for item in value)
    return value
