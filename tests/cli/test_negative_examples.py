"""Negative examples, which are images of none of the classes."""

import json

import numpy as np
import pytest
from helpers import COLORS, write_classes

from handful import FewShotClassifier
from handful.onnx.session import open_session

pytestmark = pytest.mark.usefixtures("tiny_encoder")

ORANGE = (200, 75, 40)


def predict_unknown_flags(estimator, images):
    return [prediction.unknown for prediction in estimator.classify(images)]


@pytest.fixture
def features():
    """Features [100, 3, 32] of three classes, of which the last is close to the first."""
    generator = np.random.default_rng(0)
    centers = generator.normal(size=(3, 32)) + 1
    centers[2] = centers[0] + 0.4 * generator.normal(size=32)
    return (centers + 0.5 * generator.normal(size=(100, 3, 32))).astype(np.float32)


@pytest.fixture
def estimator(features):
    """An estimator with ten examples of each of the first two classes."""
    return FewShotClassifier(None).fit(features[:10, :2].reshape(20, -1), [0, 1] * 10)


def test_negative_examples_flag_similar_class(estimator, features):
    known_queries = features[10:, :2].reshape(-1, 32)
    unknown_queries = features[10:, 2]
    assert np.mean(predict_unknown_flags(estimator, unknown_queries)) < 0.5
    estimator.add(negatives=features[:10, 2])
    assert np.mean(predict_unknown_flags(estimator, unknown_queries)) > 0.8
    assert np.mean(predict_unknown_flags(estimator, known_queries)) < 0.1


def test_negative_examples_do_not_change_probabilities(estimator, features):
    queries = features[10:].reshape(-1, 32)
    expected = estimator.predict_proba(queries)
    estimator.add(negatives=features[:10, 2])
    np.testing.assert_allclose(estimator.predict_proba(queries), expected)


def test_save_and_export_preserve_unknown_flags(features, tmp_path):
    estimator = FewShotClassifier(None)
    estimator.fit(features[:10, :2].reshape(20, -1), [0, 1] * 10, negatives=features[:10, 2])
    estimator.save(tmp_path / "model")
    loaded = FewShotClassifier.load(tmp_path / "model")
    loaded.export(tmp_path / "model.onnx")
    queries = features.reshape(-1, 32)
    [exported_flags] = open_session(tmp_path / "model.onnx").run(["unknown"], {"features": queries})
    expected = predict_unknown_flags(estimator, queries)
    assert predict_unknown_flags(loaded, queries) == exported_flags.tolist() == expected


def test_fit_reads_negative_examples_from_unknown_directory(handful, examples, tmp_path):
    write_classes(examples, {"_unknown": ORANGE})
    assert "3 negative examples" in handful("fit", examples, "-o", tmp_path / "model").err
    info = json.loads(handful("info", tmp_path / "model", "--json").out)
    assert (len(info["classes"]), len(info["negatives"])) == (3, 3)


def test_predict_flags_image_similar_to_negative_examples(handful, examples, tmp_path):
    handful("fit", write_classes(examples, {"_unknown": ORANGE}), "-o", tmp_path / "model")
    colors = {"a": ORANGE, "b": COLORS["red"]}
    queries = write_classes(tmp_path / "queries", colors, count=1, first_seed=50)
    assert handful("predict", tmp_path / "model", queries).get_column("unknown") == [
        "true",
        "false",
    ]


def test_add_moves_example_to_negatives(examples):
    path = examples / "red/0.png"
    estimator = FewShotClassifier().fit(examples).add([path], ["unknown"])
    assert predict_unknown_flags(estimator, [path]) == [True]
    assert estimator.info()["counts"]["red"] == 2


def test_add_moves_negative_example_to_class(examples):
    path = examples / "red/0.png"
    estimator = FewShotClassifier().fit(examples).add([path], ["unknown"]).add([path], ["red"])
    assert predict_unknown_flags(estimator, [path]) == [False]
    assert (estimator.info()["counts"]["red"], estimator.info()["negatives"]) == (3, [])


def test_remove_deletes_negative_example(examples):
    write_classes(examples, {"_unknown": ORANGE})
    estimator = FewShotClassifier().fit(examples).remove(examples=[examples / "_unknown/1.png"])
    assert len(estimator.info()["negatives"]) == 2


def test_fit_rejects_only_negative_examples(handful, tmp_path):
    examples = write_classes(tmp_path / "examples", {"_unknown": ORANGE})
    result = handful("fit", examples, "-o", tmp_path / "model")
    assert result.status == 1
    assert "only negative examples" in result.err
