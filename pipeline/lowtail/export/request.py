"""The graph's inputs: raw columns in, the encoded state out, and bad requests refused."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from lowtail.core.schema import Feature, Schema
from lowtail.core.transitions import UNSEEN
from lowtail.export.graph import Graph, Value, tensor
from lowtail.export.pieces import MAX, Pieces, look_up, within
from lowtail.ingest.cells import MISSING

STEP, REWARD_SO_FAR, ALLOWED, NUMBERS = "step", "reward_so_far", "allowed", "numbers"
MOST_SEPARATE = 12
"""An input costs about a microsecond, so more numeric columns than this travel as one matrix."""


@dataclass(frozen=True)
class Port:
    """An input that holds part of the state: one column, or a matrix of all the numeric ones."""

    name: str
    features: dict[int, str]  # with the name that each goes by

    def columns(self, schema: Schema) -> list[dict[str, Any]]:
        return [
            {"name": name, **schema.features[index].model_dump(include={"kind", "categories"})}
            for index, name in self.features.items()
        ]


def ports_of(schema: Schema, outputs: Sequence[str]) -> list[Port]:
    """A column keeps its name, after "state." if the graph has another use for that."""
    reserved, names = {STEP, REWARD_SO_FAR, ALLOWED, NUMBERS, "", *outputs}, dict[int, str]()
    taken = reserved | {feature.name for feature in schema.features}
    for index, feature in enumerate(schema.features):
        names[index] = feature.name
        while feature.name in reserved and names[index] in taken:
            names[index] = f"state.{names[index]}"
    numeric = {i: name for i, name in names.items() if schema.features[i].kind != "text"}
    packed = numeric if len(numeric) > MOST_SEPARATE else {}
    separate = [Port(name, {i: name}) for i, name in names.items() if i not in packed]
    return [Port(NUMBERS, packed), *separate] if packed else separate


@dataclass(frozen=True)
class Request:
    """A batch of rows, in the graph."""

    table: Value  # [n, F + 2] float64: the encoded state, the step and the reward so far
    places: dict[int, int]  # each feature's column of `table`
    steps: Value  # [n] int64, known to be good. With no horizon, all 0.
    true_steps: Value  # [n, 1] float64
    earned: Value  # [n, 1] float64, in the user's sign
    allowed: Value  # [n, A], optional


def read_request(graph: Graph, schema: Schema, ports: list[Port], horizon: int | None) -> Request:
    parts = [_read(graph, port, schema.features[min(port.features)]) for port in ports]
    steps, earned = graph.input(STEP, np.int64, 1), graph.input(REWARD_SO_FAR, np.float64, 1)
    allowed = graph.input(ALLOWED, np.bool_, len(schema.combinations), optional=True)
    true_steps = steps.cast(np.float64)
    columns = [*parts, true_steps, earned]
    table = columns[0].concat(*columns[1:])
    places = {feature: i for i, feature in enumerate(i for port in ports for i in port.features)}
    numeric = [places[i] for i, feature in enumerate(schema.features) if feature.kind != "text"]
    checked = _checked(table, len(places), numeric, horizon)
    return Request(table, places, checked, true_steps, earned, allowed)


def _read(graph: Graph, port: Port, feature: Feature) -> Value:
    if feature.kind != "text":
        return graph.input(port.name, np.float64, len(port.features))
    codes = _codes(feature.categories or ())
    return graph.input(port.name, np.object_, 1).op(
        "LabelEncoder",
        gives=np.float64,
        keys_strings=list(codes),
        values_tensor=tensor(list(codes.values()), np.float64),
        default_tensor=tensor([UNSEEN], np.float64),
    )


def _codes(labels: Sequence[str]) -> dict[str, float]:
    """Each label in both Unicode forms, and every spelling of an empty cell."""
    cases = (product(*(sorted({c, c.upper()}) for c in marker)) for marker in MISSING)
    decomposed = {unicodedata.normalize("NFD", label): i for i, label in enumerate(labels)}
    empty = {"".join(letters): np.nan for spellings in cases for letters in spellings}
    return decomposed | {label: i for i, label in enumerate(labels)} | empty


def _checked(table: Value, width: int, numeric: list[int], horizon: int | None) -> Value:
    """The steps, by way of nodes that fail on a bad request. Every decision depends on them.

    ONNX cannot raise an error, but an index out of bounds is one, and it quotes the node's name.
    So each fault gets an index past the last step, and a node whose table ends just before it.
    """
    count, largest = horizon or 1, sys.float_info.max
    span = f"from 0 to {horizon - 1}" if horizon else "from 0"
    refusals = [
        "A state column is infinite. Pass NaN for a value that was not measured.",
        "reward_so_far is empty or infinite.",
        f"step must be a whole number {span}.",
    ]
    faults = [within(column, -largest, largest, (0, count), True) for column in numeric]
    faults.append(within(width + 1, -largest, largest, (0, count + 1), False))
    faults.append(within(width, 0, (horizon or 2**53) - 1, (0, count + 2), False))
    step = Pieces(width, range(count - 1), [(0, each) for each in range(count)], (0, 0))
    index = look_up(table, [step, *faults], 1, MAX).cast(np.int64).reshape(-1)
    for extra, refusal in reversed(list(enumerate(refusals))):
        index = index.pick(np.arange(count + extra), refusal)
    return index


def by_category(column: int, leaves: Sequence[Any], unseen: Any, empty: Any) -> Pieces:
    """A leaf for each category's code. Any other number, as a flag may hold, is a new category."""
    codes = np.arange(len(leaves), dtype=float)
    edges = np.column_stack([np.nextafter(codes, -np.inf), codes]).ravel()
    edges[0] = -sys.float_info.min  # a processor may be told to read anything nearer as zero
    between = [each for leaf in leaves for each in (unseen, leaf)]
    return Pieces(column, edges.tolist(), [*between, unseen], empty)
