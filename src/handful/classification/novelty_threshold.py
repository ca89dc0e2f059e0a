"""Fits the novelty above which an image is unknown, robustly against atypical examples.

An atypical example, such as a corrected photo that was marked unknown, has high out-of-fold
novelty and lowers the examples' mean similarity. Either would raise the threshold for every image,
so both statistics are computed without it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from handful.classification.cross_validation import MIN_OUT_OF_FOLD_COUNT, OutOfFoldScores
from handful.core.arrays import FloatArray, IndexArray, normalize_features
from handful.core.head import TrainingSet
from handful.encoders.features import ViewWeights
from handful.encoders.presets import get_view_traits
from handful.heads.kernel_ridge import FittedKernelRidge, compute_mean_similarity


class ThresholdRule(NamedTuple):
    """Fitted in benchmarks/tune_novelty_threshold.py.

    Attributes:
        intercept, per_similarity, per_log_class_count: A blend's default threshold is linear in
            the examples' mean similarity and in the logarithm of the number of classes.
        max_default: The upper limit of that default.
        outlier_margin: An example is atypical if its median distance to the others exceeds the
            median of those distances by this.
    """

    intercept: float = 1.05
    per_similarity: float = -0.405
    per_log_class_count: float = 0.039
    max_default: float = 0.98
    outlier_margin: float = 0.15


RULE = ThresholdRule()
MAX_FITTED_CLASS_COUNT = 10
# The default for a single view, and the rule for out-of-fold novelty, were set with
# `benchmarks.calibration --choosing`.
_SINGLE_VIEW_INTERCEPT = 0.92
_SINGLE_VIEW_PER_SIMILARITY = -0.35
_STD_MULTIPLIER = 1.7
_PRIOR_STD = 0.1
_MIN_STD = 0.03
_DEFAULT_PSEUDO_COUNT = 2
_MAX_SINGLETON_FRACTION = 0.05
_MAX_REFERENCE_ROWS = 64
# Above the lower quartile of out-of-fold novelty: about the 99th percentile at `_PRIOR_STD`.
_MAX_INLIER_EXCESS = 3 * _PRIOR_STD


@dataclass(frozen=True)
class ThresholdEstimator:
    """The statistics of one stage that determine its threshold.

    Attributes:
        mean_similarity: Between all examples, with classes weighted equally.
        distances: From each of `training_set.distinct_rows` to a sample of them; NaN against
            itself.
        is_blend: Whether the stage has several views, and so belongs to a preset.
    """

    training_set: TrainingSet
    out_of_fold: OutOfFoldScores
    mean_similarity: float
    distances: FloatArray
    is_blend: bool

    @classmethod
    def from_fit(
        cls,
        training_set: TrainingSet,
        out_of_fold: OutOfFoldScores,
        reference: FittedKernelRidge,
        prior: ViewWeights,
    ) -> Self:
        sample = _sample_rows(len(training_set.distinct_rows))
        distances = np.zeros((len(training_set.distinct_rows), len(sample)))
        for view, weight in reference.weights.items():
            vectors = normalize_features(
                training_set.features.views[view][training_set.distinct_rows], np.float32
            )
            scale = weight / get_view_traits(view).unrelated_novelty
            distances += scale * (1 - vectors @ vectors[sample].T)
        distances[sample, np.arange(len(sample))] = np.nan
        similarity = compute_mean_similarity(reference.regressors, reference.weights)
        return cls(training_set, out_of_fold, similarity, distances, len(prior) > 1)

    def compute_threshold(self, rule: ThresholdRule) -> float:
        atypical_classes, similarity = self._exclude_atypical(rule.outlier_margin)
        default = self._compute_default(rule, similarity)
        novelty, labels = self.out_of_fold.novelty, self.out_of_fold.labels
        if not len(novelty):
            return default
        # An atypical example also inflates the out-of-fold novelty of the rest of its class.
        limit = float(np.quantile(novelty, 0.25)) + _MAX_INLIER_EXCESS
        if len(novelty) < MIN_OUT_OF_FOLD_COUNT:
            limit = min(limit, default)
        is_inlier = (novelty <= limit) | ~np.isin(labels, atypical_classes)
        novelty, labels = novelty[is_inlier], labels[is_inlier]
        if not len(novelty):
            return default
        estimates = [_compute_upper_bound(novelty, 1 / self.training_set.shots[labels]), default]
        threshold = float(np.average(estimates, weights=[len(novelty), _DEFAULT_PSEUDO_COUNT]))
        if self.is_blend and len(novelty) < MIN_OUT_OF_FOLD_COUNT:
            # The default is fitted to one example per class, and more examples lower novelty.
            threshold = min(threshold, default)
        # Out-of-fold novelty says nothing of a class with one example.
        has_singletons = (self.training_set.shots == 1).mean() > _MAX_SINGLETON_FRACTION
        return max(threshold, default) if has_singletons else threshold

    @cached_property
    def _outlier_scores(self) -> FloatArray:
        medians = np.nanmedian(self.distances, axis=1)
        return medians - np.median(medians)

    def _exclude_atypical(self, margin: float) -> tuple[IndexArray, float]:
        """Return the atypical examples' classes, and the mean similarity of the other examples."""
        if len(self.distances) > 2:
            is_typical = self._outlier_scores <= margin
            if not is_typical.all():
                columns = is_typical[_sample_rows(len(is_typical))]
                similarity = 1 - float(np.nanmean(self.distances[is_typical][:, columns]))
                classes = self.training_set.class_indices[
                    self.training_set.distinct_rows[~is_typical]
                ]
                return classes, max(similarity, self.mean_similarity)
        return np.empty(0, np.intp), self.mean_similarity

    def _compute_default(self, rule: ThresholdRule, similarity: float) -> float:
        if not self.is_blend:
            return _SINGLE_VIEW_INTERCEPT + _SINGLE_VIEW_PER_SIMILARITY * similarity
        log_class_count = math.log(np.clip(self.training_set.ways, 2, MAX_FITTED_CLASS_COUNT))
        default = rule.per_similarity * similarity + rule.per_log_class_count * log_class_count
        return min(rule.intercept + default, rule.max_default)


def _sample_rows(row_count: int) -> IndexArray:
    return np.arange(0, row_count, math.ceil(row_count / _MAX_REFERENCE_ROWS))


def _compute_upper_bound(novelty: FloatArray, weights: FloatArray) -> float:
    """Return about the 95th percentile, from the mean and a variance pooled with `_PRIOR_STD`."""
    count = len(novelty)
    mean = np.average(novelty, weights=weights)
    variance = np.average((novelty - mean) ** 2, weights=weights)
    pooled = (count * variance + 3 * _PRIOR_STD**2) / (count + 2)
    return float(mean + _STD_MULTIPLIER * max(math.sqrt(pooled * (1 + 1 / count)), _MIN_STD))
