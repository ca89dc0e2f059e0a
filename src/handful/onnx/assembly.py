"""Assembles recorded nodes and serialized models into complete ONNX graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import lazy_loader
import numpy as np
from numpy.typing import DTypeLike

from handful.onnx.recorder import Graph, Value
from handful.onnx.session import OPSET

if TYPE_CHECKING:
    import onnx
else:
    onnx = lazy_loader.load("onnx")  # Slow to import, and only building a graph needs it.

type DeclaredOutput = tuple[Value, onnx.ValueInfoProto]


def get_element_type(dtype: DTypeLike) -> int:
    """Return the ONNX element type of a numpy dtype. `object` stands for strings."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare_tensor(
    name: str, dtype: DTypeLike = np.float32, shape: Sequence[int | str] | None = None
) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, get_element_type(dtype), shape)


def inline_model(model: bytes, inputs: Mapping[str, Value], output_name: str) -> Value:
    """Add a serialized model's nodes to the graph of `inputs`, and return one of its outputs."""
    graph = next(iter(inputs.values())).graph
    prefix = f"{graph.name}/inlined {len(graph.nodes)}/"
    proto = onnx.compose.add_prefix_graph(onnx.load_from_string(model).graph, prefix)
    inner_graph = Graph.from_proto(proto)
    del proto  # Frees a copy of the weights.
    _make_weights_unsigned(inner_graph)
    for name, value in inputs.items():
        graph.name_output(value, prefix + name)
    graph.nodes += inner_graph.nodes
    graph.constants |= inner_graph.constants
    return Value(graph, prefix + output_name)


def _make_weights_unsigned(graph: Graph) -> None:
    """Convert int8 weights to uint8, so that their products cannot saturate on any processor.

    Processors without VNNI add pairs of unsigned-by-signed products in 16 bits. handful's own
    sessions have a setting against that, but an exported graph runs in other sessions.
    """
    for node in graph.nodes:
        if node.op_type == "MatMulInteger":
            for name in (node.input[1], node.input[3]):  # The weights and their zero points
                if graph.constants[name].dtype == np.int8:
                    graph.constants[name] = graph.constants[name].view(np.uint8) ^ np.uint8(128)


def finish_graph(
    graph: Graph, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[DeclaredOutput]
) -> onnx.GraphProto:
    proto = onnx.GraphProto(input=inputs, output=[declaration for _, declaration in outputs])
    for value, declaration in outputs:
        graph.name_output(value, declaration.name)
    graph.write_into(proto)
    return proto


def serialize_graph(graph: onnx.GraphProto, metadata: Mapping[str, str] | None = None) -> bytes:
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    ir_version = onnx.helper.find_min_ir_version_for(opsets)
    model = onnx.helper.make_model(
        graph, opset_imports=opsets, ir_version=ir_version, producer_name="handful"
    )
    onnx.helper.set_model_props(model, dict(metadata or {}))
    return bytes(model.SerializeToString())
