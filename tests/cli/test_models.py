"""`fit`, `add`, `predict`, `export` and `evaluate` with a saved model."""

import dataclasses
import errno
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from helpers import COLORS, TINY_ENCODER, create_color_image, save_image, write_classes
from PIL import Image
from saved_model_helpers import (
    FIXTURES,
    assert_export_matches_model,
    assert_predictions_match,
    read_expected_outputs,
    read_manifest_fields,
    write_ambiguous_images,
    write_square_images,
)
from tiny_backbones import TINY_SPEC, write_random_weights

from handful import FewShotClassifier
from handful.data.images.depth import SENSOR_BITS_SCALE
from handful.encoders.backends import loading
from handful.onnx.session import open_session
from handful.serialization.manifest import VERSION
from handful.serialization.storage import read_model
from handful.utils.errors import InputError

pytestmark = pytest.mark.usefixtures("tiny_encoder")

OLD_MODELS = ["model-v1", "model-v1-protonet", "model-v2", "model-v3"]


@pytest.fixture
def model(handful, examples, tmp_path):
    assert handful("fit", examples, "--output", tmp_path / "model").status == 0
    return tmp_path / "model"


@pytest.fixture
def queries(tmp_path):
    return write_ambiguous_images(tmp_path / "queries")


@pytest.fixture
def graph_path(handful, model, tmp_path):
    assert handful("export", model, "-o", tmp_path / "model.onnx").status == 0
    return tmp_path / "model.onnx"


def update_manifest(model, **changes):
    (model / "model.json").write_text(json.dumps(read_manifest_fields(model) | changes))


def assert_predict_fails(handful, model, images, message):
    result = handful("predict", model, images)
    assert (result.status, result.out) == (1, "")
    assert message in result.err


def switch_cache_directory(monkeypatch, directory):
    """Simulate another machine, whose cache is `directory` and which has loaded no backend."""
    monkeypatch.setenv("HANDFUL_CACHE", str(directory))
    loading._open_cached_backend.cache_clear()


def test_moved_model_matches_classify_without_example_files(handful, model, examples, queries):
    expected = handful("classify", examples, queries).rows
    shutil.rmtree(examples)
    moved = model.rename(model.with_name("moved"))
    assert_predictions_match(handful("predict", moved, queries).rows, expected)


def test_command_loads_model_saved_by_estimator(handful, model, examples, queries, tmp_path):
    paths = sorted(examples.rglob("*.png"))
    FewShotClassifier().fit(paths, [path.parent.name for path in paths]).save(tmp_path / "python")
    expected = handful("predict", model, queries).rows
    assert len(expected) == 6
    assert handful("predict", tmp_path / "python", queries).rows == expected


def test_estimator_loads_model_saved_by_command(handful, model, queries):
    rows = handful("predict", model, queries).rows
    predictions = FewShotClassifier.load(model).classify([row["path"] for row in rows])
    for prediction, row in zip(predictions, rows, strict=True):
        assert (prediction.path, prediction.label) == (row["path"], row["label"])
        assert prediction.candidates == json.loads(row["candidates"])
        assert f"{prediction.confidence:.6f}" == row["confidence"]
        assert str(prediction.unknown).lower() == row["unknown"]


def test_loaded_estimator_rejects_reordered_columns(tmp_path):
    pandas = pytest.importorskip("pandas")
    labels = np.repeat(np.arange(3), 4)
    noise = np.random.default_rng(0).normal(0, 0.1, (12, 3))
    frame = pandas.DataFrame(np.eye(3)[labels] + noise).add_prefix("column ")
    FewShotClassifier(None).fit(frame, labels).save(tmp_path / "model")
    loaded = FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(frame), labels)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[frame.columns[::-1]])


def test_add_with_new_class_and_correction_equals_new_fit(
    handful, model, examples, queries, tmp_path
):
    initial = shutil.copytree(examples, tmp_path / "initial")
    additions = tmp_path / "additions"
    save_image(Image.open(examples / "red" / "0.png"), additions / "red" / "resaved.bmp")
    (initial / "green").rename(additions / "green")
    (initial / "red" / "0.png").rename(initial / "blue" / "mislabelled.png")
    updated = tmp_path / "updated"
    handful("fit", initial, "-o", updated)
    shutil.rmtree(initial)

    for _ in range(2):  # `add` is idempotent.
        assert "3 classes from 9 examples" in handful("add", updated, additions).err
    expected = handful("predict", model, queries).rows
    assert_predictions_match(handful("predict", updated, queries).rows, expected, 1e-4)
    assert len(list(updated.glob("*.safetensors"))) == 1


def test_add_matches_directory_name_to_integer_class(handful, examples, tmp_path):
    paths = sorted(examples.rglob("*.png"))
    FewShotClassifier().fit(paths, [7] * 3 + [8] * 6).save(tmp_path / "model")
    additions = write_classes(tmp_path / "additions", {"7": (0, 0, 0)})
    assert handful("add", tmp_path / "model", additions).status == 0
    assert FewShotClassifier.load(tmp_path / "model").classes_.tolist() == [7, 8]


def test_add_matches_decomposed_unicode_class_name(examples):
    paths = sorted(examples.rglob("*.png"))
    estimator = FewShotClassifier().fit(paths, ["caf\xe9"] * 3 + ["tea"] * 6)
    estimator.add([create_color_image((0, 0, 0))], ["cafe\u0301"])
    assert len(estimator.classes_) == 2


def test_fit_rejects_existing_model_without_overwrite(handful, model, examples):
    original_fields = read_manifest_fields(model)
    shutil.rmtree(examples / "red")
    assert "--overwrite" in handful("fit", examples, "-o", model).err
    assert read_manifest_fields(model) == original_fields


def test_save_rejects_existing_model_without_overwrite(model):
    with pytest.raises(InputError, match="already holds a model"):
        FewShotClassifier.load(model).save(model)


def test_predict_rejects_manifest_as_output(handful, model, examples):
    original_fields = read_manifest_fields(model)
    assert handful("predict", model, examples, "-o", model / "model.json").status == 2
    assert read_manifest_fields(model) == original_fields


def test_fit_overwrite_replaces_only_model_files(handful, model, examples):
    (model / "notes.txt").write_text("user content")
    shutil.rmtree(examples / "red")
    assert handful("fit", examples, "-o", model, "--overwrite").status == 0
    assert FewShotClassifier.load(model).classes_.tolist() == ["blue", "green"]
    assert (model / "notes.txt").read_text() == "user content"


@pytest.mark.parametrize("successful_write_count", [0, 1])
def test_add_on_full_disk_leaves_model_unchanged(
    handful, model, photos, queries, successful_write_count
):
    expected = handful("predict", model, photos).out
    disk_full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=[None] * successful_write_count + [disk_full]):
        assert "No space left" in handful("add", model, queries).err
    assert handful("predict", model, photos).out == expected


def test_add_with_unreadable_image_leaves_model_unchanged(handful, model, photos):
    original_fields = read_manifest_fields(model)
    (photos / "red" / "empty.png").touch()
    assert "empty.png" in handful("add", model, photos).err
    assert read_manifest_fields(model) == original_fields


@pytest.mark.parametrize(
    ("pattern", "message"), [("arrays*", "is damaged"), ("model.json", "not valid JSON")]
)
def test_predict_rejects_truncated_model_file(handful, model, photos, pattern, message):
    next(model.glob(pattern)).write_text("{")
    assert_predict_fails(handful, model, photos, message)


@pytest.mark.parametrize(
    ("pattern", "message"), [("arrays*", "lacks its file"), ("model.json", "is not a model")]
)
def test_predict_rejects_missing_model_file(handful, model, photos, pattern, message):
    next(model.glob(pattern)).unlink()
    assert_predict_fails(handful, model, photos, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": VERSION + 1}, "Upgrade handful"),
        ({"classes": ["one"]}, "its classes do not match"),
        ({"arrays": "../elsewhere"}, "lacks its file"),
        ({"review": {}}, "is damaged"),
        ({"method": 7}, "is damaged: Expected `str`, got `int` - at `$.method`"),
        ({"classes": [[1], [2], [3]]}, "is damaged"),
        ({"encoder": "default"}, "is damaged"),
    ],
)
def test_predict_rejects_invalid_manifest_field(handful, model, photos, changes, message):
    update_manifest(model, **changes)
    assert_predict_fails(handful, model, photos, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gain": "high"}, "$.stages[0].gain"),
        ({"threshold": float("nan")}, "$.stages[0].threshold"),
        ({"prior": {"other": 1}}, "its views do not match"),
    ],
)
def test_predict_rejects_invalid_stage_field(handful, model, photos, changes, message):
    [stage] = read_manifest_fields(model)["stages"]
    update_manifest(model, stages=[stage | changes])
    assert_predict_fails(handful, model, photos, message)


@pytest.mark.parametrize("name", OLD_MODELS)
def test_old_format_reproduces_recorded_predictions(name):
    expected = read_expected_outputs(name)
    predictions = FewShotClassifier.load(FIXTURES / name).classify(expected["queries"])
    for prediction, row in zip(predictions, expected["answers"], strict=True):
        assert [prediction.label, prediction.unknown, prediction.candidates] == row[:3]
        assert [prediction.confidence, prediction.novelty] == pytest.approx(row[3:], abs=1e-4)


@pytest.mark.parametrize("name", OLD_MODELS)
def test_old_format_reproduces_recorded_report_values(name):
    def extract_values(line):
        """Return the numbers and class names, since the wording differs between releases."""
        return re.findall(r"\d+%?|\b(?:ant|bee|cat)\b", line)

    expected = read_expected_outputs(name)["review"]
    actual = FewShotClassifier.load(FIXTURES / name).review_.lines()
    assert list(map(extract_values, actual)) == list(map(extract_values, expected))


@pytest.mark.parametrize("name", ["model-v1", "model-v2", "model-v3"])
def test_old_format_accepts_new_class(name):
    estimator = FewShotClassifier.load(FIXTURES / name)
    estimator.add(read_expected_outputs(name)["queries"][:1], ["new"])
    assert len(estimator.classes_) == 4


@pytest.mark.parametrize(("version", "precision"), [(1, "int8-for-photos"), (2, "auto")])
def test_format_upgrade_preserves_precision_and_depth_scale(
    tiny_encoder, tmp_path, version, precision
):
    model = shutil.copytree(FIXTURES / "model-v2", tmp_path / "model")
    encoder_fields = {
        "name": TINY_ENCODER,
        "precision": "auto",
        "weights": tiny_encoder.weights_digest,
        "preprocessing": dataclasses.asdict(tiny_encoder.preprocessing),
    }
    update_manifest(model, version=version, encoder=encoder_fields)
    upgraded = tmp_path / "upgraded"
    FewShotClassifier.load(model).save(upgraded)
    fields = read_manifest_fields(upgraded)
    assert (fields["version"], fields["encoder"]["precision"]) == (VERSION, precision)
    assert read_model(upgraded).encoder.depth_scale == SENSOR_BITS_SCALE


def test_model_files_contain_no_absolute_path(model, tmp_path):
    for path in model.glob("**/*.*"):
        assert str(tmp_path).encode() not in path.read_bytes()


def test_predict_with_rebuilt_graph_is_identical(
    handful, model, queries, cache_root, monkeypatch, tmp_path
):
    expected = handful("predict", model, queries).rows
    shutil.copytree(cache_root / "weights", tmp_path / "cache" / "weights")
    switch_cache_directory(monkeypatch, tmp_path / "cache")
    assert handful("predict", model, queries).rows == expected != []


def test_predict_rejects_different_encoder_weights(handful, model, queries, monkeypatch, tmp_path):
    write_random_weights(tmp_path / "cache" / "weights", TINY_SPEC, grid_side=10, mlp_ratio=3)
    switch_cache_directory(monkeypatch, tmp_path / "cache")
    assert_predict_fails(handful, model, queries, "differ from those")


def test_exported_graph_matches_model(model, graph_path, tmp_path):
    assert_export_matches_model(graph_path, model, write_square_images(tmp_path / "square"))


def test_exported_metadata_has_classes_and_preprocessing(graph_path):
    metadata = onnxruntime.InferenceSession(graph_path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["blue", "green", "red"]
    assert "0.95 times the shorter side, and resize that to 160 x 160" in metadata["resize"]


def test_exported_graph_contains_no_source_path(graph_path):
    assert str(Path(__file__).parents[2]).encode() not in graph_path.read_bytes()


def test_any_size_export_applies_center_crop(handful, model, tmp_path):
    handful("export", model, "-o", tmp_path / "model.onnx", "--any-size")
    image = create_color_image(COLORS["blue"], 0, (400, 160))
    image.paste(create_color_image((120, 120, 40), 1, (160, 160)), (120, 0))
    actual = open_session(tmp_path / "model.onnx").run(None, {"pixels": np.asarray(image)[None]})[0]
    expected = FewShotClassifier.load(model).predict_proba([image])
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_evaluate_excludes_examples_and_other_classes_from_accuracy(
    handful, model, examples, photos
):
    shutil.copy(examples / "red" / "0.png", photos / "red" / "example.png")
    (photos / "blue" / "0.png").rename(photos / "green" / "mislabelled.png")
    write_classes(photos, {"white": (255, 255, 255)})
    [result] = json.loads(handful("evaluate", model, "--data", photos, "--json").out)
    assert (result["images"], result["accuracy"]) == (6, pytest.approx(5 / 6))
    assert result["metrics"]["class_mean"] == pytest.approx((1 + 1 + 2 / 3) / 3)
    assert "others_flagged" in result["metrics"]


def test_evaluate_prints_least_accurate_class_first(handful, model, photos, monkeypatch):
    monkeypatch.setattr("handful.cli.display.is_terminal", lambda: True)
    monkeypatch.setenv("COLUMNS", "300")
    (photos / "blue" / "0.png").rename(photos / "green" / "mislabelled.png")
    result = handful("evaluate", model, "--data", photos)
    assert "6 images among 3 classes" in result.err
    assert " ".join(result.out.splitlines()[-3].split()) == "green 2 of 3 66.7 blue (1)"


def test_evaluate_rejects_data_with_only_examples(handful, model, examples):
    assert "no new image" in handful("evaluate", model, "--data", examples).err


def test_evaluate_requires_data_for_model(handful, model):
    assert handful("evaluate", model).status == 2
