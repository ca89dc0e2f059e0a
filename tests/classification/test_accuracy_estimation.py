"""Accuracy estimates, from cross-validation and from the confidences of predictions."""

import numpy as np
import pytest
from feature_helpers import create_clusters, create_task, fit_estimator

from handful.classification.accuracy_estimation import (
    AccuracyEstimate,
    ConfidenceSum,
    compute_effective_sample_size,
    compute_wilson_interval,
)


@pytest.mark.parametrize(
    ("proportion", "sample_size", "expected"), [(0.5, 100, (0.4038, 0.5962)), (1, 25, (0.8668, 1))]
)
def test_wilson_interval_matches_reference_values(proportion, sample_size, expected):
    assert compute_wilson_interval(proportion, sample_size) == pytest.approx(expected, abs=1e-4)


def test_effective_sample_size_does_not_exceed_sample_size():
    assert compute_effective_sample_size(2, ways=7, singleton_count=6) == 2


@pytest.mark.parametrize("noise", [1.5, 3])
def test_cross_validated_accuracy_matches_test_accuracy(noise):
    errors = []
    for seed in range(30):
        task = create_task(noise, seed=seed)
        model = fit_estimator(task.features, task.labels)
        errors.append(model.review_.accuracy - model.score(task.queries, task.targets))
    assert abs(np.mean(errors)) < 0.05


def test_cross_validated_accuracy_accounts_for_singleton_classes():
    errors = []
    large_class_biases = []
    for seed in range(10):
        task = create_task(2, shots=[50, 1], ways=10, queries_per_class=60, seed=seed)
        model = fit_estimator(task.features, task.labels)
        is_correct = model.predict(task.queries) == task.targets
        errors.append(model.review_.accuracy - is_correct.mean())
        large_class_biases.append(is_correct[task.targets % 2 == 0].mean() - is_correct.mean())
    assert abs(np.mean(errors)) < 0.06 < abs(np.mean(large_class_biases))


def estimate_correct_count(example_confidence):
    """Estimate for 100 predictions with a mean confidence of 0.9."""
    known = ConfidenceSum(100, 90)
    estimate = AccuracyEstimate.from_confidences(known, ConfidenceSum(), 30, example_confidence)
    return estimate.correct_count


@pytest.mark.parametrize("example_confidence", [0.9, 0.97])
def test_estimate_is_confidence_sum_if_examples_are_not_harder(example_confidence):
    assert estimate_correct_count(example_confidence) == 90


def test_estimate_rises_with_difficulty_of_examples():
    assert 90 < estimate_correct_count(0.8) < estimate_correct_count(0.6) < 97


def test_estimate_corrects_selection_bias_of_uncertainty_sampling():
    corrected_errors = []
    uncorrected_errors = []
    for seed in range(6):
        features, labels = create_clusters(6, class_size=60, noise=2.2, seed=seed)
        is_labelled = np.arange(len(labels)) % 60 < 3
        for _ in range(5):
            model = fit_estimator(features[is_labelled], labels[is_labelled])
            confidences = model.predict_proba(features).max(1)
            is_labelled[np.where(is_labelled, np.inf, confidences).argsort()[:20]] = True
        model = fit_estimator(features[is_labelled], labels[is_labelled])
        confidences = model.predict_proba(features[~is_labelled]).max(1)
        known = ConfidenceSum(len(confidences), confidences.sum())
        estimate = AccuracyEstimate.from_confidences(
            known, ConfidenceSum(), is_labelled.sum(), model.review_.mean_confidence
        )
        accuracy = model.score(features[~is_labelled], labels[~is_labelled])
        corrected_errors.append(estimate.correct_count / estimate.image_count - accuracy)
        uncorrected_errors.append(confidences.mean() - accuracy)
    assert abs(np.mean(corrected_errors)) < min(0.03, abs(np.mean(uncorrected_errors)))


@pytest.mark.parametrize(
    ("unknown_count", "has_negatives", "expected"),
    [(5, False, 90), (55, False, 45), (55, True, 90)],
)
def test_excess_unknown_images_are_errors_unless_model_has_negatives(
    unknown_count, has_negatives, expected
):
    known = ConfidenceSum(100 - unknown_count, 0.9 * (100 - unknown_count))
    unknown = ConfidenceSum(unknown_count, 0.9 * unknown_count)
    estimate = AccuracyEstimate.from_confidences(known, unknown, 30, has_negatives=has_negatives)
    assert estimate.correct_count == pytest.approx(expected)
