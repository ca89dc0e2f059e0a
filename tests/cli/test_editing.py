"""The commands `info`, `rename` and `remove`, and the equivalent estimator methods."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from handful import FewShotClassifier
from handful.serialization import storage
from handful.utils.errors import InputError


@pytest.fixture
def model(handful, tiny_encoder, examples, tmp_path):
    assert handful("fit", examples, "-o", tmp_path / "model").status == 0
    return tmp_path / "model"


def assert_equals_new_fit(handful, model, examples, photos):
    """Assert that `model` has the output of a new model fitted to the current `examples`."""
    new_model = model.with_name("new model")
    handful("fit", examples, "-o", new_model)
    expected = handful("predict", new_model, photos)
    assert expected.rows
    assert handful("predict", model, photos) == expected


def read_model_files(model):
    return {path.name: path.read_bytes() for path in model.iterdir() if path.name != ".lock"}


def test_info_json_lists_classes_and_examples(handful, model, examples):
    info = json.loads(handful("info", model, "--json").out)
    assert info["classes"] == ["blue", "green", "red"]
    assert info["examples"]["red"] == [str(examples / "red" / f"{index}.png") for index in range(3)]


def test_info_json_equals_estimator_info(handful, model):
    info = json.loads(handful("info", model, "--json").out)
    estimator = FewShotClassifier.load(model)
    assert info == estimator.info()
    assert info["review"]["near_copies"] == estimator.review_.near_copies > 0


def test_info_prints_class_sizes_and_encoder(handful, model):
    result = handful("info", model)
    assert result.rows[0] == {"class": "blue", "examples": "3"}
    assert FewShotClassifier.load(model).info()["encoder"] in result.err


def test_info_examples_option_prints_paths_and_labels(handful, model, examples):
    rows = handful("info", model, "--examples").rows
    assert rows[-1] == {"path": str(examples / "red" / "2.png"), "label": "red"}


def test_rename_equals_new_fit(handful, model, examples, photos):
    assert "Renamed" in handful("rename", model, "red", "Apple").err
    (examples / "red").rename(examples / "Apple")
    assert_equals_new_fit(handful, model, examples, photos)


def test_rename_can_change_only_letter_case(handful, model):
    handful("rename", model, "red", "Red")
    assert FewShotClassifier.load(model).classes_.tolist() == ["Red", "blue", "green"]


def test_rename_to_variant_spelling_merges_classes(handful, model, examples, photos):
    assert "Merged" in handful("rename", model, "red", "Blue ").err
    (examples / "red").rename(examples / "blue" / "formerly red")
    assert_equals_new_fit(handful, model, examples, photos)


def test_remove_finds_deleted_and_moved_examples(handful, model, examples, photos, tmp_path):
    shutil.rmtree(examples / "green")
    deleted = examples / "red" / "0.png"
    deleted.unlink()
    moved = (examples / "blue" / "1.png").rename(tmp_path / "moved.png")
    result = handful("remove", model, "--class", "green", "--example", deleted, "--example", moved)
    assert "Examples removed: 5." in result.err
    assert_equals_new_fit(handful, model, examples, photos)


def test_remove_drops_class_without_remaining_examples(handful, model, examples):
    assert "Classes removed: red." in handful("remove", model, "--example", examples / "red").err


@pytest.mark.parametrize(
    ("command", "arguments", "status", "message"),
    [
        ("rename", ["rde", "x"], 2, "Did you mean 'red'?"),
        ("rename", ["red", " "], 2, "empty"),
        ("remove", [], 2, "--class"),
        ("remove", ["--example", ""], 2, "empty"),
        ("remove", ["--class=red", "--class=blue", "--class=green"], 1, "no class"),
        ("remove", ["--class", "red", "--example", "other.png"], 1, "other.png"),
    ],
)
def test_invalid_edit_leaves_model_unchanged(handful, model, command, arguments, status, message):
    original_files = read_model_files(model)
    result = handful(command, model, *arguments)
    assert result.status == status
    assert message in result.err
    assert read_model_files(model) == original_files


def test_interrupted_edit_leaves_model_unchanged(handful, model, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(storage, "write_manifest", raise_interrupt)
    assert handful("remove", model, "--class", "red").status == 130
    assert FewShotClassifier.load(model).classes_.tolist() == ["blue", "green", "red"]


def test_estimator_removes_in_memory_example(tiny_encoder, examples, photos):
    paths = sorted(examples.glob("*/*.png"))
    images = [np.asarray(Image.open(path)) for path in paths]
    labels = [path.parent.name for path in paths]
    queries = sorted(photos.glob("*/*.png"))
    edited = FewShotClassifier().fit(images, labels).remove(examples=[images[0]])
    expected = FewShotClassifier().fit(images[1:], labels[1:]).predict_proba(queries)
    np.testing.assert_array_equal(edited.predict_proba(queries), expected)
    with pytest.raises(InputError, match="not among"):
        edited.remove(examples=[images[0]])


def test_edits_preserve_integer_labels(handful, tmp_path):
    features = np.random.default_rng(0).normal(size=(20, 4))
    labels = np.arange(20) % 4
    FewShotClassifier(None).fit(features, labels).save(tmp_path / "model")
    handful("rename", tmp_path / "model", "0", "7")
    edited = FewShotClassifier.load(tmp_path / "model").remove(classes=1).rename(2, 3)
    assert edited.classes_.tolist() == [3, 7]

    remaining = labels != 1
    refitted = FewShotClassifier(None).fit(features[remaining], np.where(labels, 3, 7)[remaining])
    np.testing.assert_allclose(
        edited.predict_proba(features), refitted.predict_proba(features), atol=1e-6
    )
