"""Classification of real images with the published weights, which are downloaded if absent.

SigLIP 2 dominates the cost: the default encoder runs it on every example, and on each image that
does not exit early. The tests therefore share fitted models, and use `balanced` or `fast` where the
second stage is not the subject. They are in one module so that one process opens each graph once.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from handful import FewShotClassifier, load_image
from handful.classification.calibration import compute_calibration_error
from handful.data.images.decode import load_pixels
from handful.encoders.backends.loading import open_backend
from handful.onnx.session import open_session
from handful.registry import ENCODERS


def select_images(directory, rows, class_count=None):
    """Return the paths and the labels of `rows`, a slice, in the first `class_count` classes."""
    class_directories = sorted(directory.iterdir())[:class_count]
    paths = [path for parent in class_directories for path in sorted(parent.iterdir())[rows]]
    return paths, [path.parent.name for path in paths]


def compute_unknown_rate(predictions):
    return np.mean([prediction.unknown for prediction in predictions])


@pytest.fixture(scope="module")
def steel_models(real_data, shared_cache):
    """Default models of 6 steel defects, each fitted to 5 of the same 6 examples per class."""
    paths, labels = map(np.array, select_images(real_data / "neu-steel", slice(0, 24, 4)))
    masks = [np.arange(len(paths)) % 6 != held_out_index for held_out_index in range(6)]
    return [FewShotClassifier(device="cpu").fit(paths[mask], labels[mask]) for mask in masks]


@pytest.fixture(scope="module")
def steel_predictions(real_data, steel_models):
    """Pairs of a prediction and the true label, for 42 other images under each model."""
    paths, labels = select_images(real_data / "neu-steel", slice(2, 28, 4))
    return [
        pair for model in steel_models for pair in zip(model.classify(paths), labels, strict=True)
    ]


@pytest.fixture(scope="module")
def bird_paths(real_data):
    """Color photos that are out of distribution for `steel_models`."""
    return select_images(real_data / "cub100", slice(1), class_count=5)[0]


def test_default_model_classifies_steel_defects(steel_predictions):
    assert np.mean([row.label == label for row, label in steel_predictions]) > 0.95


def test_confidence_is_calibrated(steel_predictions):
    confidences = np.array([prediction.confidence for prediction, _ in steel_predictions])
    is_correct = np.array([prediction.label == label for prediction, label in steel_predictions])
    assert compute_calibration_error(confidences, is_correct) <= 0.03


def test_candidates_reach_requested_coverage(steel_predictions):
    assert np.mean([label in row.candidates for row, label in steel_predictions]) >= 0.87


def test_images_of_known_classes_are_rarely_unknown(steel_predictions):
    assert compute_unknown_rate(prediction for prediction, _ in steel_predictions) <= 0.1


def test_out_of_distribution_images_are_unknown(steel_models, bird_paths):
    predictions = [row for model in steel_models for row in model.classify(bird_paths)]
    assert compute_unknown_rate(predictions) >= 0.9


def test_grayscale_image_and_rgb_copy_have_equal_probabilities(steel_models, bird_paths, tmp_path):
    image = load_image(bird_paths[0]).convert("L")
    image.save(tmp_path / "gray.png")
    actual, expected = steel_models[0].predict_proba([tmp_path / "gray.png", image.convert("RGB")])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_exported_default_model_matches_predict(real_data, steel_models, bird_paths, tmp_path):
    model = steel_models[0]
    paths = select_images(real_data / "neu-steel", slice(2, 3), class_count=3)[0] + bird_paths[:2]
    pixels = np.stack([load_image(path).resize((224, 224), Image.BICUBIC) for path in paths])
    model.export(tmp_path / "model.onnx")
    probabilities, _, unknown = open_session(tmp_path / "model.onnx").run(None, {"pixels": pixels})
    np.testing.assert_allclose(probabilities, model.predict_proba(pixels), atol=0.03)
    assert unknown.tolist() == [False] * 3 + [True] * 2


def test_names_in_four_languages_classify_without_examples(real_data):
    descriptions = {"hat": "一顶帽子", "shoes": "ein Paar Schuhe", "skirt": "une jupe", "pants": ""}
    clothing = real_data / "field/clothing"
    paths = [path for name in descriptions for path in sorted((clothing / name).iterdir())[:3]]
    forest = min((real_data / "field/rsscn7/Forest").iterdir())
    model = FewShotClassifier().fit(names=descriptions)
    *predictions, forest_prediction = model.classify([*paths, forest])
    correct_count = sum(
        prediction.label == path.parent.name and not prediction.unknown
        for prediction, path in zip(predictions, paths, strict=True)
    )
    assert correct_count >= 10
    assert forest_prediction.unknown


@pytest.mark.parametrize("width", [400, 1100])
def test_subject_at_edge_of_wide_image_is_classified(real_data, width):
    paths, labels = select_images(real_data / "cub100", slice(7), class_count=3)
    backgrounds = sorted((real_data / "ucmerced/forest").iterdir())
    images = np.empty(len(paths), object)
    for index, path in enumerate(paths):
        images[index] = load_image(backgrounds[index]).resize((width, 227))
        left = width - 170 if index % 2 else 0
        images[index].paste(load_image(path).resize((170, 227)), (left, 0))
    labels = np.array(labels)
    is_example = np.arange(len(paths)) % 7 < 4
    model = FewShotClassifier("balanced").fit(images[is_example], labels[is_example])
    assert model.score(images[~is_example], labels[~is_example]) >= 7 / 9  # Chance is 3 / 9.


def test_shifted_crops_count_as_one_example(real_data):
    paths, labels = select_images(real_data / "field/rsscn7", slice(3))
    crops = [load_image(path).crop((x, 0, 200 + x, 200)) for path in paths for x in (0, 4)]
    model = FewShotClassifier("balanced").fit(crops, np.repeat(labels, 2))
    assert model.review_.near_copies == len(paths)

    # Leakage between folds would inflate the accuracy estimate and lower the novelty threshold.
    query_paths, query_labels = select_images(real_data / "field/rsscn7", slice(3, 9))
    predictions = model.classify([load_image(path).crop((0, 0, 200, 200)) for path in query_paths])
    accuracy = np.mean(np.array([prediction.label for prediction in predictions]) == query_labels)
    lower_bound, upper_bound = model.review_.interval
    assert lower_bound < accuracy < upper_bound < 0.95
    assert compute_unknown_rate(predictions) <= 0.1


def test_every_format_sample_is_classified(real_data, handful, examples):
    result = handful("classify", examples, real_data / "formats", "--encoder", "fast")
    assert (result.status, len(result.rows)) == (0, 184)


def test_team_outperforms_protonet_on_balanced_one_shot_episodes(real_data, handful, tmp_path):
    pytest.importorskip("torch")
    for path, label in zip(*select_images(real_data / "neu-steel", slice(25)), strict=True):
        (tmp_path / label).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / label)
    options = ("--method=protonet,team", "--encoder=fast", "--episodes=100", "--json")
    metrics = json.loads(handful("evaluate", tmp_path, *options).out)[1]["metrics"]
    assert metrics["difference"] > metrics["difference_ci95"]


def test_int8_preserves_features_of_line_drawings(real_data):
    paths = sorted(real_data.glob("omniglot/images_evaluation/*/character01/*_01.png"))[::3]
    name = ENCODERS["dinov2-small"].target
    backend = open_backend(name, "cpu")
    pixels = np.stack([load_pixels(path, backend.preprocessing) for path in paths])
    expected = open_backend(name, "cpu", "float32").encode(pixels)
    assert backend.precision.startswith("int")
    assert backend.compute_similarity(pixels, expected) > 0.97
    # Format 1 models store features with this larger error, so their images need the same graph.
    legacy_backend = open_backend(name, "cpu", "int8-for-photos")
    assert legacy_backend.compute_similarity(pixels, expected) < 0.95


def fit_anomaly_detector(paths):
    return FewShotClassifier("balanced").fit(paths, ["good"] * len(paths))


def get_global_weight(estimator):
    return estimator._model.predictor.detector.global_weight


def test_local_anomaly_is_detected_by_patch_scores(real_data):
    healthy = sorted((real_data / "field/coffee-leaf/healthy").iterdir())
    rusty = sorted((real_data / "field/coffee-leaf/rust").iterdir())
    model = fit_anomaly_detector(healthy[:60:10])
    good_scores = [prediction.novelty for prediction in model.classify(healthy[5:40:20])]
    defect_scores = [prediction.novelty for prediction in model.classify(rusty[:40:20])]
    assert get_global_weight(model) < 0.5
    assert max(good_scores) < min(defect_scores)


def test_other_species_are_detected_by_global_features(real_data):
    paths, _ = select_images(real_data / "cub100", slice(9), class_count=1)
    other_species = select_images(real_data / "cub100", slice(1), class_count=5)[0][1:]
    model = fit_anomaly_detector(paths[:5])
    assert get_global_weight(model) > 0.5
    assert compute_unknown_rate(model.classify(paths[5:])) <= 1 / 4
    assert compute_unknown_rate(model.classify(other_species)) >= 3 / 4
