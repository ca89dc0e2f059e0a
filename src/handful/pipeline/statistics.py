"""Running statistics of a model's predictions, so that the rows need not stay in memory."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from handful.classification.accuracy_estimation import (
    AccuracyEstimate,
    ConfidenceSum,
    compute_effective_sample_size,
)
from handful.core.predictions import REJECT, Prediction
from handful.model import Model


@dataclass
class PredictionStatistics:
    """Sums over the predictions so far.

    Attributes:
        label_counts: The number of images with each label, without the unknown ones.
        rejected_count: Among the new images, which are those that are not examples of the model.
    """

    model: Model
    label_counts: Counter[Any] = field(default_factory=Counter)
    unknown_count: int = 0
    rejected_count: int = 0
    _new_known: ConfidenceSum = field(default_factory=ConfidenceSum)
    _new_unknown: ConfidenceSum = field(default_factory=ConfidenceSum)

    @property
    def image_count(self) -> int:
        return self.label_counts.total() + self.unknown_count

    @property
    def new_image_count(self) -> int:
        return self._new_known.count + self._new_unknown.count

    def add_predictions(
        self, predictions: Iterable[Prediction], is_example: Sequence[bool] = ()
    ) -> None:
        """Count `predictions`. If `is_example` is empty, all are of new images."""
        for prediction, is_known in zip(predictions, is_example or repeat(False), strict=False):
            if prediction.unknown:
                self.unknown_count += 1
            else:
                self.label_counts[prediction.label] += 1
            if not is_known:
                # A reject of no known class is an ordinary verdict, not a foreign image.
                is_foreign = prediction.unknown and not prediction.verdict
                confidences = self._new_unknown if is_foreign else self._new_known
                confidences.add_confidence(prediction.confidence or 0.0)
                self.rejected_count += prediction.verdict == REJECT

    def estimate_accuracy(self) -> AccuracyEstimate | None:
        """Estimate the number of correct labels; None if the confidences are uncalibrated."""
        model = self.model
        if not (
            model.traits.is_calibratable and model.supports_cross_validation and self.image_count
        ):
            return None
        calibration_count = compute_effective_sample_size(
            model.predictor.info.calibration_count, len(model.classes), len(model.report.untested)
        )
        # With a good class, confidence is not the classifier's own, so the two are not comparable.
        example_confidence = model.report.mean_confidence if model.good_class is None else None
        estimate = AccuracyEstimate.from_confidences(
            self._new_known,
            self._new_unknown,
            calibration_count,
            example_confidence,
            has_negatives=model.negatives is not None,
        )
        return estimate.add_verified_labels(self.image_count - self.new_image_count)
