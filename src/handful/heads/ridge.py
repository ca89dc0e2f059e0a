"""Linear ridge regression as a head."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from handful.core.arrays import FloatArray, Tensor, ViewTensors, encode_one_hot, normalize_features
from handful.core.head import HeadTraits, TrainingSet
from handful.encoders.features import ImageFeatures, ViewWeights, concatenate_weighted_views
from handful.heads.solvers.ridge import (
    PENALTY,
    SCALE,
    RidgeSolution,
    check_ridge_options,
    compute_ridge_logits,
    fit_ridge,
)


@dataclass(frozen=True)
class FittedRidge:
    view_weights: ViewWeights
    solution: RidgeSolution
    scale: float

    def compute_logits(self, features: ImageFeatures) -> FloatArray:
        return self.record_logits(np, features.views)

    def record_logits(self, xp: ModuleType, views: ViewTensors) -> Tensor:
        width = len(self.solution.weights)
        vectors = concatenate_weighted_views(xp, views, self.view_weights).reshape(-1, width)
        return compute_ridge_logits(xp, self.solution, vectors, self.scale)


@dataclass(frozen=True)
class RidgeHead:
    """The method `ridge`.

    Attributes:
        penalty: The weight of the coefficients' squared L2 norm.
        scale: Converts scores to uncalibrated logits.
    """

    traits = HeadTraits()

    penalty: float = PENALTY
    scale: float = SCALE

    def __post_init__(self) -> None:
        check_ridge_options(self.penalty, self.scale)

    def fit(self, training_set: TrainingSet) -> FittedRidge:
        targets = encode_one_hot(training_set.class_indices, training_set.ways)
        solution = fit_ridge(np, normalize_features(training_set.vectors), targets, self.penalty)
        return FittedRidge(training_set.view_weights, solution, self.scale)
