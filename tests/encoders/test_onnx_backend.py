import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import COLORS, TINY_ENCODER, create_color_image

from handful.data.images.decode import load_pixels
from handful.encoders.backends import graph_builder, loading
from handful.encoders.backends.onnx import get_graph_path, open_cached_graph


def create_test_pixels(encoder):
    return np.stack(
        [load_pixels(create_color_image(color), encoder.preprocessing) for color in COLORS.values()]
    )


@pytest.fixture
def pretrained(tiny_timm_model):
    from torch_reference import load_pretrained  # Imports torch.

    return load_pretrained(TINY_ENCODER)


def open_reference(pretrained):
    return pretrained.build_encoder(pytest.importorskip("torch").device("cpu"))


def corrupt_int8_weights(graph):
    for name, array in graph.constants.items():
        if array.dtype == np.int8:
            graph.constants[name] = array[::-1]
    return graph


def test_traced_int8_graph_matches_torch(pretrained):
    backend = loading.open_backend(TINY_ENCODER, "cpu")
    reference = open_reference(pretrained)
    pixels = create_test_pixels(backend)
    assert backend.precision.startswith("int8")
    assert backend.compute_similarity(pixels, reference.encode(pixels)) > 0.99
    assert backend.fingerprint != reference.fingerprint
    assert backend.views == reference.views == (("features", 64),)


def test_int8_features_do_not_depend_on_batch(tiny_encoder):
    pixels = create_test_pixels(tiny_encoder)
    assert tiny_encoder.precision.startswith("int8")
    np.testing.assert_array_equal(tiny_encoder.encode(pixels)[:1], tiny_encoder.encode(pixels[:1]))


def test_inaccurate_int8_graph_falls_back_to_float32(tiny_encoder, monkeypatch, tmp_path):
    quantize_graph = graph_builder.quantize_graph
    monkeypatch.setattr(graph_builder, "ERROR_TOLERANCES", [np.inf])
    monkeypatch.setattr(
        graph_builder,
        "quantize_graph",
        lambda *arguments: corrupt_int8_weights(quantize_graph(*arguments)),
    )
    graph = graph_builder.build_backend(
        graph_builder.load_float_model(TINY_ENCODER), "auto", tmp_path / "graph.onnx"
    )
    assert graph.precision == "float32"
    assert graph.fingerprint != tiny_encoder.fingerprint


def test_outlier_channel_stays_in_float32(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_builder, "ERROR_TOLERANCES", graph_builder.ERROR_TOLERANCES[:1])
    mlp = pretrained.model.blocks[2].mlp
    mlp.fc1.bias.data[0] = 1000
    mlp.fc2.weight.data[:, 0] = 0
    graph = graph_builder.build_backend(pretrained, "auto", tmp_path / "graph.onnx")
    assert graph.precision.startswith("int8")
    assert (
        graph.compute_similarity(
            create_test_pixels(graph), open_reference(pretrained).encode(create_test_pixels(graph))
        )
        > 0.99
    )


def test_threaded_session_computes_identical_features(tiny_encoder, monkeypatch):
    monkeypatch.setattr("handful.utils.hardware._count_available_cores", lambda: 2)
    encoder = open_cached_graph(get_graph_path(TINY_ENCODER, "auto"))
    first = encoder.get_single_image_backend()
    second = encoder.get_single_image_backend()
    assert first is encoder
    assert second is not encoder
    pixels = create_test_pixels(encoder)
    np.testing.assert_array_equal(second.encode(pixels), encoder.encode(pixels))


FORK_SCRIPT = """
import os, signal, sys
import numpy as np
from handful.encoders.backends.onnx import OnnxBackend
from handful.utils import hardware
from pathlib import Path

hardware._count_available_cores = lambda: 4
backend = OnnxBackend(Path(sys.argv[1]))
pixels = np.zeros((1, *backend.preprocessing.shape), np.uint8)
for _ in range(2):
    threaded = backend.get_single_image_backend()
    expected = threaded.encode(pixels)
for _ in range(6):
    if os.fork() == 0:
        signal.alarm(20)
        is_equal = (threaded.encode(pixels) == expected).all()
        del threaded, backend
        import gc; gc.collect()
        sys.exit(0 if is_equal else 1)
    assert os.wait()[1] == 0
assert (threaded.encode(pixels) == expected).all()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows does not fork")
def test_forked_child_encodes_and_exits(tiny_encoder):
    subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT, get_graph_path(TINY_ENCODER, "auto")], check=True
    )


def test_corrupt_graph_is_detected_and_rebuilt(tiny_encoder):
    path = get_graph_path(TINY_ENCODER, "auto")
    assert open_cached_graph(path)
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            tensor.raw_data = tensor.raw_data[::-1]
    onnx.save(model, path)
    assert open_cached_graph(path) is None
    path.write_bytes(path.read_bytes()[:5000])
    loading._open_cached_backend.cache_clear()
    rebuilt = loading.open_backend(TINY_ENCODER, "cpu")
    pixels = create_test_pixels(tiny_encoder)
    np.testing.assert_array_equal(rebuilt.encode(pixels), tiny_encoder.encode(pixels))
    assert open_cached_graph(path)


TELEMETRY_SCRIPT = """
import onnxruntime
onnxruntime.disable_telemetry_events = lambda: print("off")
import handful.onnx.session
"""


def test_windows_telemetry_is_disabled():
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    assert subprocess.check_output(
        [sys.executable, "-c", TELEMETRY_SCRIPT], env=environment
    ).split() == [b"off"]
