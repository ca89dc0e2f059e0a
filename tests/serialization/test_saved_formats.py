"""Saved image models of every format version since 3. Their queries are stored as features."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
from helpers import COLORS, create_color_image

from handful import FewShotClassifier
from handful.anomaly.patches import ImagePatches, PatchEncoder
from handful.core.inference import run_predictor
from handful.encoders.features import ImageFeatures
from handful.outputs.model_info import build_model_info
from handful.serialization import storage
from handful.serialization.manifest import VERSION
from handful.serialization.storage import read_model, restore_previous_model, save_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSION_3_FIXTURES = ["v3-cascade", "v3-names", "v3-anomaly"]
LATER_FIXTURES = ["v4-names", "v4-anomaly", "v4-one-class", "v5-one-class", "v5-open-set"]


def read_json(path):
    return json.loads(path.read_text())


def assert_recorded_predictions(directory, monkeypatch):
    model, expected = read_model(directory), read_json(directory / "expected.json")
    assert build_model_info(model).items() >= expected["info"].items()
    queries = ImageFeatures(safetensors.numpy.load_file(directory / "queries.safetensors"))
    if "threshold" in expected:  # This fixture records the detector and the classifier separately.
        assert model.predictor.detector.threshold.value == expected["threshold"]
        assert len(model.predictor.detector.bank.patches) == expected["bank_size"]
        batch = run_predictor(model.predictor.classifier, queries)
    elif scorer := model.predictor.patch_scorer:
        features = safetensors.numpy.load_file(directory / "patches.safetensors")["levels"]
        patches = [ImagePatches(image_features, (1, 1)) for image_features in features]
        monkeypatch.setattr(PatchEncoder, "map_images", lambda _, score, *__: map(score, patches))
        batch = model.predict(queries, dict(enumerate(scorer.compute_patch_scores([]))))
    else:
        batch = model.predict(queries)
    for actual, row in zip(batch.to_predictions().values(), expected["answers"], strict=True):
        *fields, confidence, novelty = row  # Version 3 fixtures have no verdict.
        assert [actual.label, actual.unknown, actual.candidates, actual.verdict][
            : len(fields)
        ] == fields
        assert [actual.confidence, actual.novelty] == pytest.approx([confidence, novelty], abs=1e-3)


@pytest.fixture(params=VERSION_3_FIXTURES + LATER_FIXTURES)
def model_directory(request, tmp_path):
    return shutil.copytree(FIXTURES / f"model-{request.param}", tmp_path / "model")


def test_saved_model_gives_recorded_predictions(model_directory, monkeypatch):
    assert_recorded_predictions(model_directory, monkeypatch)


def test_saving_upgrades_format_without_changing_predictions(model_directory, monkeypatch):
    save_model(read_model(model_directory), model_directory, overwrite=True)
    assert read_json(model_directory / "model.json")["version"] == VERSION
    assert_recorded_predictions(model_directory, monkeypatch)


@pytest.mark.parametrize("name", ["v3-cascade", "v4-one-class"])
def test_undo_restores_earlier_format(name, tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURES / f"model-{name}", tmp_path / "model")
    version = read_json(directory / "model.json")["version"]
    save_model(read_model(directory), directory, overwrite=True)
    restore_previous_model(directory)
    assert read_json(directory / "model.json")["version"] == version
    assert_recorded_predictions(directory, monkeypatch)


@pytest.mark.parametrize("name", ["one-class", "open-set"])
def test_current_format_writes_same_keys_and_arrays_as_its_fixture(name, tmp_path):
    fixture = FIXTURES / f"model-v{VERSION}-{name}"
    save_model(read_model(fixture), tmp_path / "model")
    assert read_json(tmp_path / "model" / "model.json") == read_json(fixture / "model.json")


@pytest.fixture
def version_4_classifier(tiny_encoder, tmp_path, monkeypatch):
    """A model without content identifiers, whose last in-memory example has the wrong label."""
    images = [
        create_color_image(COLORS[name], seed) for name in ("red", "green") for seed in range(6)
    ]
    labels = ["red"] * 6 + ["green"] * 5 + ["red"]
    serialize_model = storage.serialize_model

    def serialize_without_content_ids(*arguments):
        manifest, arrays = serialize_model(*arguments)
        return manifest, {
            name: array for name, array in arrays.items() if "content_ids" not in name
        }

    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 4)
        patch.setattr(storage, "serialize_model", serialize_without_content_ids)
        FewShotClassifier().fit(images, labels).save(tmp_path / "model")
    return FewShotClassifier.load(tmp_path / "model"), images[-1]


def test_version_4_example_keeps_its_own_label_beside_new_examples(version_4_classifier):
    classifier, mislabelled_image = version_4_classifier
    classifier.add([create_color_image(COLORS["blue"])], ["blue"])
    assert classifier.predict([mislabelled_image]).tolist() == ["red"]


def test_version_4_example_is_relabelled_by_add(version_4_classifier):
    classifier, mislabelled_image = version_4_classifier
    classifier.add([mislabelled_image], ["green"])
    assert classifier.info()["counts"] == {"green": 6, "red": 6}
