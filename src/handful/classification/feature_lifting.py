"""Preserves the norms of a user's feature matrix where they separate the classes.

Heads compare directions, which suits an encoder's features. But the values 2 and 11 of a single
column have the same direction. Homogeneous coordinates give every row its own direction.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from handful.core.arrays import (
    FloatArray,
    IndexArray,
    Tensor,
    ViewTensors,
    normalize_features,
    sum_by_group,
)
from handful.encoders.features import DEFAULT_VIEW, Features

# Norms matter if L2 normalization leaves less than this fraction of the distance between two
# class means.
_MIN_DISTANCE_FRACTION = 0.5
_MAX_COMPARED_CLASSES = 1000


@dataclass(frozen=True)
class FeatureLift:
    """Maps rows [n, D] to (rows - mean) / std, with an appended column of ones."""

    mean: FloatArray
    std: float

    def transform_views(self, xp: ModuleType, views: ViewTensors) -> dict[str, Tensor]:
        standardized = (views[DEFAULT_VIEW] - self.mean) / self.std
        lifted = xp.concatenate([standardized, standardized[:, :1] * 0 + 1], axis=1)
        return {DEFAULT_VIEW: lifted.astype(np.float32) if xp is np else lifted}


def fit_feature_lift(rows: Features, class_indices: IndexArray) -> FeatureLift | None:
    """Return None if the directions of `rows` separate the classes without their norms."""
    class_means = sum_by_group(rows, class_indices) / np.bincount(class_indices)[:, None]
    class_means = class_means[:_MAX_COMPARED_CLASSES]
    norms = np.linalg.norm(class_means, axis=1)
    directions = normalize_features(class_means)
    # The squared distance between two means is radial + angular; normalization drops the first.
    radial = np.square(norms[:, None] - norms)
    angular = np.outer(norms, norms) * (2 - 2 * np.inner(directions, directions))
    is_mostly_radial = angular < _MIN_DISTANCE_FRACTION**2 * (angular + radial)
    is_distinct = radial > 1e-4 * np.outer(norms, norms)
    if rows.shape[1] > 1 and not (is_mostly_radial & is_distinct).any():
        return None
    mean = rows.mean(0, dtype=float)
    return FeatureLift(mean, float(np.sqrt(np.square(rows - mean).sum(1).mean())) or 1.0)
