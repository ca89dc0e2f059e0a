"""Anomaly detection through the estimator, with a small patch network that has random weights."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from helpers import create_color_image, create_good_images, create_surface_image, save_image

from handful import FewShotClassifier
from handful.anomaly import patch_store
from handful.encoders.features import ImageFeatures
from handful.onnx.session import open_session
from handful.pipeline.prediction import predict_images

pytestmark = pytest.mark.usefixtures("tiny_patch_network")

CENTER = (0.5, 0.5)
DEFECT_CENTER = (0.85, 0.8)
GREEN = (40, 200, 40)


def fit_detector(good_images):
    return FewShotClassifier().fit(good_images, ["ok"] * len(good_images))


def get_detector(estimator):
    return estimator._model.predictor.detector


@pytest.fixture
def queries():
    return [create_surface_image(9), create_surface_image(10, CENTER)]


@pytest.mark.parametrize(
    ("size", "grid"), [((100, 700), (3, 1)), ((700, 100), (1, 3)), ((2000, 1600), (2, 2))]
)
def test_heat_map_of_tiled_image_locates_defect(size, grid):
    estimator = fit_detector(create_good_images(2, size=size))
    batch = predict_images(estimator._model, [create_surface_image(9, DEFECT_CENTER, size)])
    heat_map = batch.heat_maps[0]
    assert heat_map.shape == (8 * grid[0], 8 * grid[1])
    y, x = (np.argwhere(heat_map == heat_map.max()).mean(0) + 0.5) / heat_map.shape
    assert (x, y) == pytest.approx(DEFECT_CENTER, abs=0.1)


@pytest.mark.parametrize("size", [(100, 700), (700, 100), (2000, 1600)])
def test_export_of_tiled_detector_matches_predict(size, tmp_path):
    estimator = fit_detector(create_good_images(2, size=size))
    image = create_surface_image(9, DEFECT_CENTER, size)
    estimator.export(tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    _, height, width, _ = session.get_inputs()[0].shape
    assert f"{width} x {height}" in session.get_modelmeta().custom_metadata_map["resize"]
    pixels = [np.array(image.resize((width, height)))]
    novelty, verdicts = session.run(["novelty", "verdict"], {"pixels": pixels})
    assert verdicts.tolist() == ["reject"]
    assert novelty[0] == pytest.approx(estimator.classify([image])[0].novelty, abs=0.03)


def test_add_good_examples_matches_fresh_fit(queries):
    images = create_good_images(6)
    extended = fit_detector(images[:3]).add(images[3:], ["ok"] * 3)
    fresh = fit_detector(images)
    assert get_detector(extended).threshold == get_detector(fresh).threshold
    assert extended.classify(queries) == fresh.classify(queries)


def test_pickled_detector_predicts_identically(queries):
    estimator = fit_detector(create_good_images(3))
    expected = estimator.classify(queries)  # Opens the memory bank's session.
    assert pickle.loads(pickle.dumps(estimator)).classify(queries) == expected


def test_bounded_patch_store_retains_rare_good_patches(monkeypatch, tmp_path):
    monkeypatch.setattr(patch_store, "MAX_BANK_SIZE", 800)
    monkeypatch.setattr(patch_store, "_HALF_BANK_SIZE", 400)
    monkeypatch.setattr(patch_store, "_MAX_COMPLETE_COUNT", 12)
    images = create_good_images(30)
    rare_example, query = (create_surface_image(seed, CENTER) for seed in (50, 51))
    estimator = fit_detector(images[:12])
    initial_novelty = estimator.classify([query])[0].novelty
    estimator.add([*images[12:], rare_example], ["ok"] * 19).save(tmp_path / "model")
    loaded = FewShotClassifier.load(tmp_path / "model")
    detector = get_detector(loaded)
    assert len(detector.bank.patches) <= 800
    assert len(detector.store.concatenate_patches()) <= 12 * 64 + 400
    assert loaded.classify([query])[0].novelty < initial_novelty / 2


@pytest.mark.usefixtures("global_anomaly_scores")
class TestGlobalScores:
    @pytest.fixture
    def estimator(self):
        return fit_detector(create_good_images(6))

    def test_dissimilar_image_is_unknown(self, estimator):
        predictions = estimator.classify([create_surface_image(9), create_color_image(GREEN)])
        assert [prediction.unknown for prediction in predictions] == [False, True]

    def test_heat_maps_have_image_sizes(self, estimator):
        images = [create_surface_image(9), create_color_image(GREEN)]
        overlays = estimator.heatmaps(images)
        assert [overlay.size for overlay in overlays] == [image.size for image in images]

    def test_second_class_ends_anomaly_detection(self, estimator):
        assert estimator.add([create_color_image(GREEN)], ["green"])._model.good_class is None


@pytest.mark.parametrize("label", ["missed", "unknown"])
def test_false_negative_is_rejected_after_add(label):
    estimator = fit_detector(create_good_images(8))
    image = create_surface_image(9)
    assert estimator.classify([image])[0].verdict == "pass"
    [prediction] = estimator.add([image], [label]).classify([image])
    assert prediction.verdict == "reject"
    assert ("unknown" if prediction.unknown else prediction.label) == label


# The exported graph matches an example by its features, and omits the encoder's center crop.
@pytest.mark.usefixtures("uncropped_tiny_encoder")
@pytest.mark.parametrize("label", ["missed", "unknown"])
def test_export_rejects_false_negative_after_add(label, tmp_path):
    image = create_surface_image(9)
    fit_detector(create_good_images(8)).add([image], [label]).export(tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    [verdicts] = session.run(["verdict"], {"pixels": np.asarray(image)[None]})
    assert verdicts.tolist() == ["reject"]


def test_defect_example_is_recognized_despite_feature_rounding(tmp_path):
    path = save_image(create_surface_image(9), tmp_path / "missed.png")
    model = fit_detector(create_good_images(8)).add([path], ["missed"])._model
    views = {name: view * 1.0001 for name, view in model.examples.features.views.items()}
    model = replace(model, examples=replace(model.examples, features=ImageFeatures(views)))
    batch = predict_images(model, [path])
    assert batch.example_classes.tolist() == [model.classes.tolist().index("missed")]
    assert batch.to_predictions()[0].label == "missed"
