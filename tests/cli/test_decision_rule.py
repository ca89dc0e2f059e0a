"""Class costs, and the rule that an example is predicted with its own label."""

import json
import shutil

import numpy as np
import pytest
from helpers import COLORS, create_color_image, save_image

from handful import FewShotClassifier
from handful.onnx.session import open_session

pytestmark = pytest.mark.usefixtures("tiny_encoder")


def create_clusters(class_count, noise):
    """Return the features and the labels of Gaussian clusters with 20 rows each."""
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(class_count), 20)
    centers = generator.normal(size=(class_count, 16))
    features = centers[labels] + noise * generator.normal(size=(len(labels), 16))
    return features.astype(np.float32), labels


@pytest.fixture
def ambiguous_image(tmp_path):
    return save_image(create_color_image((122, 118, 40)), tmp_path / "ambiguous.png")


@pytest.fixture
def ranking(handful, examples, ambiguous_image):
    """Pairs of a class and its probability for `ambiguous_image`, the most probable first."""
    [row] = handful("classify", examples, ambiguous_image, "--probabilities").rows
    pairs = [(name, float(row[f"probability_{name}"])) for name in COLORS]
    return sorted(pairs, key=lambda pair: -pair[1])


def test_label_without_costs_is_most_probable_class(handful, examples, ambiguous_image, ranking):
    assert handful("classify", examples, ambiguous_image).get_column("label") == [ranking[0][0]]
    assert sum(probability for _, probability in ranking) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("factor", "expected_rank"), [(0.9, 0), (1.1, 1)])
def test_label_minimizes_expected_cost(
    handful, examples, ambiguous_image, ranking, factor, expected_rank
):
    (_, top_probability), (second_class, second_probability), _ = ranking
    cost = factor * top_probability / second_probability
    [row] = handful("classify", examples, ambiguous_image, "--cost", f"{second_class}={cost}").rows
    assert (row["label"], float(row["confidence"])) == ranking[expected_rank]
    assert json.loads(row["candidates"])[0] == row["label"]
    estimator = FewShotClassifier(costs={second_class: cost}).fit(examples)
    assert estimator.predict([ambiguous_image]).tolist() == [row["label"]]


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ("red", "as in crack=10"),
        ("red=0", "positive"),
        ("red=nan", "positive"),
        ("reed=2", "Did you mean 'red'"),
    ],
)
def test_invalid_cost_is_rejected(handful, examples, photos, cost, message):
    result = handful("classify", examples, photos, "--cost", cost)
    assert result.status == 2
    assert message in result.err


def test_export_applies_costs(tmp_path):
    features, labels = create_clusters(class_count=3, noise=2.0)
    estimator = FewShotClassifier(None, costs={1: 20}).fit(features[::4], labels[::4])
    estimator.export(tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    probabilities, exported_labels = session.run(["probabilities", "label"], {"features": features})
    assert exported_labels.tolist() == estimator.predict(features).tolist()
    assert (exported_labels != probabilities.argmax(1)).any()


@pytest.mark.parametrize("method", ["kernel-ridge", "ridge", "protonet"])
def test_example_label_overrides_neighbors(method, tmp_path):
    if method == "protonet":
        pytest.importorskip("torch")
    features, labels = create_clusters(class_count=2, noise=0.05)
    labels[0] = 1
    estimator = FewShotClassifier(None, method).fit(features, labels)
    assert estimator.predict(features).tolist() == labels.tolist()
    estimator.export(tmp_path / "model.onnx")
    probabilities = open_session(tmp_path / "model.onnx").run(None, {"features": features})[0]
    assert probabilities.argmax(1).tolist() == labels.tolist()


def test_example_label_overrides_costs_for_copied_file(examples, tmp_path):
    copied_example = shutil.copy(examples / "red/0.png", tmp_path / "copy.png")
    new_image = create_color_image(COLORS["red"], 50)
    estimator = FewShotClassifier(costs={"green": 1e200}).fit(examples)
    assert estimator.predict([copied_example, new_image]).tolist() == ["red", "green"]
