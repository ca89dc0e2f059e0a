"""A two-dimensional t-SNE embedding of image features, for the report's scatter plot."""

import numpy as np

from handful.core.arrays import FloatArray, normalize_features
from handful.core.neighbors import find_nearest_neighbours
from handful.encoders.features import Features

# t-SNE embeds only the landmarks. Other points are interpolated from their nearest landmarks.
_LANDMARK_COUNT = 600
_NEIGHBOUR_COUNT = 4
_MIN_TSNE_POINTS = 3


def compute_tsne_embedding(features: Features) -> FloatArray:
    """Return coordinates [image_count, 2] between 0 and 1, by landmark t-SNE."""
    if len(features) < _MIN_TSNE_POINTS or not np.ptp(features, axis=0).any():
        return _arrange_on_circle(len(features))
    from sklearn.manifold import TSNE  # Imported late, for start-up time.

    generator = np.random.default_rng(0)
    landmark_rows = generator.permutation(len(features))[:_LANDMARK_COUNT]
    landmarks = normalize_features(features[landmark_rows])
    distances = np.sqrt((2 - 2 * landmarks @ landmarks.T).clip(min=0))
    perplexity = min(20, max(1, (len(landmark_rows) - 1) / 3))
    options = {"metric": "precomputed", "init": "random", "max_iter": 500, "random_state": 0}
    embedding = TSNE(perplexity=perplexity, **options).fit_transform(distances)
    points = np.empty((len(features), 2))
    if len(features) > len(landmark_rows):
        rows, cosines = find_nearest_neighbours(features, features[landmark_rows], _NEIGHBOUR_COUNT)
        # Landmarks far from the nearest one get no weight, or points would fall between clusters.
        offsets = np.linalg.norm(embedding[rows] - embedding[rows[:, :1]], axis=2)
        offsets /= np.ptp(embedding)
        weights = np.exp(5 * cosines - (offsets / 0.05) ** 2)[..., None]
        points = (weights * embedding[rows]).sum(1) / weights.sum(1)
        points += generator.normal(scale=0.004 * np.ptp(embedding), size=points.shape)
    points[landmark_rows] = embedding
    return (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)


def _arrange_on_circle(point_count: int) -> FloatArray:
    """Return equally spaced positions, for too few distinct points to have a structure."""
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    radius = 0.25 if point_count > 1 else 0.0
    return 0.5 + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
