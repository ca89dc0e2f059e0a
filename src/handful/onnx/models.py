"""Conversion of a backbone's `Graph` to an ONNX model, for serialization or for calibration."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper

from handful.data.images.decode import Pixels
from handful.data.images.preprocessing import Preprocessing
from handful.onnx.recorder import Graph
from handful.onnx.session import OPSET, open_session

# A backbone's graph maps the uint8 pixels of one image to its features.
INPUT_NAME = "pixels"
OUTPUT_NAME = "features"


def serialize_graph(
    graph: Graph,
    preprocessing: Preprocessing,
    feature_shape: Sequence[int],
    metadata: Mapping[str, str],
) -> bytes:
    """Return `graph` as a serialized ONNX model. The input height is dynamic if it is tiled."""
    height = "height" if preprocessing.tile_aspect else preprocessing.size
    model = _create_empty_model(height, *preprocessing.shape[1:])
    shape = (1, *feature_shape)
    model.graph.output.append(helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, shape))
    model.graph.name = graph.name
    model.graph.node.extend(graph.nodes)
    helper.set_model_props(model, dict(metadata))
    # Protobuf merges concatenated messages when it parses them. Serializing a single message
    # would hold three more copies of the weights in memory.
    content = io.BytesIO()
    content.write(model.SerializeToString())
    for tensor in graph.iter_initializers():
        content.write(onnx.ModelProto(graph={"initializer": [tensor]}).SerializeToString())
    return content.getvalue()


def find_weight_matmuls(graph: Graph) -> list[onnx.NodeProto]:
    """Return the quantizable MatMul nodes: those whose second operand is a constant matrix."""
    matrices = {name for name, array in graph.constants.items() if array.ndim == 2}
    nodes = [node for node in graph.nodes if node.op_type == "MatMul" and node.input[1] in matrices]
    return [node for node in nodes if node.input[0] not in graph.float_tensors]


def run_graph(graph: Graph, images: Pixels, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Run `graph` on each image, and yield the tensors in `names`.

    The weight matrices are fed as inputs, because initializers would be copied four times.
    """
    model = _create_empty_model(*images[0].shape)
    matrices = {
        node.input[1]: graph.constants[node.input[1]] for node in find_weight_matmuls(graph)
    }
    for name, matrix in matrices.items():
        value_info = helper.make_tensor_value_info(name, TensorProto.FLOAT, matrix.shape)
        model.graph.input.append(value_info)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    graph.write_into(model.graph)
    session = open_session(model.SerializeToString(), use_arena=False)
    for image in images:
        yield dict(
            zip(names, session.run(names, {INPUT_NAME: image[None], **matrices}), strict=True)
        )


def _create_empty_model(*pixel_shape: int | str) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    model = onnx.ModelProto(ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets)
    shape = (1, *pixel_shape)
    model.graph.input.append(helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, shape))
    return model
