"""The anomaly score above which a part is rejected, from the good examples' held-out scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

DEFAULT_FALSE_POSITIVE_RATE = 0.05
# With fewer held-out examples, the threshold rests mostly on the prior.
MIN_HELD_OUT_COUNT = 5

# The standard deviation of good parts' scores over their mean: within one kind of part, and over
# all kinds against a single example.
PRIOR_RELATIVE_STD = 0.15
_ONE_EXAMPLE_RELATIVE_STD = 0.2
_PRIOR_DEGREES_OF_FREEDOM = 3
# Scores are skewed like a log-normal variable whose logarithm has this standard deviation.
_SKEW_SHAPE = 0.5
# A good part's score against a single example: in all, and from its patches alone.
ONE_EXAMPLE_SCORE = 0.2
ONE_EXAMPLE_PATCH_SCORE = 0.33
_MIN_SCORE = 0.01
_MIN_RELATIVE_STD = 0.03
# Once this many held-out scores are expected above the threshold, it is their empirical quantile.
_MIN_EXCEEDANCES = 3


def _compute_standard_quantile(probability: float) -> float:
    """Return the quantile of the scores' distribution, scaled to mean 0 and variance 1."""
    quantile = math.expm1(_SKEW_SHAPE * NormalDist().inv_cdf(probability) - _SKEW_SHAPE**2 / 2)
    return quantile / math.sqrt(math.expm1(_SKEW_SHAPE**2))


@dataclass(frozen=True)
class AnomalyThreshold:
    """A quantile of good parts' scores: from a log-normal fit, or empirical with enough scores.

    Attributes:
        mean: The mean score of a good part.
        relative_std: The standard deviation of good parts' scores, divided by `mean`.
    """

    value: float
    mean: float
    relative_std: float

    @classmethod
    def fit(
        cls,
        held_out_scores: Sequence[float],
        false_positive_rate: float,
        default_mean: float = ONE_EXAMPLE_SCORE,
    ) -> Self:
        """Fit the threshold. `default_mean` applies if no example could be held out."""
        count = len(held_out_scores)
        quantile = _compute_standard_quantile(1 - false_positive_rate)
        if count < 2:
            value = default_mean * (1 + quantile * _ONE_EXAMPLE_RELATIVE_STD)
            return cls(value, default_mean, _ONE_EXAMPLE_RELATIVE_STD)
        scores = np.sort(np.maximum(held_out_scores, _MIN_SCORE))
        mean = float(scores.mean())
        # A geometric mean with the prior, so that neither one outlier nor a few similar examples
        # determine the standard deviation.
        estimates = [max(scores.std(ddof=1) / mean, _MIN_RELATIVE_STD), PRIOR_RELATIVE_STD]
        weights = [count - 1, _PRIOR_DEGREES_OF_FREEDOM]
        relative_std = math.exp(np.average(np.log(estimates), weights=weights))
        exceedances = math.floor((count + 1) * false_positive_rate)
        if exceedances >= _MIN_EXCEEDANCES:
            return cls(float(scores[-exceedances]), mean, relative_std)
        value = mean * (1 + quantile * math.sqrt(1 + 1 / count) * relative_std)
        return cls(value, mean, relative_std)

    def standardize_scores(self, scores: Any) -> Any:
        """Return how many standard deviations `scores` lie above the threshold."""
        return (scores - self.value) / (self.mean * self.relative_std)
