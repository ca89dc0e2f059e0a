"""The choice between ONNX Runtime's two int8 kernels."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from handful.data.images.preprocessing import Preprocessing
from handful.onnx import session
from handful.onnx.models import INPUT_NAME, OUTPUT_NAME, serialize_graph
from handful.onnx.quantization import quantize_graph
from handful.onnx.recorder import Graph, Value
from handful.onnx.saturation_probe import build_saturation_probe
from handful.onnx.session import PROBE_PATH, detect_int8_saturation, open_session


@pytest.fixture(autouse=True)
def reset_probe_result():
    detect_int8_saturation.cache_clear()
    yield
    detect_int8_saturation.cache_clear()


@pytest.fixture
def emulate_kernel(monkeypatch):
    """A function that emulates a kernel for the probe, and returns the list of probe sessions."""
    create_session = session.onnxruntime.InferenceSession
    probe_sessions = []
    constants = map(numpy_helper.to_array, onnx.load(PROBE_PATH).graph.initializer)
    [weights] = [array.astype(np.int64) for array in constants if array.ndim == 2]

    def install_emulator(pair_sum_type):
        def run_probe(_, inputs):
            rows = inputs[INPUT_NAME].reshape(-1, len(weights), 1).astype(np.int64)
            products = rows * weights
            limits = np.iinfo(pair_sum_type)
            pair_sums = (products[:, ::2] + products[:, 1::2]).clip(limits.min, limits.max)
            return [pair_sums.sum(1) / 127]

        def create_emulated_session(graph, options, **keywords):
            if graph != PROBE_PATH:
                return create_session(graph, options, **keywords)
            assert options.get_session_config_entry("session.x64quantprecision") == "0"
            probe_sessions.append(graph)
            return SimpleNamespace(run=run_probe)

        monkeypatch.setattr(session.onnxruntime, "InferenceSession", create_emulated_session)
        return probe_sessions

    return install_emulator


def uses_uint8_weights(inference_session):
    options = inference_session.get_session_options()
    return options.get_session_config_entry("session.x64quantprecision") == "1"


def build_product(row_count):
    """Return a [row_count, 768] x [768, 768] int8 graph, its input, and the exact product."""
    generator = np.random.default_rng(0)
    graph = Graph("test")
    weights = generator.integers(-127, 128, (768, 768))
    weights[0] = 127  # Every column's scale is then 1.
    pixels = generator.integers(0, 256, (1, 16 * row_count, 16, 3), np.uint8)
    pixels.flat[0] = 255  # The input's scale is then 1.
    rows = Value(graph, INPUT_NAME).to_float().reshape(1, row_count, 768)
    graph.name_output(rows @ weights.astype(np.float32) + np.zeros(768), OUTPUT_NAME)
    preprocessing = Preprocessing(16, (0, 0, 0), (1, 1, 1), crop_mode="squash", tile_aspect=3.0)
    content = serialize_graph(quantize_graph(graph, {}), preprocessing, (row_count, 768), {})
    return content, {INPUT_NAME: pixels}, pixels.reshape(1, row_count, 768) @ weights


@pytest.mark.parametrize(
    ("pair_sum_type", "expected"), [(np.int16, True), (np.int32, False)], ids=["AVX2", "VNNI"]
)
def test_uint8_kernel_is_selected_only_if_int8_kernel_saturates(
    emulate_kernel, pair_sum_type, expected
):
    emulate_kernel(pair_sum_type)
    assert uses_uint8_weights(open_session(build_product(1)[0])) is expected


def test_probe_runs_once_per_process(emulate_kernel):
    probe_sessions = emulate_kernel(np.int16)
    content = build_product(1)[0]
    open_session(content)
    open_session(content, threads=2)
    assert len(probe_sessions) == 1


def test_non_saturating_graph_skips_probe_and_uint8_kernel(emulate_kernel):
    probe_sessions = emulate_kernel(np.int16)
    assert not uses_uint8_weights(open_session(build_product(1)[0], may_saturate=False))
    assert not probe_sessions


@pytest.mark.parametrize("row_count", [1, 197])
def test_probe_predicts_saturation_of_full_size_product(row_count):
    content, inputs, expected = build_product(row_count)
    [actual] = open_session(content, may_saturate=False).run(None, inputs)
    assert detect_int8_saturation() == (not np.array_equal(actual, expected))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("row_count", [1, 197])
def test_selected_kernel_computes_exact_products(row_count, threads):
    content, inputs, expected = build_product(row_count)
    np.testing.assert_array_equal(open_session(content, threads).run(None, inputs)[0], expected)


def test_probe_fuses_into_same_operator_as_encoder_layer(tmp_path):
    def list_fused_operators(content):
        options = session.onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        session.onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        nodes = onnx.load(options.optimized_model_filepath).graph.node
        return [node.op_type for node in nodes if "MatMul" in node.op_type]

    assert list_fused_operators(PROBE_PATH) == list_fused_operators(build_product(197)[0])


def test_packaged_probe_is_up_to_date():
    assert onnx.load(PROBE_PATH).graph == onnx.load_from_string(build_saturation_probe()).graph


def test_probe_does_not_import_onnx():
    script = (
        "import sys; from handful.onnx.session import detect_int8_saturation;"
        "detect_int8_saturation(); assert 'onnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
