"""The predictor for the classes of an attribute table, of which only some have examples."""

import math
from dataclasses import dataclass, replace
from typing import Self

from handful.classification.calibration import Calibration
from handful.classification.cascade import CascadeClassifier
from handful.classification.stage import HeadStage
from handful.core.predictor import FitRequest
from handful.core.report import CrossValidationReport
from handful.core.state import PredictorState


@dataclass(frozen=True)
class _AttributeStage(HeadStage):
    """A stage whose head scores more classes than its reference."""

    table_class_count: int = 0

    @property
    def class_count(self) -> int:
        return self.table_class_count


class AttributeClassifier(CascadeClassifier):
    """Scores every class of the table. Its probabilities are uncalibrated; it cannot be saved."""

    @classmethod
    def supports_request(cls, request: FitRequest) -> bool:
        return request.attribute_classes is not None

    @classmethod
    def fit(cls, request: FitRequest) -> tuple[Self, CrossValidationReport]:
        classes = request.attribute_classes
        assert classes is not None
        classifier, report = CascadeClassifier.fit(request)
        [stage] = classifier.stages
        # If some classes have no examples, being unlike the examples does not imply `unknown`.
        threshold = stage.threshold if len(classes) == len(classifier.classes) else math.inf
        stage = replace(stage, threshold=threshold, calibration=Calibration())
        return cls(
            classes, (_AttributeStage(**vars(stage), table_class_count=len(classes)),)
        ), report

    @classmethod
    def supports_state(cls, state: PredictorState) -> bool:
        return False
