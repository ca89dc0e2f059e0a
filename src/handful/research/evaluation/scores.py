"""Per-episode scores, confidence intervals and comparisons between seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from handful.utils.errors import require

type MetricName = Literal["accuracy", "squared_error", "return"]


def format_score(measure: MetricName, value: float) -> str:
    """Format `value` with its metric name, as in "accuracy 85.20%"."""
    formatted_value = f"{value:.2%}" if measure == "accuracy" else f"{value:.4g}"
    return f"{measure.replace('_', ' ')} {formatted_value}"


class MeanEstimate(NamedTuple):
    """A sample mean and the half-width of its 95% confidence interval."""

    mean: float
    ci95: float

    @classmethod
    def from_samples(cls, values: NDArray[np.float64]) -> "MeanEstimate":
        return cls(float(values.mean()), float(1.96 * values.std(ddof=1) / np.sqrt(len(values))))


def compute_seed_std(means: Sequence[float]) -> float | None:
    """Compute the sample standard deviation of per-seed `means`, or None for a single seed."""
    return float(np.std(means, ddof=1)) if len(means) > 1 else None


def compute_seed_margin(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Compute the largest difference between two recipes' means that seed variance can explain.

    This is the 95% critical difference of a two-sample t-test on the per-seed scores `first` and
    `second`, or the standard deviation of either if larger. Return None if both have one seed.
    """
    from scipy.special import stdtrit  # Imported late: it adds 10% to a command's start-up time.

    group_statistics = [
        (len(means) - 1, compute_seed_std(means) or 0.0) for means in (first, second)
    ]
    degrees_of_freedom = sum(count for count, _ in group_statistics)
    if not degrees_of_freedom:
        return None
    pooled_variance = sum(count * std**2 for count, std in group_statistics) / degrees_of_freedom
    critical_difference = stdtrit(degrees_of_freedom, 0.975) * np.sqrt(
        pooled_variance * (1 / len(first) + 1 / len(second))
    )
    return max(float(critical_difference), *(std for _, std in group_statistics))


@dataclass(frozen=True)
class EvaluationScores:
    """The evaluation result of one learner.

    Attributes:
        per_episode: The `measure` of each episode, or of each class in a single-task evaluation.
            Accuracy is in [0, 1].
        seconds: Time spent sampling and scoring episodes.
        metrics: Means of additional per-episode metrics, such as TEAM's `guarded`.
    """

    per_episode: NDArray[np.float64]
    transductive: bool
    seconds: float
    metrics: dict[str, float] = field(default_factory=dict)
    measure: MetricName = "accuracy"

    @property
    def mean(self) -> float:
        return float(self.per_episode.mean())

    @property
    def accuracy(self) -> float:
        require(self.measure == "accuracy", f"These scores are a {self.measure}: read `mean`.")
        return self.mean

    def is_better_than(self, other: float | None) -> bool:
        """Return whether the mean improves on `other`. Any finite mean improves on None."""
        if other is None:
            return bool(np.isfinite(self.mean))
        return self.mean < other if self.measure == "squared_error" else self.mean > other

    @property
    def ci95(self) -> float:
        return MeanEstimate.from_samples(self.per_episode).ci95

    def minus(self, other: "EvaluationScores") -> MeanEstimate:
        """Compute the paired difference from `other`, which must be scores of the same episodes."""
        require(
            len(self.per_episode) == len(other.per_episode),
            "A paired difference needs scores of the same episodes, but the episode counts are "
            f"{len(self.per_episode)} and {len(other.per_episode)}.",
        )
        return MeanEstimate.from_samples(self.per_episode - other.per_episode)
