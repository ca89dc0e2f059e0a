"""Label error detection, on overlapping Gaussian classes."""

import numpy as np
import pytest
from feature_helpers import create_clusters, fit_estimator


def create_labelled_features(seed, noise=1.8):
    return create_clusters(class_count=10, class_size=15, noise=noise, seed=seed)


def find_issue_rows(features, labels):
    issues = fit_estimator(features, labels).review_.suspects
    return [int(issue.example.removeprefix("example ")) for issue in issues]


@pytest.mark.parametrize("error_count", [5, 15])
def test_label_errors_are_detected_with_few_false_positives(error_count):
    recalls = []
    false_positive_counts = []
    for seed in range(5):
        features, labels = create_labelled_features(seed)
        generator = np.random.default_rng(seed)
        rows = generator.permutation(len(labels))[:error_count]
        labels[rows] = (labels[rows] + generator.integers(1, 10, error_count)) % 10
        is_true_positive = np.isin(find_issue_rows(features, labels), rows)
        recalls.append(is_true_positive.sum() / error_count)
        false_positive_counts.append((~is_true_positive).sum())
    assert np.mean(recalls) >= 0.8
    assert np.mean(false_positive_counts) < 6


def test_correct_labels_are_rarely_reported():
    issue_counts = [len(find_issue_rows(*create_labelled_features(seed))) for seed in range(5)]
    assert np.mean(issue_counts) < 2


def test_every_frame_of_mislabelled_burst_is_reported():
    features, labels = create_labelled_features(0, noise=0.5)
    burst = features[0] + 0.01 * np.random.default_rng(0).normal(size=(3, features.shape[1]))
    rows = find_issue_rows(np.concatenate([features[1:], burst]), [*labels[1:], 5, 5, 5])
    assert sorted(rows) == [149, 150, 151]
