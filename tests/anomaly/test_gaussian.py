"""The Mahalanobis distance of patches."""

import numpy as np

from handful.anomaly.gaussian import PatchGaussian, PatchMoments
from handful.anomaly.quantization import quantize_patches
from handful.core.arrays import normalize_features


def test_mahalanobis_distance_discounts_high_variance_directions():
    axes = np.eye(8)
    patches = axes[0] + np.random.default_rng(0).normal(size=(500, 8)) * [0, 0.3, *[0.02] * 6]
    gaussian = PatchGaussian.fit([PatchMoments.from_patches(quantize_patches(patches))])
    queries = normalize_features(axes[0] + 0.3 * axes[1:3])
    high_variance_score, low_variance_score = gaussian.reweight_distances(np.ones(2), queries)
    assert low_variance_score > 4 * high_variance_score
