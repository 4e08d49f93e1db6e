"""Between the user's raw values and the policy's arrays, at serving time.

Numeric arrays take a path that never imports polars; everything else is read as logs are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lowtail.core.schema import Feature, Schema
from lowtail.core.transitions import UNSEEN, Array
from lowtail.errors import InputError
from lowtail.ingest.names import listed

if TYPE_CHECKING:
    import polars as pl


def encode_states(schema: Schema, observations: object) -> Array:
    """[n, F] float64, from a frame, a dict, a list of dicts, or an array in the features' order.

    With a history the observations must hold the earlier values too; see `encode_with_history`.
    """
    return _encode(schema.features, observations)


class PastStep(NamedTuple):
    """One earlier step of a live episode, in the user's own values and sign."""

    observation: object
    action: object
    reward: float


def encode_with_history(schema: Schema, observation: object, past: Sequence[PastStep]) -> Array:
    """[1, F], from one observation and the steps before it, oldest first."""
    present = schema.present_features
    pieces = [_encode(present, observation)]
    for seen, action, reward in list(past)[::-1][: schema.history]:
        pieces += [
            _encode(present, seen),
            np.array([[encode_actions(schema, [action])[0], reward]]),
        ]
    if any(len(piece) != 1 for piece in pieces):
        raise InputError("A live episode takes one observation at a time.")
    known = np.hstack(pieces)
    return np.pad(known, ((0, 0), (0, len(schema.features) - known.size)), constant_values=np.nan)


def _encode(features: Sequence[Feature], observations: Any) -> Array:
    if hasattr(observations, "iloc") and observations.ndim == 1 and len(features) > 1:
        observations = [observations.to_dict()]  # one row of a pandas frame
    if not _is_table(observations):
        array = _as_rows(features, observations)
        if array.dtype.kind in "biuf" and all(f.kind != "text" for f in features):
            return _encode_numbers(features, array)
        observations = {f.name: list(cells) for f, cells in zip(features, array.T, strict=True)}
    elif isinstance(observations, Mapping) and _is_one_row(features, observations):
        observations = [observations]
    from lowtail.ingest.features import encode_table
    from lowtail.ingest.sources import in_memory

    return encode_table(in_memory(observations, "the observations"), features)


def _is_table(observations: Any) -> bool:
    if isinstance(observations, list | tuple):
        return bool(observations) and isinstance(observations[0], Mapping)
    if hasattr(observations, "dtype"):  # an array, a tensor or a series
        return False
    interfaces = ("__arrow_c_stream__", "collect", "columns")
    return isinstance(observations, Mapping) or any(hasattr(observations, i) for i in interfaces)


def _is_one_row(features: Sequence[Feature], values: Mapping[str, Any]) -> bool:
    """Whether a dict holds one value for each column, and not one list of values."""

    def depth(value: Any) -> int:
        if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
            return 0
        return getattr(value, "ndim", None) or 1 + (depth(value[0]) if len(value) else 0)

    for feature in (feature for feature in features if feature.column in values):
        in_list = isinstance(feature.path[0], int) if feature.path else feature.member is not None
        return depth(values[feature.column]) <= in_list
    return any(depth(value) == 0 for value in values.values())


def _as_rows(features: Sequence[Feature], observations: Any) -> Array:
    """[n, F]. A flat array is one row, or a batch if the state has one column."""
    try:
        array = np.asarray(observations)
        array = np.asarray(observations, object) if array.dtype.kind in "US" else array
    except ValueError as error:
        raise InputError("The observations are rows of different lengths.") from error
    width = len(features)
    if array.ndim < 2 and (width == 1 or array.size in (0, width)):
        return array.reshape(-1, width)
    if array.ndim >= 2 and np.prod(array.shape[1:]) == width:
        return array.reshape(len(array), width)
    raise InputError(
        f"The observations have shape {array.shape}, but each row needs {width} values: "
        f"{listed(feature.name for feature in features)}."
    )


def _encode_numbers(features: Sequence[Feature], array: Array) -> Array:
    states = array.astype(np.float64, order="C")
    if np.isinf(states).any():
        row, column = np.argwhere(np.isinf(states))[0]
        raise InputError(
            f"the observations, row {row + 1}, column '{features[column].name}': the value is "
            "infinite. Pass NaN for a value that was not measured."
        )
    for flags in (states[:, i] for i, feature in enumerate(features) if feature.kind == "flag"):
        flags[(flags != 0) & (flags != 1) & ~np.isnan(flags)] = UNSEEN
    return states


def decode_states(schema: Schema, states: Array) -> pl.DataFrame:
    """The raw values, one column a feature. A list column also comes back whole."""
    import polars as pl

    from lowtail.ingest.features import decode_feature

    pairs = zip(schema.features, np.asarray(states, float).T, strict=True)
    frame = pl.DataFrame([decode_feature(f, pl.Series(f.name, codes)) for f, codes in pairs])
    vectors: dict[str, list[pl.Series]] = {}
    for feature in schema.features:
        if len(feature.path) == 1 and isinstance(feature.path[0], int):
            vectors.setdefault(feature.column, []).append(frame[feature.name])
    return frame.with_columns(pl.concat_list(cells).alias(name) for name, cells in vectors.items())


def encode_actions(schema: Schema, labels: Any) -> Array:
    """[n] int64. A joint action is a row of labels, or a frame with the action columns."""
    from lowtail.ingest.actions import require_actions
    from lowtail.ingest.parts import PartReader
    from lowtail.ingest.sources import in_memory

    names = schema.action_columns
    if not _is_table(labels):
        array = np.asarray(labels, None if hasattr(labels, "dtype") else object)
        if array.ndim > 2 or array.size % len(names) or array.shape[1:] not in ((), (len(names),)):
            raise InputError(f"Each action needs one label for each of: {listed(names)}.")
        labels = dict(zip(names, array.reshape(-1, len(names)).T, strict=True))
    table = in_memory(labels, "the actions")
    reader = PartReader(table)
    return require_actions(table, schema, [reader.read(p) for p in schema.action_parts]).copy()


def decode_actions(schema: Schema, indices: Array) -> Array:
    """The user's labels: [n], or [n, columns] for a joint action."""
    kinds = {(type(part.labels[0]) if not part.numeric else float) for part in schema.action_parts}
    return np.array(schema.action_labels, dtype=None if len(kinds) == 1 else object)[indices]


def mask_columns(schema: Schema, mask: Array) -> Array:
    """A mask's columns for the logged actions. Actions 0, 1, ... may have been logged in part."""
    labels, width = schema.action_labels, mask.shape[-1]
    if width == len(labels):
        return mask
    if all(type(label) is int and 0 <= label < width for label in labels):
        return mask[..., np.array(labels)]
    raise InputError(
        f"A mask of allowed actions has {width} entries, but needs one for each of: "
        f"{listed(schema.action_names)}. Give that many, or list the allowed labels."
    )


def encode_allowed(schema: Schema, allowed: Any, n: int) -> Array:
    """[n, A] bool, from a boolean mask or lists of labels: one for all rows, or one a row."""
    if allowed is None:
        return np.ones((n, len(schema.combinations)), bool)
    if isinstance(allowed, np.ndarray) and allowed.dtype == bool and allowed.ndim in (1, 2):
        mask = mask_columns(schema, np.atleast_2d(allowed))
    else:
        from lowtail.ingest.allowed import read_allowed
        from lowtail.ingest.sources import in_memory

        table = in_memory({"allowed": _allowed_rows(schema, allowed)}, "the allowed actions")
        mask = read_allowed(table, schema, table["allowed"])
    if len(mask) not in (1, n):
        raise InputError(f"There are {n} observations, but allowed actions for {len(mask)}.")
    if len(none := np.flatnonzero(~mask.any(axis=1))):
        raise InputError(f"Row {none[0] + 1} allows no action. Allow at least one.")
    return np.broadcast_to(mask, (n, mask.shape[1])).copy()


def _allowed_rows(schema: Schema, allowed: Any) -> list[Any]:
    """One list a row, with each joint action written as its name."""

    def is_list(value: Any) -> bool:
        return hasattr(value, "__len__") and not isinstance(value, str)

    def plain(item: Any) -> Any:
        return " + ".join(map(str, item)) if is_list(item) else np.asarray(item).item()

    items = list(allowed) if is_list(allowed) else [allowed]
    joint = len(schema.action_parts) > 1
    nested = [item for item in items if is_list(item)]
    if joint and all(isinstance(item, tuple) and not is_list(item[0]) for item in nested):
        nested = []
    return [
        row if row is None else [plain(item) for item in row]
        for row in (items if nested else [items])
    ]
