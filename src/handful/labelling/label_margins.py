"""Leave-one-out margins, which rank examples by how likely they are to be mislabelled."""

import math

import numpy as np

from handful.core.arrays import FloatArray, IndexArray, normalize_features
from handful.encoders.features import Features

# The cost is cubic in this size, so a larger set is split into interleaved blocks.
_MAX_BLOCK_SIZE = 1500
_RIDGE_PENALTY = 1.0


def compute_label_margins(features: Features, class_indices: IndexArray) -> FloatArray:
    """Return each example's leave-one-out score for its class minus its best other score.

    The scores are those of ridge regression, in closed form. With a single class, the margin is
    the cosine to the mean of the examples.
    """
    vectors = normalize_features(features, np.float32)
    if not class_indices.any():
        return vectors @ vectors.mean(axis=0)
    vectors = normalize_features(vectors - vectors.mean(axis=0), np.float32)
    margins = np.empty(len(vectors))
    sorted_rows = class_indices.argsort(kind="stable")
    block_count = math.ceil(len(vectors) / _MAX_BLOCK_SIZE)
    for rows in (sorted_rows[start::block_count] for start in range(block_count)):
        one_hot = class_indices[rows, None] == np.arange(class_indices.max() + 1)
        kernel = vectors[rows] @ vectors[rows].T + _RIDGE_PENALTY * np.eye(len(rows))
        inverse = np.linalg.inv(kernel)
        scores = one_hot - inverse @ one_hot / inverse.diagonal()[:, None]
        margins[rows] = scores[one_hot] - np.where(one_hot, -np.inf, scores).max(axis=1)
    return margins
