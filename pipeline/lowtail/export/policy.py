"""The whole graph: a request in, a decision out."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto

from lowtail.core.schema import ActionPart, Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.export import block, smooth
from lowtail.export.budgets import Budgets, budgets_of
from lowtail.export.graph import Graph, Value
from lowtail.export.pieces import look_up
from lowtail.export.request import Port, Request, by_category, ports_of, read_request
from lowtail.export.seeing import see
from lowtail.export.support import usable_actions
from lowtail.export.tables import Tables
from lowtail.planning.policy import Ensemble

MOST_MEGABYTES = 1000
"""The limit on the tables. A file cannot pass 2 GB, and loading one takes twice its size."""

ROLES = "action", "runner_up"
TYPE_NAMES = {"O": "string", "f": "double", "i": "long", "b": "boolean"}

USABLE = 1e19
"""Actions are ranked by one key. Scores lie below this, and fallbacks above it, the usual first."""


def build(ensemble: Ensemble, schema: Schema, facts: dict[str, Any]) -> ModelProto:
    """The model. Its metadata describes its inputs and outputs, and holds `facts`."""
    members = [Tables(member, ensemble.threshold) for member in ensemble.members]
    maps, plan = [each.phi for each in members], members[0].plan
    family = block if all(phi.hypothesis.family == "block" for phi in maps) else smooth
    _refuse_size(family.table_size(members), members)
    graph, suffixes = Graph(), _suffixes(schema)
    outputs = [role + suffix for role in ROLES for suffix in suffixes]
    ports = ports_of(schema, [*outputs, "shortfall", "supported"])
    request = read_request(graph, schema, ports, plan.objective.horizon)
    sight = see(request, [phi.representation for phi in maps], plan.objective.horizon)
    budgets = budgets_of(request, members, schema.sign)
    scores, shortfalls = family.action_values(request, sight, budgets.positions, members)
    usable, practice = usable_actions(sight, maps)

    fallback = graph.lift(2 * len(maps) * USABLE, np.float32).op("Div", practice)
    keys = usable.where(scores, fallback)
    keys = graph.if_given(request.allowed, partial(_masked, keys), keys)
    ranked, supported = _ranked(keys, len(schema.combinations))
    second = supported.where(ranked, len(schema.combinations)).columns(1)
    _name_actions(ranked.columns(0), second, schema, suffixes)
    graph.output("shortfall", _shortfall(shortfalls, ranked, supported, budgets, members))
    graph.output("supported", _unless_novel(supported.columns(0), request, schema, members))
    described = facts | _interface(schema, ports, suffixes)
    return graph.finish({key: json.dumps(value) for key, value in described.items()})


def _refuse_size(numbers: int, members: Sequence[Tables]) -> None:
    if (megabytes := 4e-6 * numbers) > MOST_MEGABYTES:
        steps, cells, actions, budgets = np.max([each.shape for each in members], 0)
        raise InputError(
            f"The ONNX file would take {megabytes:,.0f} MB, and the limit is {MOST_MEGABYTES:,}: "
            f"it holds values for {steps:,} steps, {cells:,} cells of states, {actions} actions "
            f"and {budgets} budgets. Run again with fewer --budgets, a shorter --horizon, or "
            "--gamma below 1 and --horizon inf; or serve the run with lowtail.load_policy."
        )


def _masked(keys: Value, allowed: Value) -> Value:
    blocked = allowed.reduce("Max", 1).op("Not").cast(np.int64)
    checked = blocked.pick(np.zeros(1, np.float32), "A row allows no action. Allow at least one.")
    return allowed.where(keys + checked, np.inf)


def _ranked(keys: Value, actions: int) -> tuple[Value, Value]:
    """The best two actions, and whether each is supported: [n, 2]."""
    keys = keys.concat(keys + np.inf) if actions == 1 else keys
    inputs = [keys, keys.graph.lift([2], np.int64)]
    least, ranked = keys.graph.node("TopK", inputs, np.float32, np.int64, largest=0)
    return ranked, least.op("Less", USABLE, gives=np.bool_)


def _suffixes(schema: Schema) -> list[str]:
    """A joint action has an output for each of its columns."""
    return [f".{name}" for name in schema.action_columns] if len(schema.action_parts) > 1 else [""]


def _name_actions(best: Value, second: Value, schema: Schema, suffixes: list[str]) -> None:
    parts = zip(schema.action_parts, np.transpose(schema.combinations), suffixes, strict=True)
    columns = {suffix: _labels(part)[indices] for part, indices, suffix in parts}
    for suffix, labels in columns.items():
        best.graph.output(f"action{suffix}", best.pick(labels))
    for suffix, labels in columns.items():
        nothing = "" if labels.dtype == object else np.nan
        best.graph.output(f"runner_up{suffix}", second.pick(np.append(labels, nothing)))


def _labels(part: ActionPart) -> Array:
    return np.array(part.labels, object if isinstance(part.labels[0], str) else None)


def _shortfall(
    shortfalls: Value, ranked: Value, usable: Value, budgets: Budgets, members: Sequence[Tables]
) -> Value:
    """The members' mean for the chosen action, in the first step's money."""
    if members[0].plan.rule.neutral:
        return usable.columns(0).cast(np.float32) * np.nan
    shortfalls = shortfalls.concat(shortfalls) if members[0].shape[2] == 1 else shortfalls
    chosen, share = shortfalls.op("GatherElements", ranked, axis=1), 1 / len(members)
    spacing = [[each.grids[0].step] * 2 for each in members]
    mean = budgets.surplus.op("Gemm", spacing, chosen, alpha=share, beta=share).op("Relu")
    mean = mean if budgets.discounts is None else mean * budgets.discounts
    return usable.where(mean, np.nan).columns(0)


def _unless_novel(
    supported: Value, request: Request, schema: Schema, members: Sequence[Tables]
) -> Value:
    """A new category also clears the flag where it is in a column that some member left out."""
    read = ({column.index for column in m.phi.representation.inputs.columns} for m in members)
    by_all, known, novel = set.intersection(*read), (0, 0.0), (0, 1.0)
    checks = [
        by_category(request.places[index], [known] * count, novel, known)
        for index, count in enumerate(schema.category_counts)
        if count and index not in by_all
    ]
    if not checks:
        return supported
    familiar = look_up(request.table, checks, 1).reshape(-1).op("Equal", 0, gives=np.bool_)
    return supported.op("And", familiar)


def _interface(schema: Schema, ports: list[Port], suffixes: list[str]) -> dict[str, Any]:
    """The columns of each input, the type of each output, and the actions in a mask's order."""
    inputs = {port.name: port.columns(schema) for port in ports}
    types = [TYPE_NAMES[_labels(part).dtype.kind] for part in schema.action_parts]
    outputs = {role + s: kind for role in ROLES for s, kind in zip(suffixes, types, strict=True)}
    outputs |= {"shortfall": "double", "supported": "boolean"}
    return {"inputs": inputs, "outputs": outputs, "actions": schema.action_labels}
