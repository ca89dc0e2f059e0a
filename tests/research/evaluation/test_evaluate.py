import numpy as np
import pytest
import torch
from research_helpers import make_gaussian_clusters, make_pattern_images
from sklearn.neighbors import NearestCentroid

from handful import Conv4, Embedded, EpisodeSampler, ProtoNet, evaluate
from handful.research.episodes.augment import ShiftAndFlip
from handful.research.evaluation.scores import EvaluationScores


def test_batched_accuracies_match_scikit_learn():
    sampler = EpisodeSampler(make_gaussian_clusters(noise=1.5, feature_count=2000), shots=2)
    noisy = sampler.with_data(make_gaussian_clusters(noise=9, feature_count=2000))
    expected = []
    for episode in noisy.iter_batches(range(30), 1):
        centroids = NearestCentroid().fit(episode.support.x[0], episode.support.y[0])
        expected.append(centroids.score(episode.queries[0], episode.targets[0]))
    assert 0.3 < np.mean(expected) < 0.95
    np.testing.assert_allclose(evaluate(ProtoNet(), noisy, 30).per_episode, expected)


def test_evaluate_encodes_each_image_once():
    learner, sampler = (
        Embedded(Conv4(1, width=8), ProtoNet()),
        EpisodeSampler(make_pattern_images(), 5, 1, 5),
    )
    batch_sizes = []
    learner.backbone.register_forward_hook(
        lambda _, __, features: batch_sizes.append(len(features))
    )
    cached_scores = evaluate(learner, sampler, 50)
    assert sum(batch_sizes) == len(sampler.data.y)
    uncached_scores = evaluate(learner, ShiftAndFlip(sampler, shift=0, flip=False), 50)
    assert uncached_scores.accuracy == pytest.approx(cached_scores.accuracy, abs=0.002)


def test_scores_compute_confidence_interval_and_paired_difference():
    first = EvaluationScores(np.array([0.2, 0.4, 0.6, 0.8]), False, 0)
    second = EvaluationScores(np.array([0.3, 0.5, 0.7, 1.0]), False, 0)
    assert (first.accuracy, first.ci95) == pytest.approx((0.5, 1.96 * 0.258199 / 2), abs=1e-6)
    assert second.minus(first) == pytest.approx((0.125, 1.96 * 0.05 / 2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
def test_gpu_accuracy_matches_cpu():
    sampler = EpisodeSampler(make_gaussian_clusters(noise=1.5))
    scores = [evaluate(ProtoNet(), sampler, 200, device).accuracy for device in ("cpu", "cuda")]
    assert scores[0] == pytest.approx(scores[1], abs=0.001)
