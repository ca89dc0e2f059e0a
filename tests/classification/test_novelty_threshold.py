"""The novelty threshold, above which an image is unknown."""

import numpy as np
import pytest
from feature_helpers import (
    FEATURE_COUNT,
    compute_unknown_rate,
    create_examples,
    create_request,
    create_task,
    fit_estimator,
)

from handful.classification.cascade import CascadeClassifier
from handful.core.arrays import normalize_features
from handful.core.inference import run_predictor
from handful.encoders.features import ImageFeatures

AXES = np.eye(128)
TWO_VIEWS = {"siglip.pool": 1.0, "dino.texture": 1.0}
SINGLE_VIEW = {"siglip.pool": 1.0}
# The class indices of the typical and of the atypical examples, and the view priors.
ATYPICAL_TASKS = {
    "1-shot": (list(range(8)), [0, 1], TWO_VIEWS),
    "2-shot": ([0, 1, 2, 3] * 2, [0, 1], TWO_VIEWS),
    "5-shot": ([0, 1, 2, 3] * 5, [0, 1], TWO_VIEWS),
    "5-shot, single view": ([0, 1, 2, 3] * 5, [0, 1], SINGLE_VIEW),
    "atypical classes": (list(range(8)), [8, 9], TWO_VIEWS),
}


def create_features(class_indices, domains, seed, offset=0):
    """Return features with an axis for the class, one for the domain, and one common to all."""
    generator = np.random.default_rng(seed)
    centers = AXES[-1] + AXES[domains] + 0.5 * AXES[10 + np.asarray(class_indices)] + offset
    views = {
        view: normalize_features(centers + 0.04 * generator.normal(size=centers.shape), np.float32)
        for view in TWO_VIEWS
    }
    return ImageFeatures(views)


def fit_classifier(class_indices, domains, priors=TWO_VIEWS):
    examples = create_examples(create_features(class_indices, domains, seed=0), class_indices)
    return CascadeClassifier.fit(create_request(examples, [priors]))[0]


def fit_threshold(class_indices, domains):
    return fit_classifier(class_indices, domains).stages[-1].novelty_threshold


@pytest.mark.parametrize(("shots", "min_detection_rate"), [(1, 0.5), (5, 0.9)])
def test_threshold_separates_out_of_distribution_features(shots, min_detection_rate):
    task = create_task(0.6, shots)
    model = fit_estimator(task.features, task.labels)
    inliers = model.classify(task.queries)
    outliers = model.classify(np.random.default_rng(1).normal(size=(100, FEATURE_COUNT)))
    assert compute_unknown_rate(inliers) <= 0.1
    assert compute_unknown_rate(outliers) >= min_detection_rate
    assert max(row.novelty for row in inliers) < np.median([row.novelty for row in outliers])


@pytest.mark.parametrize("task_name", ATYPICAL_TASKS)
def test_threshold_is_robust_to_atypical_examples(task_name):
    typical, atypical, priors = ATYPICAL_TASKS[task_name]
    classifier = fit_classifier(typical + atypical, [*[0] * len(typical), 2, 3], priors)
    inliers = create_features(np.resize(typical, 100), [0] * 100, seed=1)
    outliers = create_features([20] * 100, [1] * 100, seed=2, offset=0.3 * AXES[0])
    assert run_predictor(classifier, inliers).unknown.mean() <= 0.1
    assert run_predictor(classifier, outliers).unknown.mean() > 0.9


def test_image_similar_to_atypical_example_is_known():
    classifier = fit_classifier([0, 1, 2, 3] * 2 + [0], [0] * 8 + [2])
    assert not run_predictor(classifier, create_features([0] * 20, [2] * 20, seed=1)).unknown.any()


def test_one_shot_threshold_rises_with_class_count():
    assert fit_threshold(range(10), [0] * 10) > fit_threshold(range(3), [0] * 3) + 0.02


def test_one_shot_threshold_of_unrelated_classes_is_below_one():
    assert fit_threshold([0, 1, 2, 3], [2, 3, 4, 5]) < 1
