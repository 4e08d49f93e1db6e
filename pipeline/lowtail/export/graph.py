"""Writing an ONNX graph as expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from lowtail.core.transitions import Array

OPSETS = {"": 21, "ai.onnx.ml": 5}
IR_VERSION = 10
_ML_OPERATORS = ("Imputer", "LabelEncoder", "TreeEnsemble")
_OWN = "lowtail/"  # keeps the graph's own names apart from the user's columns


@dataclass(frozen=True)
class Value:
    """A tensor of the graph. An operand that is a number or an array becomes a constant."""

    graph: Graph
    name: str
    dtype: Any

    def op(self, kind: str, *operands: Any, gives: Any = None, **attributes: Any) -> Value:
        """Apply an operator. Constants have this value's type, as by default has the result."""
        others = [self.graph.lift(each, self.dtype) for each in operands]
        return self.graph.node(kind, [self, *others], gives or self.dtype, **attributes)[0]

    def __add__(self, other: Any) -> Value:
        return self.op("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.op("Mul", other)

    def __matmul__(self, other: Any) -> Value:
        return self.op("MatMul", other)

    def cast(self, dtype: Any) -> Value:
        return self if dtype == self.dtype else self.op("Cast", gives=dtype, to=code_of(dtype))

    def reshape(self, *shape: int) -> Value:
        """A size of 0 keeps that axis as it is."""
        return self.op("Reshape", self.graph.lift(shape, np.int64))

    def reduce(self, kind: str, *axes: int, keep: bool = True) -> Value:
        return self.op(f"Reduce{kind}", self.graph.lift(axes, np.int64), keepdims=int(keep))

    def concat(self, *others: Value) -> Value:
        """Along the last axis."""
        return self.op("Concat", *others, axis=-1) if others else self

    def split(self, *sizes: int, axis: int = -1) -> list[Value]:
        inputs = [self, self.graph.lift(sizes, np.int64)]
        return self.graph.node("Split", inputs, *[self.dtype] * len(sizes), axis=axis)

    def columns(self, indices: Any) -> Value:
        return self.op("Gather", self.graph.lift(indices, np.int64), axis=1)

    def pick(self, table: Array, refusal: str | None = None) -> Value:
        """`table[self]`. An index past its end stops the run, with `refusal` in the error."""
        rows = self.graph.lift(table, table.dtype.type)
        return self.graph.node("Gather", [rows, self], rows.dtype, name=refusal)[0]

    def where(self, true: Value, false: Any) -> Value:
        return self.op("Where", true, self.graph.lift(false, true.dtype), gives=true.dtype)


class Graph:
    """The nodes, constants, inputs and outputs so far."""

    def __init__(self) -> None:
        self._model = ModelProto()  # constants go straight in, as some are large
        self._nodes: list[NodeProto] = []
        self._numbers = count()

    def input(self, name: str, dtype: Any, width: int, optional: bool = False) -> Value:
        kind = helper.make_tensor_type_proto(code_of(dtype), ["rows", width])
        kind = helper.make_optional_type_proto(kind) if optional else kind
        self._model.graph.input.append(helper.make_value_info(name, kind))
        return Value(self, name, dtype)

    def output(self, name: str, value: Value) -> None:
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._model.graph.output.append(_described(name, value.dtype, ["rows"]))

    def lift(self, value: Any, dtype: Any) -> Value:
        if isinstance(value, Value):
            return value
        name = self._name()
        self._model.graph.initializer.append(tensor(value, dtype, name))
        return Value(self, name, dtype)

    def node(self, kind: str, inputs: Sequence[Value], *dtypes: Any, **options: Any) -> list[Value]:
        """One result for each of `dtypes`."""
        results = [Value(self, self._name(), dtype) for dtype in dtypes]
        names = [each.name for each in inputs], [each.name for each in results]
        domain = "ai.onnx.ml" if kind in _ML_OPERATORS else None
        self._nodes.append(helper.make_node(kind, *names, domain=domain, **options))
        return results

    def if_given(self, optional: Value, then: Callable[[Value], Value], otherwise: Value) -> Value:
        """`then` of an optional input, where the request has it."""
        given, outer = optional.op("OptionalHasElement", gives=np.bool_), self._nodes
        branches = {}
        for branch, work in {
            "then_branch": lambda: then(optional.op("OptionalGetElement")),
            "else_branch": lambda: otherwise.op("Identity"),
        }.items():
            self._nodes = []
            result = _described(work().name, otherwise.dtype, None)
            branches[branch] = helper.make_graph(self._nodes, branch, [], [result])
        self._nodes = outer
        return self.node("If", [given], otherwise.dtype, **branches)[0]

    def finish(self, metadata: dict[str, str]) -> ModelProto:
        model = self._model
        model.ir_version, model.producer_name, model.graph.name = IR_VERSION, "lowtail", "policy"
        model.opset_import.extend(helper.make_opsetid(*each) for each in OPSETS.items())
        model.graph.node.extend(self._nodes)
        helper.set_model_props(model, metadata)
        return model

    def _name(self) -> str:
        return f"{_OWN}{next(self._numbers)}"


def code_of(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def tensor(value: Any, dtype: Any, name: str | None = None) -> TensorProto:
    return numpy_helper.from_array(np.asarray(value, dtype), name)


def stacked(arrays: Sequence[Any], fill: float = 0.0) -> Array:
    """One array for each member, on a new first axis, with `fill` where one is smaller."""
    arrays = [np.asarray(each) for each in arrays]
    result = np.full((len(arrays), *np.max([each.shape for each in arrays], 0)), fill, float)
    for place, each in zip(result, arrays, strict=True):
        place[tuple(map(slice, each.shape))] = each
    return result


def _described(name: str, dtype: Any, shape: list[str] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(dtype), shape)
