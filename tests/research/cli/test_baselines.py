"""The research methods as heads of `classify`, `fit` and `predict`."""

from pathlib import Path

import pytest


def assert_labels_match_directories(outcome):
    assert outcome.status == 0, outcome.err
    expected = [Path(row["path"]).parent.name for row in outcome.rows]
    assert [row["label"] for row in outcome.rows] == expected


@pytest.mark.parametrize("method", ["baseline-plus-plus", "meta-baseline", "r2d2", "metaoptnet"])
def test_training_free_method_classifies_frozen_features(
    handful, tiny_encoder, examples, photos, method
):
    assert_labels_match_directories(handful("classify", examples, photos, "--method", method))


@pytest.mark.parametrize("command", ["classify", "evaluate"])
@pytest.mark.parametrize(
    "method",
    [
        "anil",
        "deepbdc",
        "feat",
        "frn",
        "gcr",
        "meta-sgd",
        "relation",
        "relation-zero-shot",
        "siamese",
        "tadam",
    ],
)
def test_trainable_method_rejects_frozen_features(handful, examples, command, method):
    paths = (examples, examples) if command == "classify" else (examples,)
    outcome = handful(command, *paths, "--method", method)
    assert outcome.status == 2
    assert "must be trained" in outcome.err


def test_feature_map_run_works_in_classify_predict_and_export(
    train, handful, examples, photos, tmp_path
):
    overrides = {"data.size": 32, "method.penalty": 1, "method.scale": 1, "train.steps": 2}
    overrides["train.validate_every"] = 0
    assert train(recipe="frn-mini-imagenet", changes=overrides).status == 0
    encoder_option = ("--encoder", tmp_path / "run")
    model_directory = tmp_path / "model"
    assert_labels_match_directories(handful("classify", examples, photos, *encoder_option))
    assert handful("fit", examples, *encoder_option, "--output", model_directory).status == 0
    assert_labels_match_directories(handful("predict", model_directory, photos))
    assert handful("export", model_directory, "--output", tmp_path / "model.onnx").status == 0
