"""Temperature scaling of a head's logits, and conformal prediction sets.

Shapes: H out-of-fold examples, n images, N classes.
"""

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Self

import numpy as np

from handful.classification.cross_validation import MIN_OUT_OF_FOLD_COUNT, OutOfFoldScores
from handful.core.arrays import PER_ROW, BoolArray, FloatArray, IndexArray, Tensor, softmax
from handful.core.inference import select_by_cumulative_probability

_MAX_CALIBRATION_ROWS = 1000
# The grid of the posterior. Log gains are in standard deviations of their prior.
_LOG_GAINS = np.linspace(-4, 4, 33)
_MARGIN_EXPONENTS = np.linspace(0, 0.6, 4)
_MARGIN_EXPONENT_STD = 0.2
# The probability that an example's label is wrong, so that one such cannot decide the temperature.
_LABEL_NOISE_RATE = 0.003
_MIN_EXPONENT = -50  # Smaller ones lead to subnormal numbers, which are slow.


def compute_calibration_error(confidences: FloatArray, is_correct: BoolArray) -> float:
    """Return the expected calibration error (ECE) over ten equal-width confidence bins."""
    bins = np.minimum((10 * confidences).astype(int), 9)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(is_correct))


@dataclass(frozen=True)
class Calibration:
    """A temperature that depends on each row's margin, the largest logit minus the mean.

    Attributes:
        gain: The inverse temperature at `mean_margin`.
        margin_exponent: The gain falls with this power of the margin. Among many classes, a single
            temperature is overconfident on large margins and underconfident on small ones.
        true_class_probabilities: The out-of-fold probabilities of the true classes, ascending.
    """

    gain: float = 1.0
    margin_exponent: float = 0.0
    mean_margin: float = 1.0
    true_class_probabilities: tuple[float, ...] = ()

    @classmethod
    def fit(cls, out_of_fold: OutOfFoldScores, log_gain_std: float) -> Self:
        """Fit the posterior means, under a log-normal prior on the gain with median 1."""
        if not len(out_of_fold.rows):
            return cls()
        sample = sample_calibration_rows(len(out_of_fold.rows))
        logits, labels = out_of_fold.logits[sample].astype(float), out_of_fold.labels[sample]
        mean_margin = float(_compute_margins(np, logits).mean())

        gains = np.exp(log_gain_std * _LOG_GAINS)
        log_likelihood = np.array(
            [
                _compute_log_likelihoods(
                    cls(1, exponent, mean_margin).scale_logits(np, logits), labels, gains
                )
                for exponent in _MARGIN_EXPONENTS
            ]
        )
        log_prior = -(_LOG_GAINS**2 + (_MARGIN_EXPONENTS[:, None] / _MARGIN_EXPONENT_STD) ** 2) / 2
        posterior = softmax((log_likelihood + log_prior).ravel()).reshape(log_prior.shape)

        gain = math.exp(log_gain_std * posterior.sum(0) @ _LOG_GAINS)
        fitted = cls(gain, float(posterior.sum(1) @ _MARGIN_EXPONENTS), mean_margin)
        probabilities = fitted.compute_probabilities(logits)[np.arange(len(labels)), labels]
        return replace(fitted, true_class_probabilities=tuple(sorted(probabilities.tolist())))

    def scale_logits(self, xp: ModuleType, logits: Tensor) -> Tensor:
        """Apply the temperature, which preserves the order of a row's classes."""
        relative_margins = _compute_margins(xp, logits) / self.mean_margin
        return self.gain * logits * relative_margins**-self.margin_exponent

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return softmax(self.scale_logits(np, logits))

    def compute_prediction_sets(self, probabilities: FloatArray, coverage: float) -> BoolArray:
        """Return a mask [n, N] that contains the true class with probability `coverage`.

        With enough out-of-fold examples this is a conformal prediction set. Otherwise it is the
        most probable classes whose probabilities sum to `coverage`.
        """
        scores = self.true_class_probabilities
        miss_count = math.floor((len(scores) + 1) * (1 - coverage) + 1e-9)
        if miss_count >= 1 and len(scores) >= MIN_OUT_OF_FOLD_COUNT:
            return probabilities >= min(scores[min(miss_count, len(scores)) - 1], 1 - coverage)
        return select_by_cumulative_probability(probabilities, coverage)


def sample_calibration_rows(row_count: int) -> IndexArray:
    """Return at most `_MAX_CALIBRATION_ROWS` evenly spaced indices."""
    return np.linspace(0, row_count - 1, min(row_count, _MAX_CALIBRATION_ROWS)).astype(int)


def compute_label_probabilities(
    logits: FloatArray, labels: IndexArray, gains: FloatArray
) -> FloatArray:
    """Return the softmax probability of each of `labels` [H] under each gain: [len(gains), H]."""
    shifted = (logits - logits.max(1, keepdims=True)).astype(np.float32)
    probabilities = []
    for gain in gains.tolist():
        weights = np.exp(np.maximum(gain * shifted, _MIN_EXPONENT))
        probabilities.append(weights[np.arange(len(labels)), labels] / weights.sum(1))
    return np.array(probabilities, float)


def _compute_log_likelihoods(
    logits: FloatArray, labels: IndexArray, gains: FloatArray
) -> FloatArray:
    """Return the log likelihood of `labels` [H] under `logits` [H, N] times each gain."""
    noise_probability = _LABEL_NOISE_RATE / logits.shape[1]
    return np.log(compute_label_probabilities(logits, labels, gains) + noise_probability).sum(1)


def _compute_margins(xp: ModuleType, logits: Tensor) -> Tensor:
    return (xp.amax(logits, **PER_ROW) - logits.mean(**PER_ROW)).clip(min=1e-6)
