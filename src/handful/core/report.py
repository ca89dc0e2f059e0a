"""The results of cross-validating a model on its examples."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class LabelIssue(NamedTuple):
    """An example that may be mislabelled, and the class that cross-validation predicts for it."""

    example: str
    label: Any
    looks_like: Any
    confidence: float


@dataclass(frozen=True)
class CrossValidationReport:
    """Statistics of the out-of-fold predictions. The field names are public, as `review_`.

    Attributes:
        accuracy, interval: The estimated balanced accuracy and its 95% confidence interval; None
            with too few examples.
        confusion: The confusion matrix's non-zero cells, as (true class, predicted class, count).
        suspects: The examples that may be mislabelled, the most probable first.
        untested: The classes with only one distinct example.
        near_copies: The number of examples that are near-duplicates of another.
        views: The fitted weight of each view, if the encoder has several.
        mean_confidence: Of the out-of-fold predictions; None with too few examples.
    """

    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    confusion: list[tuple[Any, Any, int]] = field(default_factory=list)
    suspects: list[LabelIssue] = field(default_factory=list)
    untested: list[Any] = field(default_factory=list)
    near_copies: int = 0
    views: dict[str, float] = field(default_factory=dict)
    mean_confidence: float | None = None

    def count_confused_pairs(self) -> list[tuple[Any, Any, int]]:
        """Return each pair of classes with its errors in either direction, the most first."""
        counts: Counter[tuple[Any, Any]] = Counter()
        for actual, predicted, count in self.confusion:
            if actual != predicted:
                counts[min(actual, predicted), max(actual, predicted)] += count
        return [(*pair, count) for pair, count in counts.most_common()]
