"""The behaviour and the code examples that docs/guides/services.md documents."""

import io
import itertools
import re
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from feature_helpers import create_clusters, fit_estimator, requires_torch
from helpers import COLORS, create_color_image
from starlette.testclient import TestClient

from handful import UnreadableImage
from handful.encoders.backends.onnx import OnnxBackend
from handful.utils.errors import InputError, SettingError

GUIDE_PATH = Path(__file__).parents[2] / "docs/guides/services.md"


@pytest.fixture
def red_png(photos):
    return (photos / "red" / "0.png").read_bytes()


@pytest.mark.parametrize(
    ("method_name", "options"), [("classify", {}), ("stream", {"batch_size": 4})]
)
def test_errors_return_yields_error_per_unreadable_image(model, red_png, method_name, options):
    images = [b"invalid", red_png, None, io.BytesIO(red_png), red_png[:60], "missing.png"]
    rows = list(getattr(model, method_name)(images, errors="return", **options))
    labels = [None if isinstance(row, UnreadableImage) else row.label for row in rows]
    assert labels == [None, "red", None, "red", None, None]
    assert "missing.png" in str(rows[5])


def test_errors_return_accepts_batch_without_readable_image(model):
    rows = model.classify([b"", b""], errors="return")
    assert [type(row) for row in rows] == [UnreadableImage] * 2


def test_classify_raises_for_unreadable_image_by_default(model, red_png):
    with pytest.raises(InputError, match=r"missing\.png"):
        model.classify([red_png, "missing.png"])


def test_stream_yields_rows_before_unreadable_image(model, red_png):
    stream = model.stream([red_png, b"invalid"])
    assert next(stream).label == "red"
    with pytest.raises(UnreadableImage):
        next(stream)


def test_stream_rejects_invalid_errors_option(model):
    with pytest.raises(SettingError, match="errors must be"):
        model.stream([], errors="ignore")


class TrackedFrame(bytes):
    """An encoded image with a `sentinel`, since bytes do not support weak references."""

    class Sentinel:
        pass

    def __init__(self, content):
        self.sentinel = self.Sentinel()


def test_infinite_stream_retains_one_batch(model):
    live_sentinels = weakref.WeakSet()
    live_counts = []

    def generate_frames():
        for seed in itertools.count():
            buffer = io.BytesIO()
            create_color_image(COLORS["red"], seed).save(buffer, "png")
            frame = TrackedFrame(buffer.getvalue())
            live_sentinels.add(frame.sentinel)
            live_counts.append(len(live_sentinels))
            yield frame

    predictions = list(itertools.islice(model.stream(generate_frames(), batch_size=5), 40))
    assert {prediction.label for prediction in predictions} == {"red"}
    assert len(live_counts) == 40
    assert max(live_counts) <= 6


def test_stream_of_features_matches_predict():
    features = np.random.default_rng(0).normal(size=(20, 4))
    model = fit_estimator(features, np.arange(20) % 2)
    labels = [prediction.label for prediction in model.stream(features, batch_size=3)]
    assert labels == model.predict(features).tolist()


@requires_torch
def test_stream_rejects_transductive_method():
    features, labels = create_clusters()
    with pytest.raises(SettingError, match="depends on the other images"):
        fit_estimator(features, labels, "tim").stream(features)


def test_single_thread_encodes_on_calling_thread(model, photo_paths, monkeypatch):
    thread_ids = set()
    original_encode = OnnxBackend.encode

    def record_thread(backend, pixels):
        thread_ids.add(threading.get_ident())
        return original_encode(backend, pixels)

    monkeypatch.setattr(OnnxBackend, "encode", record_thread)
    model.set_params(threads=1).predict(photo_paths)
    list(model.stream(photo_paths))
    assert thread_ids == {threading.get_ident()}


def test_predict_rejects_zero_threads(model, photo_paths):
    with pytest.raises(SettingError, match="threads must be"):
        model.set_params(threads=0).predict(photo_paths)


@pytest.fixture
def guide_directory(model, photos, tmp_path, monkeypatch):
    """A working directory with the model and the images that the guide's examples read."""
    monkeypatch.chdir(tmp_path)
    model.save("birds")
    (photos / "red" / "broken.png").write_text("not an image")


def run_guide_example(index):
    """Execute the guide's Python block at `index`, and return its global variables."""
    blocks = re.findall(r"```python\n(.*?)```", GUIDE_PATH.read_text(encoding="utf-8"), re.DOTALL)
    namespace = {}
    exec(blocks[index], namespace)
    return namespace


def test_stream_example_prints_line_per_image(guide_directory, capsys):
    run_guide_example(0)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 7
    assert sum("broken.png" in line for line in lines) == 1


def test_pandas_example_has_label_and_error_columns(guide_directory):
    table = run_guide_example(1)["table"]
    assert table["label"].tolist()[:6] == ["blue"] * 2 + ["green"] * 2 + ["red"] * 2
    assert table["error"].notna().tolist() == [False] * 6 + [True]


@pytest.fixture
def client(guide_directory):
    return TestClient(run_guide_example(2)["app"])


def test_web_handler_example_returns_label(client, red_png):
    response = client.post("/classify", content=red_png)
    assert (response.status_code, response.json()["label"]) == (200, "red")


@pytest.mark.parametrize(("byte_count", "expected_status"), [(4, 422), (20_000_001, 413)])
def test_web_handler_example_rejects_invalid_body(client, byte_count, expected_status):
    assert client.post("/classify", content=bytes(byte_count)).status_code == expected_status
