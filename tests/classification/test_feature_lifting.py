"""Feature matrices whose classes differ only in norm."""

import itertools

import numpy as np
import pytest
from feature_helpers import fit_estimator, requires_torch

from handful import FewShotClassifier
from handful.onnx.session import open_session

pytestmark = pytest.mark.parametrize(
    ("method", "column_count"),
    [
        *itertools.product(["kernel-ridge", "ridge"], [1, 2, 40]),
        pytest.param("protonet", 1, marks=requires_torch),
    ],
)


@pytest.fixture
def model(method, column_count):
    features = np.array([1, 2, 3, 10, 11, 12, 25, 27, 26.0])[:, None].repeat(column_count, 1)
    return fit_estimator(features, np.repeat(["small", "medium", "large"], 3), method)


@pytest.fixture
def queries(column_count):
    return np.array([1.5, 11.5, 24], np.float32)[:, None].repeat(column_count, 1)


def test_classes_are_separated_by_norm(model, queries):
    assert model.predict(queries).tolist() == ["small", "medium", "large"]


def test_saved_model_applies_lift(model, queries, tmp_path):
    model.save(tmp_path / "model")
    actual = FewShotClassifier.load(tmp_path / "model").predict_proba(queries)
    np.testing.assert_allclose(actual, model.predict_proba(queries), atol=1e-3)


def test_exported_model_applies_lift(model, queries, tmp_path):
    model.export(tmp_path / "model.onnx")
    actual = open_session(tmp_path / "model.onnx").run(None, {"features": queries})[0]
    np.testing.assert_allclose(actual, model.predict_proba(queries), atol=1e-3)
