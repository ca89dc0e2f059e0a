"""The everyday commands with torch heads, and with runs and timm weights as encoders."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import create_color_image, save_image
from research_helpers import TINY_BACKBONE, load_best_weights, make_gaussian_clusters
from saved_model_helpers import (
    FIXTURES,
    assert_export_matches_model,
    assert_predictions_match,
    read_expected_outputs,
    read_manifest_fields,
    run_exported_graph,
    write_ambiguous_images,
    write_square_images,
)

from handful import FewShotClassifier
from handful.cli import main

pytestmark = pytest.mark.usefixtures("tiny_encoder")

TWO_STEPS = {"train.steps": 2, "train.validate_every": 0}


@pytest.fixture
def queries(tmp_path):
    return write_ambiguous_images(tmp_path / "queries")


@pytest.fixture
def weights_directory(tmp_path):
    """A timm model in the Hub's layout, with a non-default normalization mean."""
    network = timm.create_model(TINY_BACKBONE, pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3)})
    timm.models._hub.save_for_hf(network, tmp_path / "weights", safe_serialization=True)
    return tmp_path / "weights"


def get_preprocessing_fields(model_directory):
    return read_manifest_fields(model_directory)["encoder"]["networks"][0]["preprocessing"]


@pytest.mark.parametrize("method", ["protonet", "team", "team:bisim=false:scale=3"])
def test_classify_with_torch_head_predicts_correct_labels(handful, examples, photos, method):
    result = handful("classify", examples, photos, "--method", method)
    assert result.status == 0
    assert len(result.rows) == 6
    for row in result.rows:
        assert row["label"] == Path(row["path"]).parent.name
        assert 1 / 3 < float(row["confidence"]) <= 1
    assert ("uncalibrated" in result.err) == method.startswith("team")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--method=team:bism=false", "Did you mean 'team:bisim'"),
        ("--device=gpu", "Unknown device 'gpu'"),
        ("--device=cuda:99", "not available"),
    ],
)
def test_classify_rejects_invalid_torch_option(handful, examples, photos, option, message):
    result = handful("classify", examples, photos, option)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_torch_allocation_failure_is_reported_without_traceback(handful, monkeypatch):
    monkeypatch.setattr(main, "app", lambda *_, **__: torch.ones(2**56))
    result = handful()
    assert result.status == 1
    assert result.err.startswith("Error: Ran out of memory.")


def test_weights_directory_can_move_after_fit(
    handful, weights_directory, examples, queries, tmp_path
):
    model = tmp_path / "model"
    assert handful("fit", examples, "-o", model, "--encoder", weights_directory).status == 0
    assert get_preprocessing_fields(model)["mean"] == [0.1, 0.2, 0.3]
    expected = handful("predict", model, queries).rows
    moved = weights_directory.rename(tmp_path / "moved")
    assert "--encoder" in handful("predict", model, queries).err
    assert handful("predict", model, queries, "--encoder", moved).rows == expected != []


def test_changed_weights_directory_is_rejected(
    handful, weights_directory, examples, queries, tmp_path
):
    model = tmp_path / "model"
    handful("fit", examples, "-o", model, "--encoder", weights_directory)
    other_weights = timm.create_model(TINY_BACKBONE).state_dict()
    safetensors.torch.save_file(other_weights, weights_directory / "model.safetensors")
    for command in ("predict", "add"):
        result = handful(command, model, queries, "--encoder", weights_directory)
        assert (result.status, result.out) == (1, "")
        assert "differ from those" in result.err


def test_pickled_weights_are_rejected(handful, weights_directory, examples, queries):
    (weights_directory / "model.safetensors").rename(weights_directory / "pytorch_model.bin")
    result = handful("classify", examples, queries, "--encoder", weights_directory)
    assert "Pickled weights are never loaded" in result.err


@pytest.mark.parametrize("method", ["logistic", "matching"])
def test_exported_torch_head_matches_model(handful, examples, tmp_path, method):
    model = tmp_path / "model"
    graph_path = tmp_path / "model.onnx"
    handful("fit", examples, "-o", model, "--method", method)
    assert handful("export", model, "-o", graph_path).status == 0
    assert_export_matches_model(graph_path, model, write_square_images(tmp_path / "square"))
    assert str(Path(__file__).parents[3]).encode() not in graph_path.read_bytes()


def test_exported_run_backbone_matches_model(handful, examples, tmp_path):
    model = tmp_path / "model"
    handful("fit", examples, "-o", model, "--encoder", FIXTURES / "run-v1", "--method=kernel-ridge")
    assert handful("export", model, "-o", tmp_path / "model.onnx").status == 0
    size = get_preprocessing_fields(model)["size"]
    path = save_image(create_color_image((120, 120, 40), size=(size, size)), tmp_path / "a.png")
    expected = FewShotClassifier.load(model).predict_proba([path])
    actual = run_exported_graph(tmp_path / "model.onnx", [path])
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize(
    "method", ["ridge", "protonet", "simpleshot", "team:metric=false:bisim=false"]
)
def test_inductive_head_round_trips_through_save(method, tmp_path):
    data = make_gaussian_clusters(class_count=3, class_size=8, noise=1.5)
    features = data.x.numpy()
    estimator = FewShotClassifier(None, method).fit(features[::2], data.y.numpy()[::2])
    estimator.save(tmp_path / "model")
    actual = FewShotClassifier.load(tmp_path / "model").predict_proba(features)
    np.testing.assert_allclose(actual, estimator.predict_proba(features), atol=1e-4)


def test_old_format_with_torch_head_accepts_new_class():
    estimator = FewShotClassifier.load(FIXTURES / "model-v1-protonet")
    estimator.add(read_expected_outputs("model-v1-protonet")["queries"][:1], ["new"])
    assert len(estimator.classes_) == 4


@pytest.mark.parametrize("recipe", ["relation-omniglot", "gcr-omniglot"])
def test_saved_run_head_matches_classify(handful, train, examples, queries, tmp_path, recipe):
    train(recipe=recipe, changes=TWO_STEPS)
    result = handful("fit", examples, "-o", tmp_path / "model", "--encoder", tmp_path / "run")
    assert result.status == 0, result.err
    expected = handful("classify", examples, queries, "--encoder", tmp_path / "run").rows
    assert_predictions_match(handful("predict", tmp_path / "model", queries).rows, expected, 5e-3)


def test_relation_net_uses_batch_norm_statistics_of_examples(train, examples, queries, tmp_path):
    """Neither the other queries nor the running statistics from training affect a prediction."""
    train(recipe="relation-omniglot")
    run = tmp_path / "run"
    paths = sorted(examples.rglob("*.png"))
    labels = [path.parent.name for path in paths]
    query_paths = sorted(queries.rglob("*.png"))
    estimator = FewShotClassifier(run)
    expected = estimator.fit(paths, labels).predict_proba(query_paths)
    assert np.ptp(expected, axis=0).max() > 1e-5
    np.testing.assert_allclose(estimator.predict_proba(query_paths[:1]), expected[:1], atol=1e-5)

    shifted_weights = {
        name: tensor + 3 if "running" in name else tensor
        for name, tensor in load_best_weights(run).items()
    }
    (run / "best.safetensors").write_bytes(safetensors.torch.save(shifted_weights))
    actual = estimator.fit(paths, labels).predict_proba(query_paths)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize(("method", "hint"), [("tim", "classify"), ("maml", "handful train")])
def test_fit_rejects_unsavable_method(handful, examples, tmp_path, method, hint):
    result = handful("fit", examples, "-o", tmp_path / "model", "--method", method)
    assert result.status == 2
    assert hint in result.err
    assert not (tmp_path / "model").exists()


def test_fit_rejects_run_that_adapts_its_network(handful, train, examples, tmp_path):
    train(recipe="maml-omniglot", changes=TWO_STEPS)
    result = handful("fit", examples, "-o", tmp_path / "model", "--encoder", tmp_path / "run")
    assert result.status == 2
    assert "classify" in result.err
    assert not (tmp_path / "model").exists()
