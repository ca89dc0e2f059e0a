"""Grouping near-duplicate examples, such as the frames of a burst."""

import numpy as np
import pytest
from feature_helpers import compute_unknown_rate, create_clusters, create_task, fit_estimator

from handful.classification.near_duplicates import group_near_duplicates


def create_bursts(features, frame_count, jitter):
    """Repeat each row `frame_count` times, with Gaussian noise of std `jitter`."""
    frames = features.repeat(frame_count, 0)
    return frames + jitter * np.random.default_rng(0).normal(size=frames.shape)


def fit_to_bursts(task):
    return fit_estimator(create_bursts(task.features, 3, 0.2), task.labels.repeat(3))


@pytest.fixture(scope="module")
def burst_fits():
    """Pairs of a 6-way 3-shot task and a model that is fitted to 3 frames of each example."""
    tasks = [create_task(2, shots=3, ways=6, seed=seed) for seed in range(8)]
    return [(task, fit_to_bursts(task)) for task in tasks]


def test_report_counts_each_burst_once(burst_fits):
    for task, model in burst_fits:
        assert model.review_.near_copies == 2 * len(task.labels)
        assert sum(count for *_, count in model.review_.confusion) == len(task.labels)


def test_bursts_do_not_inflate_accuracy_estimate(burst_fits):
    differences = [
        model.review_.accuracy - fit_estimator(task.features, task.labels).review_.accuracy
        for task, model in burst_fits
    ]
    assert abs(np.mean(differences)) < 0.06


def test_bursts_do_not_lower_novelty_threshold(burst_fits):
    predictions = [row for task, model in burst_fits for row in model.classify(task.queries)]
    assert compute_unknown_rate(predictions) < 0.1


@pytest.mark.parametrize("noise", [0.05, 0.5, 3])
def test_distinct_examples_are_not_grouped(noise):
    assert fit_estimator(*create_clusters(6, 40, noise)).review_.near_copies == 0


def test_class_of_one_burst_is_one_group():
    features, labels = create_clusters(6, 1, noise=2)
    groups = group_near_duplicates(
        create_bursts(features, 4, 0.2), labels.repeat(4), ["a.jpg"] * 24
    )
    assert groups.tolist() == np.arange(0, 24, 4).repeat(4).tolist()


@pytest.mark.parametrize(("jitter", "expected_group_count"), [(0.2, 6), (1.2, 23)])
def test_compact_class_is_grouped_only_if_other_classes_have_bursts(jitter, expected_group_count):
    features, labels = create_clusters(6, 1, noise=2)
    frames = np.concatenate(
        [create_bursts(features[:2], 4, jitter), create_bursts(features[2:], 4, 1.2)]
    )
    groups = group_near_duplicates(frames, labels.repeat(4), ["a.jpg"] * 24)
    assert len(set(groups)) == pytest.approx(expected_group_count, abs=1)


@pytest.mark.parametrize(
    ("paths", "expected_group_count"),
    [
        ([f"site/IMG_{4100 + row + 50 * (row // 3)}.JPG" for row in range(54)], 18),
        ([f"site/IMG_{4100 + 50 * row}.JPG" for row in range(54)], 54),
        ([f"class {row // 9}/{row % 9:04}.jpg" for row in range(54)], 54),
    ],
    ids=["consecutive", "not consecutive", "numbered per class"],
)
def test_less_similar_frames_are_grouped_only_if_numbered_consecutively(
    paths, expected_group_count
):
    features, labels = create_clusters(6, 3, noise=2)
    groups = group_near_duplicates(create_bursts(features, 3, 2.2), labels.repeat(3), paths)
    assert len(set(groups)) == pytest.approx(expected_group_count, abs=1)
