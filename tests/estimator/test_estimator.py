"""The inputs that `FewShotClassifier` accepts, and its errors for the others."""

import numpy as np
import pandas as pd
import pytest
from feature_helpers import create_clusters, create_task, fit_estimator, requires_torch
from helpers import COLORS, create_color_image
from PIL import Image
from sklearn.exceptions import NotFittedError

import handful as package
from handful import FewShotClassifier
from handful.core import examples as examples_module
from handful.utils.errors import InputError, SettingError


def test_predict_returns_labels_of_sorted_classes(model, photo_paths):
    assert model.classes_.tolist() == sorted(COLORS)
    assert model.predict(photo_paths).tolist() == [path.parent.name for path in photo_paths]


def test_probabilities_sum_to_one(model, photo_paths):
    np.testing.assert_allclose(model.predict_proba(photo_paths).sum(1), 1)


def test_paths_pil_images_and_arrays_have_equal_probabilities(model, photo_paths):
    expected = model.predict_proba(photo_paths)
    images = [Image.open(path) for path in photo_paths]
    for inputs in (images, np.stack(images), np.array([str(path) for path in photo_paths])):
        np.testing.assert_allclose(model.predict_proba(inputs), expected, atol=1e-5)


def test_confidence_matches_classify_command(model, examples, photos, photo_paths, handful):
    actual = [float(row["confidence"]) for row in handful("classify", examples, photos).rows]
    np.testing.assert_allclose(actual, model.predict_proba(photo_paths).max(1), atol=1e-5)


def test_probabilities_are_independent_of_other_images(model):
    image = create_color_image((120, 110, 40))
    others = [create_color_image(COLORS["blue"], seed) for seed in range(50)]
    actual = model.predict_proba([image, *others])[:1]
    np.testing.assert_allclose(actual, model.predict_proba([image]), atol=1e-5)


def test_predictions_are_independent_of_example_order():
    task = create_task(2)
    expected = fit_estimator(task.features, task.labels).classify(task.queries)
    assert fit_estimator(task.features[::-1], task.labels[::-1]).classify(task.queries) == expected


@pytest.mark.parametrize("classes", [[0, 7], ["ant", "bee"]], ids=str)
@pytest.mark.parametrize(
    "method",
    ["ridge", *(pytest.param(name, marks=requires_torch) for name in ("protonet", "team"))],
)
def test_probabilities_are_independent_of_label_type(method, classes):
    features, class_indices = create_clusters(class_count=2)
    labels = np.array(classes)[class_indices]
    model = fit_estimator(features, labels, method)
    expected = fit_estimator(features, class_indices, method).predict_proba(features)
    np.testing.assert_array_equal(model.predict_proba(features), expected)
    np.testing.assert_array_equal(model.predict(features), labels)


def test_fit_accepts_directory_series_data_frame_and_csv(
    model, labelled_paths, photo_paths, tmp_path
):
    paths, labels = labelled_paths
    table = pd.DataFrame({"Label": labels, "path": paths})
    table.to_csv(tmp_path / "table.csv", index=False)
    expected = model.classify(photo_paths)
    for arguments in ([table["path"], table["Label"]], [table], [str(tmp_path / "table.csv")]):
        assert FewShotClassifier().fit(*arguments).classify(photo_paths) == expected


def test_add_accepts_directory(model, photos):
    assert sum(model.add(photos).info()["counts"].values()) == 15


def test_fit_rejects_paths_without_labels(labelled_paths):
    paths, _ = labelled_paths
    with pytest.raises(InputError, match="labels are missing"):
        FewShotClassifier().fit(paths)


def test_fit_rejects_predictions_as_labels(model, photo_paths):
    with pytest.raises(InputError, match="own predictions"):
        model.fit(pd.DataFrame(model.classify(photo_paths)))


def test_fit_rejects_label_count_mismatch(labelled_paths):
    paths, labels = labelled_paths
    with pytest.raises(InputError, match="9 examples but 8 labels"):
        FewShotClassifier().fit(paths, labels[1:])


def test_fit_rejects_single_class_of_features():
    with pytest.raises(InputError, match="two classes"):
        fit_estimator(np.eye(3), ["same"] * 3)


@pytest.mark.parametrize("missing_label", [None, float("nan"), ""])
def test_fit_rejects_missing_label(missing_label):
    with pytest.raises(InputError, match="label"):
        fit_estimator(np.eye(3), ["a", missing_label, "b"])


@pytest.mark.parametrize(
    ("constant", "message"),
    [
        ("MAX_CLASSES", "4 classes exceed the limit of 3"),
        ("MAX_EXAMPLES", "8 examples exceed the limit of 3"),
    ],
)
def test_fit_checks_size_limit_before_reading_images(constant, message, monkeypatch):
    monkeypatch.setattr(examples_module, constant, 3)
    with pytest.raises(InputError, match=message):
        FewShotClassifier().fit(["missing.jpg"] * 8, [0, 1, 2, 3] * 2)


def test_predict_before_fit_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        FewShotClassifier().predict(["missing.jpg"])


def test_predict_rejects_path_outside_list(model, photo_paths):
    with pytest.raises(InputError, match="single image"):
        model.predict(photo_paths[0])


def test_predict_error_lists_every_unreadable_image(model, photo_paths):
    with pytest.raises(InputError, match=r"(?s)first\.png.*second\.png"):
        model.predict([photo_paths[0], "first.png", "second.png"])


def test_predict_accepts_empty_list(model):
    assert model.predict([]).shape == (0,)


def test_classify_rejects_coverage_above_one():
    features, labels = create_clusters()
    with pytest.raises(SettingError, match="between 0 and 1"):
        fit_estimator(features, labels).classify(features, coverage=90)


def test_every_public_name_resolves():
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
