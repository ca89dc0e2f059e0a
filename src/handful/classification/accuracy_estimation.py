"""Accuracy estimates: from cross-validation, and from the confidences of a run's predictions."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from handful.classification.cross_validation import (
    FOLD_COUNT,
    MIN_OUT_OF_FOLD_COUNT,
    FoldScorer,
    OutOfFoldScores,
    cross_validate,
    generate_one_shot_folds,
)
from handful.core.arrays import sample_per_class
from handful.core.head import TrainingSet

# The error rate falls with about this power of the number of examples.
_LEARNING_CURVE_EXPONENT = 0.4
_MAX_ONE_SHOT_ROWS_PER_CLASS = 20
# One-shot accuracy varies so much between examples that its estimate counts as this many images.
_SINGLETON_SAMPLE_SIZE = 2

# The novelty threshold flags up to this fraction of the images of known classes.
_FALSE_UNKNOWN_RATE = 0.1
# The calibration's prior is worth about this many out-of-fold examples.
_PRIOR_SAMPLE_SIZE = 8
# See `_estimate_selection_bias`. Chosen in benchmarks/selection_bias.py.
SELECTION_BIAS_EXPONENT = 0.5


def compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval, which is also valid at proportions of 0 and 1."""
    shrinkage = 1.96**2 / sample_size
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    variance = shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4
    half_width = math.sqrt(variance) / (1 + shrinkage)
    return float(max(0, center - half_width)), float(min(1, center + half_width))


def compute_effective_sample_size(sample_size: float, ways: int, singleton_count: int) -> float:
    """Reduce `sample_size` for the `singleton_count` classes that have only one example."""
    if not (sample_size and singleton_count):
        return sample_size
    fraction = singleton_count / ways
    singleton_variance = fraction**2 / (_SINGLETON_SAMPLE_SIZE * singleton_count)
    return min(sample_size, 1 / ((1 - fraction) ** 2 / sample_size + singleton_variance))


def estimate_balanced_accuracy(
    training_set: TrainingSet, out_of_fold: OutOfFoldScores, score_fold: FoldScorer
) -> tuple[float, tuple[float, float]] | None:
    """Return the balanced accuracy and its 95% interval; None if too few examples were scored."""
    is_tested = training_set.shots > 1
    if len(out_of_fold.rows) < MIN_OUT_OF_FOLD_COUNT or 2 * is_tested.sum() < training_set.ways:
        return None
    observed = out_of_fold.balanced_accuracy
    # Each fold was fitted to only this fraction of the examples.
    training_fraction = 1 - float(np.mean(1 / training_set.shots[is_tested].clip(max=FOLD_COUNT)))
    accuracy = 1 - (1 - observed) * training_fraction**_LEARNING_CURVE_EXPONENT
    weights = out_of_fold.balancing_weights
    sample_size = float(weights.sum() ** 2 / np.square(weights).sum())
    if not is_tested.all():
        fraction = float(is_tested.mean())
        one_shot_term = (1 - fraction) * _estimate_one_shot_accuracy(training_set, score_fold)
        observed = fraction * observed + one_shot_term
        accuracy = fraction * accuracy + one_shot_term
        singleton_count = int((~is_tested).sum())
        sample_size = compute_effective_sample_size(sample_size, training_set.ways, singleton_count)
    lower_bound = compute_wilson_interval(observed, sample_size)[0]
    upper_bound = compute_wilson_interval(accuracy, sample_size)[1]
    return accuracy, (lower_bound, upper_bound)


def _estimate_one_shot_accuracy(training_set: TrainingSet, score_fold: FoldScorer) -> float:
    """Measure the larger classes with one example each, as a proxy for the singleton classes."""
    distinct = training_set[training_set.distinct_rows]
    sample = distinct[sample_per_class(distinct.class_indices, _MAX_ONE_SHOT_ROWS_PER_CLASS)]
    [out_of_fold] = cross_validate(sample, generate_one_shot_folds(sample), score_fold)
    return out_of_fold.balanced_accuracy


@dataclass
class ConfidenceSum:
    """The number of predictions in a group, and the sum of their confidences."""

    count: int = 0
    total: float = 0.0

    def add_confidence(self, confidence: float) -> None:
        self.count += 1
        self.total += confidence


def _estimate_selection_bias(known: ConfidenceSum, example_confidence: float | None) -> float:
    """Return by how many images the sum of the `known` confidences understates the correct count.

    Active learning makes the hardest images examples, and a calibration that is fitted to them is
    underconfident on the remaining images. Those then have a lower predicted error rate than the
    examples, and their errors are scaled by a power of that ratio. For randomly drawn examples the
    ratio is about 1.
    """
    if example_confidence is None or known.total <= example_confidence * known.count:
        return 0.0
    error_count = max(known.count - known.total, 0.0)
    ratio = error_count / (known.count * (1 - example_confidence))
    return float(error_count * (1 - ratio**SELECTION_BIAS_EXPONENT))


@dataclass(frozen=True)
class AccuracyEstimate:
    """The expected number of correct labels among `image_count`, with its 95% interval."""

    image_count: int
    correct_count: float
    lower_bound: float
    upper_bound: float

    @classmethod
    def from_confidences(
        cls,
        known: ConfidenceSum,
        unknown: ConfidenceSum,
        calibration_count: float,
        example_confidence: float | None = None,
        *,
        has_negatives: bool = False,
    ) -> Self:
        """Sum calibrated confidences, which stays valid however the examples were selected.

        Args:
            known, unknown: The predictions without and with the flag `unknown`.
            calibration_count: The number of out-of-fold examples behind the calibration.
            example_confidence: `CrossValidationReport.mean_confidence`.
            has_negatives: The user expects images of no class, so flagging one is correct.
        """
        image_count = known.count + unknown.count
        if not image_count:
            return cls(0, 0, 0, 0)
        # Confidence assumes that an image is of one of the classes. Unknown images beyond the
        # expected number of false flags are not, so their labels are wrong.
        false_flag_count = known.count * _FALSE_UNKNOWN_RATE / (1 - _FALSE_UNKNOWN_RATE)
        correct_count = known.total + _estimate_selection_bias(known, example_confidence)
        if has_negatives and known.count:
            # Flags have no calibrated confidence, so the excess gets the other images' accuracy.
            correct_count += max(unknown.count - false_flag_count, 0) * correct_count / known.count
        correct_count += unknown.total * min(1, false_flag_count / max(unknown.count, 1))
        sample_size = 1 / (1 / (calibration_count + _PRIOR_SAMPLE_SIZE) + 1 / image_count)
        low, high = compute_wilson_interval(correct_count / image_count, sample_size)
        return cls(image_count, correct_count, low * image_count, high * image_count)

    def add_verified_labels(self, count: int) -> Self:
        """Return the estimate with `count` further images whose labels are known to be correct."""
        return replace(
            self,
            image_count=self.image_count + count,
            correct_count=self.correct_count + count,
            lower_bound=self.lower_bound + count,
            upper_bound=self.upper_bound + count,
        )
