"""Symbolic tensors that record their operations as ONNX nodes.

This module is also an array namespace (`xp`) with a subset of the numpy API. Code written for numpy
or torch builds its own graph when it is called with this module and a `Value`.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import lazy_loader
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import onnx
else:
    onnx = lazy_loader.load("onnx")  # Slow to import, and only building a graph needs it.


@dataclass
class Graph:
    """Nodes in topological order. Constants are numpy arrays, which graphs share without a copy.

    Attributes:
        name: The prefix of its tensor names, which keeps them unique when graphs are merged.
        float_tensors: Names of the MatMul inputs that must not be quantized.
    """

    name: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    float_tensors: set[str] = field(default_factory=set)

    @classmethod
    def from_proto(cls, proto: onnx.GraphProto) -> Graph:
        constants = {
            tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.initializer
        }
        # The nodes are copied, because a reference to one would keep all of `proto` in memory.
        return cls(proto.name, [copy.deepcopy(node) for node in proto.node], constants)

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.add_multi_output_node(1, op_type, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, output_count: int, op_type: str, *inputs: Any, **attributes: Any
    ) -> list[Value]:
        outputs = [
            f"{self.name}/{op_type} {len(self.nodes)}.{index}" for index in range(output_count)
        ]
        names = [self.convert_operand(operand).name for operand in inputs]
        self.nodes.append(onnx.helper.make_node(op_type, names, outputs, **attributes))
        return [Value(self, output) for output in outputs]

    def convert_operand(self, operand: Any) -> Value:
        """Return `operand` as a `Value`, adding a constant if it is not one.

        A list (indices or axes) becomes int64, an integer array keeps its dtype, and anything else
        becomes float32.
        """
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, list):
            operand = np.array(operand, np.int64)
        elif not (isinstance(operand, np.ndarray) and operand.dtype.kind in "iu"):
            operand = np.asarray(operand, np.float32)
        name = f"{self.name}/constant {len(self.constants)}"
        self.constants[name] = operand
        return Value(self, name)

    def name_output(self, value: Value, name: str) -> None:
        self.nodes.append(onnx.helper.make_node("Identity", [value.name], [name]))

    def write_into(self, proto: onnx.GraphProto) -> None:
        proto.name = self.name
        proto.node.extend(self.nodes)
        proto.initializer.extend(
            self.iter_initializers({value_info.name for value_info in proto.input})
        )

    def iter_initializers(self, excluded: Collection[str] = ()) -> Iterator[onnx.TensorProto]:
        """Yield the constants that a node uses, except those named in `excluded`."""
        used_names = {name for node in self.nodes for name in node.input}
        for name, array in self.constants.items():
            if name in used_names and name not in excluded:
                yield onnx.numpy_helper.from_array(array, name)


@dataclass(frozen=True)
class Value:
    """A symbolic tensor. Each operation on it appends a node to `graph`."""

    graph: Graph
    name: str
    __array_ufunc__ = None  # Makes numpy defer `array * value` to `__rmul__`.

    def apply(self, op_type: str, *operands: Any, **attributes: Any) -> Value:
        """Append the ONNX operator `op_type`, with this tensor as its first input."""
        return self.graph.add_node(op_type, self, *operands, **attributes)

    def _apply_reduction(
        self, op_type: str, *, axis: int | tuple[int, ...], keepdims: bool = False
    ) -> Value:
        return self.apply(op_type, np.array(axis, np.int64, ndmin=1), keepdims=int(keepdims))

    __add__ = __radd__ = partialmethod(apply, "Add")
    __mul__ = __rmul__ = partialmethod(apply, "Mul")
    __sub__ = partialmethod(apply, "Sub")
    __truediv__ = partialmethod(apply, "Div")
    __lt__ = partialmethod(apply, "Less")
    __pow__ = partialmethod(apply, "Pow")
    __matmul__ = partialmethod(apply, "MatMul")
    sum = partialmethod(_apply_reduction, "ReduceSum")
    mean = partialmethod(_apply_reduction, "ReduceMean")

    def __rsub__(self, other: Any) -> Value:
        return self.graph.add_node("Sub", other, self)

    def __rtruediv__(self, other: Any) -> Value:
        return self.graph.add_node("Div", other, self)

    def clip(self, *, min: float) -> Value:
        return self.apply("Max", min)

    def reshape(self, *shape: int) -> Value:
        return self.apply("Reshape", list(shape))

    def transpose(self, *axes: int) -> Value:
        return self.apply("Transpose", perm=axes)

    def __getitem__(self, ranges: tuple[slice, ...]) -> Value:
        starts = [axis_range.start or 0 for axis_range in ranges]
        stops = [axis_range.stop or sys.maxsize for axis_range in ranges]
        return self.apply("Slice", starts, stops, list(range(len(ranges))))

    def to_float(self) -> Value:
        return self.apply("Cast", to=onnx.TensorProto.FLOAT)


def exp(x: Value) -> Value:
    return x.apply("Exp")


def log(x: Value) -> Value:
    return x.apply("Log")


def take(x: Value, indices: NDArray[Any], *, axis: int) -> Value:
    return x.apply("Gather", indices.astype(np.int64), axis=axis)


def abs(x: Value) -> Value:
    return x.apply("Abs")


def rint(x: Value) -> Value:
    return x.apply("Round")


def sqrt(x: Value) -> Value:
    return x.apply("Sqrt")


def amax(x: Value, **options: Any) -> Value:
    return x._apply_reduction("ReduceMax", **options)


def amin(x: Value, **options: Any) -> Value:
    return x._apply_reduction("ReduceMin", **options)


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    return condition.apply("Where", if_true, if_false)


def concatenate(operands: Sequence[Any], *, axis: int) -> Value:
    graph = next(operand.graph for operand in operands if isinstance(operand, Value))
    return graph.add_node("Concat", *operands, axis=axis)


linalg = SimpleNamespace(norm=lambda x, **options: x._apply_reduction("ReduceL2", **options))
