"""Dynamic int8 quantization of matrix products, with SmoothQuant and float32 outlier channels.

Activations have one scale per tensor, so a few outlier channels can quantize all others to zero.
This happens in one layer of DINOv2-B on any image, and in the first block of DINOv2-S and DINOv2-B
on a blank background.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.data.images.decode import Pixels
from handful.onnx.layers import Float32Array
from handful.onnx.models import OUTPUT_NAME, find_weight_matmuls, run_graph
from handful.onnx.recorder import Graph, Value, amax

type ChannelIndices = NDArray[np.intp]
# Maps the name of a MatMul input to its channels that stay in float32.
type OutlierChannels = dict[str, ChannelIndices]

# Limits on `_estimate_quantization_error`, in the order they are tried. Typical is 0.02 to 0.1.
ERROR_TOLERANCES = (0.33, 0.15)

_MAX_INT8_WEIGHT = np.float32(127)
_OUTLIER_FRACTION = 1 / 12
_MIN_ERROR_REDUCTION = 3
# The minimum of GELU is -0.17. This bound on a token's scale limits its negative values to a
# sixteenth of the quantization levels.
_MIN_TOKEN_SCALE = 0.17 * 15
_NO_CHANNELS: ChannelIndices = np.array([], np.intp)
# SmoothQuant's alpha: the fraction of the channel imbalance that is migrated to the weights.
_MIGRATION_STRENGTH = 0.6
_MIN_MAGNITUDE = 1e-6


def apply_smoothquant(graph: Graph, probes: Pixels) -> None:
    """Equalize the channels of each normalization output, modifying `graph.constants` in place.

    A large channel's gain is divided by a factor and its weight rows are multiplied by it. That
    leaves the float32 result and the run time unchanged, and the weights have per-column scales.
    """
    matrices = _group_matrices_by_input(graph)
    norms = {
        node.output[0]: node
        for node in graph.nodes
        if node.op_type in ("LayerNormalization", "RMSNormalization")
    }
    names = [name for name in norms if name in matrices]
    maxima: dict[str, Any] = dict.fromkeys(names, _MIN_MAGNITUDE)
    for tensors in run_graph(graph, probes, names):
        for name, tensor in tensors.items():
            maxima[name] = np.maximum(maxima[name], np.abs(tensor).max((0, 1)))
    for name in names:
        squared_norms = sum(np.einsum("ij,ij->i", matrix, matrix) for matrix in matrices[name])
        row_norms = np.sqrt(squared_norms).clip(min=_MIN_MAGNITUDE)
        activation_term = _MIGRATION_STRENGTH * np.log2(maxima[name])
        exponents = activation_term - (1 - _MIGRATION_STRENGTH) * np.log2(row_norms)
        # Scaling by a power of two is exact, and rarely depends on a processor's rounding.
        factors = np.exp2((exponents - np.median(exponents)).round())
        for parameter_name in norms[name].input[1:]:
            graph.constants[parameter_name] /= factors
        for matrix in matrices[name]:
            matrix *= factors[:, None]


def _group_matrices_by_input(graph: Graph) -> dict[str, list[Any]]:
    """Map each tensor that only quantizable MatMuls consume to their weight matrices."""
    matrices = defaultdict(list)
    for node in find_weight_matmuls(graph):
        matrices[node.input[0]].append(graph.constants[node.input[1]])
    consumer_counts = Counter(name for node in graph.nodes for name in node.input)
    return {name: group for name, group in matrices.items() if len(group) == consumer_counts[name]}


def find_outlier_channels(float_graph: Graph, probes: Pixels, tolerance: float) -> OutlierChannels:
    """Select channels to keep in float32 for each MatMul whose error exceeds `tolerance`.

    The largest channels are selected if they cause the error. Otherwise all channels are selected
    if the error exceeds `2 * tolerance`, and none if it does not.
    """
    outliers: OutlierChannels = {}
    for name, inputs, matrix, error in _find_inaccurate_matmuls(float_graph, probes, tolerance):
        by_magnitude = np.argsort(-np.abs(inputs).max((0, 1)))
        channels = by_magnitude[: int(_OUTLIER_FRACTION * len(matrix))]
        remaining_error = max(_estimate_quantization_error(x, matrix, channels) for x in inputs)
        if remaining_error > error / _MIN_ERROR_REDUCTION:
            channels = by_magnitude if error > 2 * tolerance else _NO_CHANNELS
        if len(channels):
            outliers[name] = np.union1d(outliers.get(name, channels), channels)
    return outliers


def _find_inaccurate_matmuls(
    graph: Graph, probes: Pixels, tolerance: float
) -> Iterator[tuple[str, Sequence[Any], Any, float]]:
    """Yield (input name, input per probe, matrix, error) for each MatMul above `tolerance`.

    The probes run twice, so that the inputs of all MatMuls are in memory for only one at a time.
    """
    operands = [
        tuple(node.input) for node in find_weight_matmuls(graph) if node.input[0] != OUTPUT_NAME
    ]
    errors: dict[tuple[str, ...], float] = defaultdict(float)
    for tensors in run_graph(graph, probes, list({name for name, _ in operands})):
        for name, matrix_name in operands:
            matrix = graph.constants[matrix_name]
            error = _estimate_quantization_error(tensors[name].reshape(-1, len(matrix)), matrix)
            errors[name, matrix_name] = max(errors[name, matrix_name], error)
        tensors.clear()
    inaccurate = [pair for pair in operands if errors[pair] > tolerance]
    if not inaccurate:
        return
    probe_tensors = list(run_graph(graph, probes, list({name for name, _ in inaccurate})))
    for name, matrix_name in inaccurate:
        matrix = graph.constants[matrix_name]
        inputs = [tensors[name].reshape(-1, len(matrix)) for tensors in probe_tensors]
        yield name, inputs, matrix, errors[name, matrix_name]


def _estimate_quantization_error(
    x: Any, matrix: Any, float_channels: ChannelIndices = _NO_CHANNELS
) -> float:
    """Return the median row error of `x @ matrix`, relative to the rows' median deviation."""
    inliers = x * _build_inlier_mask(float_channels, len(matrix))
    scale = max(np.ptp(inliers), np.float32(1e-12)) / 255
    inliers = inliers[::3]  # A third of the rows is a sufficient sample.
    errors = ((inliers / scale).round() * scale - inliers) @ matrix
    rows = x[::3] @ matrix
    deviations = rows - np.median(rows, 0) if len(rows) > 2 else rows
    median_error = np.median(np.linalg.norm(errors, axis=1))
    median_deviation = np.median(np.linalg.norm(deviations, axis=1))
    return float(median_error / max(median_deviation, 1e-12))


def _build_inlier_mask(float_channels: ChannelIndices, width: int) -> Float32Array:
    return np.isin(np.arange(width), float_channels, invert=True).astype(np.float32)


def quantize_graph(float_graph: Graph, outliers: OutlierChannels, per_token: bool = False) -> Graph:
    """Replace each weight MatMul with an int8 product plus a float32 product over `outliers`.

    The nodes are standard ONNX, in the pattern that ONNX Runtime fuses with the following bias into
    one operator. MatMuls with the same input share its quantization.

    Args:
        per_token: Quantize GELU outputs with one scale per token.
    """
    graph = Graph("int8", constants=dict(float_graph.constants))
    matmul_outputs = {node.output[0] for node in find_weight_matmuls(float_graph)}
    gelu_outputs = {node.output[0] for node in float_graph.nodes if node.op_type == "Gelu"}
    quantized: dict[str, _QuantizedTensor] = {}
    for node in float_graph.nodes:
        if node.output[0] not in matmul_outputs:
            graph.nodes.append(node)
            continue
        x = Value(graph, node.input[0])
        matrix = graph.constants[node.input[1]]
        channels = outliers.get(x.name, _NO_CHANNELS)
        if len(channels) == len(matrix):
            graph.nodes.append(node)
            continue
        if x.name not in quantized:
            inliers = x * _build_inlier_mask(channels, len(matrix)) if len(channels) else x
            quantized[x.name] = _QuantizedTensor(inliers, per_token and x.name in gelu_outputs)
        product = quantized[x.name].multiply_matrix(matrix)
        if len(channels):
            product += x.apply("Gather", channels, axis=-1) @ matrix[channels]
        graph.nodes[-1].output[0] = node.output[0]
    return graph


class _QuantizedTensor:
    """A dynamically quantized uint8 tensor.

    With `per_token`, each row is first divided by its maximum: after a GELU, a few tokens can be
    200 times as large as the others.
    """

    def __init__(self, x: Value, per_token: bool) -> None:
        self._token_scales: Value | None = None
        if per_token:
            self._token_scales = amax(x, axis=-1, keepdims=True).clip(min=_MIN_TOKEN_SCALE)
            x = x * self._token_scales.apply("Reciprocal")
        outputs = x.graph.add_multi_output_node(3, "DynamicQuantizeLinear", x)
        self._values, self._scale, self._zero_point = outputs

    def multiply_matrix(self, matrix: Any) -> Value:
        """Return the float32 product with `matrix`, which is quantized to int8 per column."""
        scales = np.abs(matrix).max(0) / _MAX_INT8_WEIGHT
        scales[scales < np.finfo(np.float32).tiny] = 1
        weights = (matrix / scales).round().astype(np.int8)
        zero_points = np.zeros(len(scales), np.int8)
        integers = self._values.apply("MatMulInteger", weights, self._zero_point, zero_points)
        product = integers.to_float() * (self._scale * scales)
        return product if self._token_scales is None else product * self._token_scales
