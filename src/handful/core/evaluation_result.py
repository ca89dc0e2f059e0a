"""The result of evaluating one method or one saved model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class EpisodeShape:
    """The size and number of the evaluation tasks. Fields are named after `evaluate`'s options.

    Attributes:
        ways: Classes per episode, or None for generated tasks, which have no classes.
        queries: Queries per class (per task if `ways` is None); None for a zero-shot task.
        sampling_options: Other options of the episode sampler, by JSON key.
    """

    ways: int | None
    shots: int
    queries: int | None
    episodes: int
    sampling_options: dict[str, Any] = field(default_factory=dict)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "ways": self.ways,
            "shots": self.shots,
            "queries": self.queries,
            "episodes": self.episodes,
            **self.sampling_options,
        }


@dataclass(frozen=True)
class ModelShape(EpisodeShape):
    """The single task on which a saved model is evaluated, with `image_count` test images."""

    image_count: int = 0

    def to_json_dict(self) -> dict[str, Any]:
        return super().to_json_dict() | {"images": self.image_count}


class BaselineDifference(NamedTuple):
    """The mean paired difference from the method `baseline`, and its 95% interval's half-width."""

    baseline: str
    mean: float
    ci95: float


class ClassScore(NamedTuple):
    """A saved model's score on the test images of one class.

    Attributes:
        confusion_counts: The image count for each incorrectly predicted label, in descending order.
    """

    label: Any
    image_count: int
    correct_count: int
    confusion_counts: dict[Any, int]

    @property
    def accuracy(self) -> float:
        return self.correct_count / self.image_count


@dataclass(frozen=True)
class EvaluationResult:
    """The score of one method on one set of tasks.

    Attributes:
        mean: The mean of `measure`: accuracy in [0, 1], squared error or return.
        ci95: The half-width of the 95% confidence interval of `mean`.
        metrics: Secondary metrics, by JSON key.
        class_scores: For a saved model, the score of each class that has test images.
    """

    method: str
    shape: EpisodeShape
    mean: float
    ci95: float
    seconds: float
    measure: str = "accuracy"
    transductive: bool = False
    difference: BaselineDifference | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    per_episode: Sequence[float] = ()
    class_scores: Sequence[ClassScore] = ()

    def to_json_dict(self, *, per_episode: bool = False) -> dict[str, Any]:
        """Return the object that `evaluate --json` prints."""
        is_accuracy = self.measure == "accuracy"
        fields = {
            "method": self.method,
            **self.shape.to_json_dict(),
            "accuracy": self.mean if is_accuracy else None,
            "ci95": self.ci95 if is_accuracy else None,
            "transductive": self.transductive,
            "seconds": self.seconds,
            "metrics": self._serialize_metrics(),
        }
        if per_episode:
            fields["per_episode"] = list(self.per_episode)
        return fields

    def _serialize_metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if self.measure != "accuracy":
            metrics |= {self.measure: self.mean, f"{self.measure}_ci95": self.ci95}
        metrics |= self.metrics
        if self.difference:
            metrics["versus"] = self.difference.baseline
            metrics["difference"] = self.difference.mean
            metrics["difference_ci95"] = self.difference.ci95
        if self.class_scores:
            metrics |= _serialize_class_scores(self.class_scores)
        return metrics


def _serialize_class_scores(class_scores: Sequence[ClassScore]) -> dict[str, Any]:
    confusions = [
        {"class": score.label, "taken_for": predicted_label, "images": count}
        for score in class_scores
        for predicted_label, count in score.confusion_counts.items()
    ]
    return {
        "per_class": [
            {"class": score.label, "images": score.image_count, "accuracy": score.accuracy}
            for score in class_scores
        ],
        "confusions": sorted(confusions, key=lambda confusion: -confusion["images"]),
    }
