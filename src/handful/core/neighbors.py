"""Exact k-nearest-neighbour search by cosine similarity."""

import numpy as np

from handful.core.arrays import FloatArray, IndexArray, normalize_features
from handful.encoders.features import Features

_MAX_BATCH_SIZE = 1024
_MAX_SIMILARITIES_PER_BATCH = 10**7


def find_nearest_neighbours(
    queries: Features, references: Features, count: int = 1
) -> tuple[IndexArray, FloatArray]:
    """Return the indices and cosines [query_count, count] of the nearest `references`."""
    reference_vectors = normalize_features(references, np.float32)
    batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_SIMILARITIES_PER_BATCH // len(references)))
    index_batches = []
    cosine_batches = []
    for start in range(0, len(queries), batch_size):
        cosines = (
            normalize_features(queries[start : start + batch_size], np.float32)
            @ reference_vectors.T
        )
        indices = (-cosines).argpartition(range(count), axis=1)[:, :count]
        index_batches.append(indices.copy())  # A view would keep the whole matrix in memory.
        cosine_batches.append(np.take_along_axis(cosines, indices, 1))
    return np.concatenate(index_batches), np.concatenate(cosine_batches)
