"""A multivariate Gaussian over the good examples' patches, for their Mahalanobis distance.

The nearest-neighbor distance treats all directions alike. This one discounts the directions in
which good patches vary, such as those of lighting.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from handful.anomaly.quantization import QuantizedPatches
from handful.core.arrays import FloatArray, Tensor, normalize_features
from handful.encoders.features import Features

# Added to the covariance's diagonal, as a fraction of its mean variance.
_SHRINKAGE = 0.1
_MIN_TOTAL_VARIANCE = 0.01
# Brings the combined score of a good part to about its nearest-neighbor distance.
_SCORE_SCALE = 0.4
# The Mahalanobis distance's exponent in the weighted geometric mean of the two distances.
_MAHALANOBIS_WEIGHT = 0.7


class PatchMoments(NamedTuple):
    """Sufficient statistics of L2-normalized patches. They are additive over examples."""

    patch_count: int
    total: FloatArray  # [width]
    scatter: FloatArray  # [width, width]

    @classmethod
    def from_patches(cls, patches: QuantizedPatches) -> Self:
        vectors = normalize_features(patches, np.float32)
        return cls(len(vectors), vectors.sum(0, dtype=float), (vectors.T @ vectors).astype(float))


@dataclass(frozen=True, eq=False)
class PatchGaussian:
    """The mean, and a `whitening` matrix that maps centered patches to about unit length."""

    mean: Features
    whitening: Features

    @classmethod
    def fit(cls, moments: Iterable[PatchMoments]) -> Self:
        count, total, scatter = (np.sum(terms, axis=0) for terms in zip(*moments, strict=True))
        mean, width = total / count, len(total)
        covariance = scatter / count - np.outer(mean, mean)
        ridge = _SHRINKAGE * max(np.trace(covariance), _MIN_TOTAL_VARIANCE) / width
        factor = np.linalg.cholesky(width * (covariance + ridge * np.eye(width)))
        return cls(mean.astype(np.float32), np.linalg.inv(factor).T.astype(np.float32))

    def reweight_distances(self, distances: Tensor, patches: Tensor) -> Tensor:
        """Combine nearest-neighbor `distances` [n] with the Mahalanobis distances of `patches`.

        `patches` are L2-normalized rows [n, width].
        """
        whitened = (patches - self.mean) @ self.whitening
        mahalanobis = (whitened * whitened).sum(axis=1)
        return (
            _SCORE_SCALE * mahalanobis**_MAHALANOBIS_WEIGHT * distances ** (1 - _MAHALANOBIS_WEIGHT)
        )
