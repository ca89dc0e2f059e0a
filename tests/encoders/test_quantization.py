import numpy as np
import pytest

from handful.onnx.models import INPUT_NAME, OUTPUT_NAME, run_graph
from handful.onnx.quantization import quantize_graph
from handful.onnx.recorder import Graph, Value


@pytest.mark.parametrize(("per_token", "is_accurate"), [(True, True), (False, False)])
def test_per_token_quantization_preserves_small_tokens_next_to_outlier(per_token, is_accurate):
    generator = np.random.default_rng(0)
    graph = Graph("test")
    token_scales = np.array([[500], [1], [0.01], [1]]) / 64
    tokens = (Value(graph, INPUT_NAME).to_float().reshape(2, 4, 48) - 128) * token_scales
    graph.name_output(tokens.apply("Gelu") @ generator.normal(size=(48, 16)), OUTPUT_NAME)
    pixels = generator.integers(0, 256, (1, 16, 8, 3), np.uint8)
    exact, quantized = (
        next(run_graph(variant, pixels, [OUTPUT_NAME]))[OUTPUT_NAME][:, 1::2]
        for variant in (graph, quantize_graph(graph, {}, per_token))
    )
    assert (np.linalg.norm(quantized - exact) < 0.03 * np.linalg.norm(exact)) == is_accurate


def test_maximal_int8_products_do_not_overflow():
    graph = Graph("test")
    graph.name_output(
        Value(graph, INPUT_NAME).to_float().reshape(1, 48) @ np.ones((48, 16)), OUTPUT_NAME
    )
    white = np.full((1, 4, 4, 3), 255, np.uint8)
    actual = next(run_graph(quantize_graph(graph, {}), white, [OUTPUT_NAME]))[OUTPUT_NAME]
    np.testing.assert_allclose(actual, 48 * 255, rtol=1e-5)
