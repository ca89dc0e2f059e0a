"""The default head: kernel ridge regression on each view, blended by fitted view weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from handful.core.arrays import FloatArray, Tensor, ViewTensors, apply_in_batches
from handful.core.head import HeadTraits, TrainingSet
from handful.encoders.features import ImageFeatures, ViewWeights
from handful.encoders.presets import get_view_traits
from handful.heads.solvers import kernel
from handful.heads.solvers.ridge import check_ridge_options
from handful.heads.view_regressor import ViewRegressor, ViewScores, count_kernel_rows
from handful.heads.view_weighting import ViewWeightEstimator

type ScoresByView = Mapping[str, ViewScores]

# The log of the logit scale that calibrates a single view is linear in these statistics of the
# task. The coefficients are fitted by log loss in benchmarks/tune_defaults.py.
_LOG_SCALE_INTERCEPT = 3.71
_PER_SIMILARITY = -2.42
_PER_LOG_SHOTS = -0.23
_PER_LOG_WAYS = 0.35
_MAX_FITTED_SHOTS = 20
# The same for several views, on `compute_blend_terms`. Fitted in benchmarks/tune_view_weights.py.
BLEND_SCALE = (-1.85, 1.29, 0.49)


@dataclass(frozen=True)
class FittedKernelRidge:
    """A weighted sum of per-view regression scores.

    Attributes:
        regressors, weights: By view, for the views with a positive weight.
        scale: Converts scores to logits.
    """

    regressors: Mapping[str, ViewRegressor]
    weights: ViewWeights
    scale: float

    @property
    def class_count(self) -> int:
        return len(next(iter(self.regressors.values())).prototypes)

    def map_view_scores(
        self,
        xp: ModuleType,
        views: ViewTensors,
        reduce_scores: Callable[[ScoresByView], tuple[Tensor, ...]],
    ) -> tuple[Tensor, ...]:
        """Score every view and apply `reduce_scores`, in batches that bound the kernel's memory."""

        def score_batch(batch: ViewTensors) -> tuple[Tensor, ...]:
            regressors = self.regressors.items()
            return reduce_scores(
                {view: regressor.compute_scores(xp, batch[view]) for view, regressor in regressors}
            )

        dtype = next(iter(self.regressors.values())).prototypes.dtype
        return apply_in_batches(
            xp, score_batch, {view: views[view] for view in self.weights}, dtype
        )

    def blend_scores(self, view_scores: ScoresByView) -> Tensor:
        """Return the logits [image_count, class_count]."""
        return sum(
            self.scale * weight * view_scores[view].scores for view, weight in self.weights.items()
        )

    def compute_logits(self, features: ImageFeatures) -> FloatArray:
        return self.record_logits(np, features.views)

    def record_logits(self, xp: ModuleType, views: ViewTensors) -> Tensor:
        return self.map_view_scores(xp, views, lambda scores: (self.blend_scores(scores),))[0]


@dataclass(frozen=True)
class KernelRidgeHead:
    """The method `kernel-ridge`.

    Attributes:
        penalty: Added to the kernel's diagonal.
        scale: Multiplies the uncalibrated logits, relative to its default value.
    """

    traits = HeadTraits(blends_views=True, log_gain_std=0.35)

    penalty: float = kernel.PENALTY
    scale: float = kernel.SCALE

    def __post_init__(self) -> None:
        check_ridge_options(self.penalty, self.scale)

    def fit(self, training_set: TrainingSet) -> FittedKernelRidge:
        return self.fit_blends(training_set, [training_set.view_weights])[0]

    def fit_blends(
        self, training_set: TrainingSet, priors: Sequence[ViewWeights], dtype: DTypeLike = float
    ) -> list[FittedKernelRidge]:
        """Fit one head for each set of views in `priors`. A shared view is fitted only once."""
        weight_estimator = ViewWeightEstimator(training_set)
        kernel_shots = np.minimum(count_kernel_rows(training_set.class_indices), training_set.shots)
        mean_shots = float(np.exp(np.log(kernel_shots).mean()))
        all_regressors: dict[str, ViewRegressor] = {}
        blends = []
        for prior in priors:
            weights = weight_estimator.estimate_weights(prior)
            for view in weights.keys() - all_regressors.keys():
                all_regressors[view] = ViewRegressor.fit(training_set, view, self.penalty, dtype)
            regressors = {view: all_regressors[view] for view in weights}
            similarity = compute_mean_similarity(regressors, weights)
            scale = compute_default_scale(similarity, training_set.ways, mean_shots, len(prior))
            blends.append(FittedKernelRidge(regressors, weights, scale * self.scale / kernel.SCALE))
        return blends


def compute_mean_similarity(regressors: Mapping[str, ViewRegressor], weights: ViewWeights) -> float:
    """Return the mean similarity of two examples, scaled so that unrelated images have 0."""
    distance = sum(
        weight * (1 - regressors[view].mean_similarity) / get_view_traits(view).unrelated_novelty
        for view, weight in weights.items()
    )
    return max(0.0, 1 - distance)


def compute_default_scale(similarity: float, ways: int, shots: float, view_count: int = 1) -> float:
    """Return the logit scale that best calibrates tasks with these statistics."""
    if view_count > 1:
        return math.exp(
            np.dot(BLEND_SCALE, compute_blend_terms(similarity, ways, shots, view_count))
        )
    return math.exp(
        _LOG_SCALE_INTERCEPT
        + _PER_SIMILARITY * similarity
        + _PER_LOG_SHOTS * math.log(min(shots, _MAX_FITTED_SHOTS)) * (1 - similarity)
        + _PER_LOG_WAYS * math.log(ways) * similarity
    )


def compute_blend_terms(similarity: float, ways: int, shots: float, view_count: int) -> list[float]:
    """Return the terms in which the log scale of several views is linear."""
    return [1, math.log(compute_default_scale(similarity, ways, shots)), math.log(view_count)]
