"""Calibrated confidence and prediction sets."""

import itertools

import numpy as np
import pytest
from feature_helpers import compute_unknown_rate, create_task, fit_estimator

from handful.classification.calibration import Calibration, compute_calibration_error
from handful.classification.cross_validation import OutOfFoldScores
from handful.core.arrays import softmax

PROBABILITIES = np.array([[0.6, 0.32, 0.05, 0.03]])


@pytest.fixture(
    scope="module", params=list(itertools.product(["kernel-ridge", "ridge"], [1.5, 2.5])), ids=str
)
def labelled_predictions(request):
    """Pairs of a prediction and the true label, over 40 tasks with overlapping classes."""
    method, noise = request.param
    pairs = []
    for seed in range(40):
        task = create_task(noise, seed=seed)
        predictions = fit_estimator(task.features, task.labels, method).classify(task.queries)
        pairs += zip(predictions, task.targets, strict=True)
    return pairs


def test_confidence_is_calibrated(labelled_predictions):
    confidences = np.array([row.confidence for row, _ in labelled_predictions])
    is_correct = np.array([row.label == target for row, target in labelled_predictions])
    assert compute_calibration_error(confidences, is_correct) < 0.06


def test_candidates_reach_coverage_with_few_classes(labelled_predictions):
    assert np.mean([target in row.candidates for row, target in labelled_predictions]) > 0.87
    assert np.mean([len(row.candidates) for row, _ in labelled_predictions]) < 3


def test_first_candidate_is_label(labelled_predictions):
    assert all(row.candidates[0] == row.label for row, _ in labelled_predictions)


def test_images_of_known_classes_are_rarely_unknown(labelled_predictions):
    assert compute_unknown_rate(row for row, _ in labelled_predictions) < 0.1


def fit_calibration(true_logits, distorted_logits, generator):
    """Fit a calibration of `distorted_logits`, with labels sampled from `true_logits`."""
    labels = np.array([generator.choice(len(row), p=row) for row in softmax(true_logits)])
    rows = np.arange(len(labels))
    scores = OutOfFoldScores(rows, labels, distorted_logits, np.zeros(len(labels)))
    return Calibration.fit(scores, log_gain_std=0.8)


def test_gain_corrects_overconfident_logits():
    generator = np.random.default_rng(0)
    logits = 2 * generator.normal(size=(800, 4))
    assert fit_calibration(logits, 3 * logits, generator).gain == pytest.approx(1 / 3, rel=0.15)


def test_margin_exponent_corrects_overconfidence_at_large_margins():
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(1000, 10)) * generator.uniform(0.5, 4, (1000, 1))
    distorted = logits * (logits.max(1) - logits.mean(1))[:, None] / 4
    calibration = fit_calibration(logits, distorted, generator)
    assert calibration.margin_exponent == pytest.approx(0.5, abs=0.11)
    np.testing.assert_allclose(
        calibration.compute_probabilities(distorted), softmax(logits), atol=0.12
    )


@pytest.mark.parametrize(("coverage", "expected_size"), [(0.5, 1), (0.9, 3), (0.95, 4)])
def test_prediction_set_is_conformal_with_enough_examples(coverage, expected_size):
    # With 19 scores, a coverage of 0.9 selects the second smallest as the threshold.
    calibration = Calibration(true_class_probabilities=(0.01, 0.04, *[0.9] * 17))
    assert calibration.compute_prediction_sets(PROBABILITIES, coverage).sum() == expected_size


@pytest.mark.parametrize(("coverage", "expected_size"), [(0.5, 1), (0.9, 2), (0.95, 3), (0.99, 4)])
def test_prediction_set_is_cumulative_without_examples(coverage, expected_size):
    assert Calibration().compute_prediction_sets(PROBABILITIES, coverage).sum() == expected_size
