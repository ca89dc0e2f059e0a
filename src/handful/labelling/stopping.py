"""The stopping criterion of active learning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from handful.classification.accuracy_estimation import AccuracyEstimate
from handful.labelling.acquisition import COLD_START_COUNT

TARGET_ACCURACY = 0.95
# Early estimates can be optimistic, so the interval's lower bound must also reach this value. It
# was tuned on the same data sets as the constants of the acquisition function.
_MIN_LOWER_BOUND = 0.9
# If a class has fewer examples, equally rare classes may still be undiscovered.
_MIN_EXAMPLES_PER_CLASS = 3

type StoppingReason = Literal[
    "no_images",
    "all_labelled",
    "verdicts_only",
    "too_few_classes",
    "too_few_examples",
    "empty_class",
    "fit_pending",
    "below_target",
    "wide_interval",
    "rare_class",
    "target_reached",
]


@dataclass(frozen=True)
class StoppingStatus:
    """The estimated accuracy of the pool's labels, and whether the stopping criterion is met.

    Attributes:
        accuracy: The fraction of correct labels in the whole pool, including the user's labels.
        interval: The confidence interval of `accuracy`.
        missing_count: With `too_few_examples`, how many more examples an estimate needs.
        class_name: With `empty_class` or `rare_class`, the first such class.
    """

    reason: StoppingReason
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    missing_count: int = 0
    class_name: str | None = None

    @property
    def may_stop(self) -> bool:
        return self.reason in ("all_labelled", "rare_class", "target_reached")


def evaluate_stopping_criterion(
    estimate: AccuracyEstimate | None,
    example_counts: Mapping[str, int],
    unlabelled_count: int,
    *,
    has_good_class: bool = False,
) -> StoppingStatus:
    """Return the status for an accuracy `estimate` and the `example_counts` of each class."""
    if not unlabelled_count and not example_counts:
        return StoppingStatus("no_images")
    if not unlabelled_count:
        return StoppingStatus("all_labelled", 1, (1, 1))
    if has_good_class and estimate is None:
        return StoppingStatus("verdicts_only")
    if len(example_counts) < 2:
        return StoppingStatus("too_few_classes")
    if (missing_count := COLD_START_COUNT - sum(example_counts.values())) > 0:
        return StoppingStatus("too_few_examples", missing_count=missing_count)
    if empty_classes := [name for name, count in example_counts.items() if not count]:
        return StoppingStatus("empty_class", class_name=empty_classes[0])
    if estimate is None:
        return StoppingStatus("fit_pending")
    return _evaluate_estimate(estimate, example_counts)


def _evaluate_estimate(
    estimate: AccuracyEstimate, example_counts: Mapping[str, int]
) -> StoppingStatus:
    accuracy = estimate.correct_count / estimate.image_count
    lower_bound = estimate.lower_bound / estimate.image_count
    interval = (lower_bound, estimate.upper_bound / estimate.image_count)
    if accuracy < TARGET_ACCURACY:
        return StoppingStatus("below_target", accuracy, interval)
    if lower_bound < _MIN_LOWER_BOUND:
        return StoppingStatus("wide_interval", accuracy, interval)
    for name, count in example_counts.items():
        if count < _MIN_EXAMPLES_PER_CLASS:
            return StoppingStatus("rare_class", accuracy, interval, class_name=name)
    return StoppingStatus("target_reached", accuracy, interval)


def round_accuracy(accuracy: float) -> float:
    """Round down to at most 99%, so that the value never contradicts the advice to continue."""
    return min(math.floor(100 * accuracy), 99) / 100


def round_interval(lower_bound: float, upper_bound: float) -> tuple[float, float]:
    """Round the bounds outwards, to whole percentages."""
    return math.floor(100 * lower_bound + 1e-9) / 100, math.ceil(100 * upper_bound - 1e-9) / 100
