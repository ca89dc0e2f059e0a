"""The predictors that give a verdict: an anomaly detector alone, or fused with a classifier.

Shapes: n images, N classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from handful.anomaly.detector import AnomalyDetector
from handful.anomaly.patches import raise_read_errors
from handful.anomaly.state import DETECTOR_STATE, restore_detector, store_detector
from handful.classification.cascade import CascadePredictor
from handful.classification.open_set import (
    NEGATIVE_STATE,
    combine_flags,
    fit_closed_set_classifier,
    fit_negative_classifier,
    flag_negative_class,
    restore_closed_set_classifier,
    restore_negative_classifier,
)
from handful.core.arrays import PER_ROW, FloatArray, Tensor
from handful.core.examples import EncodedExamples
from handful.core.forward import ForwardContext, ForwardOutputs, PatchScorer
from handful.core.predictions import PredictionBatch
from handful.core.predictor import Diagnostic, FitRequest, Predictor, PredictorInfo
from handful.core.report import CrossValidationReport
from handful.core.state import InconsistentModelError, PredictorState
from handful.encoders.encoder import Encoder
from handful.encoders.features import Features, ViewWeights

_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class AnomalyPredictor(Predictor):
    """The base of the predictors that have a detector.

    Attributes:
        is_explicit: The user named the good class, so it stays good when the model gains classes.
    """

    detector: AnomalyDetector
    classes: NDArray[Any]
    good_index: int
    is_explicit: bool

    @property
    def patch_scorer(self) -> PatchScorer | None:
        return self.detector if self.detector.uses_patches else None

    def get_state(self) -> PredictorState:
        return store_detector(self.detector, self.good_index, self.is_explicit)

    def get_diagnostics(self, examples: EncodedExamples) -> list[Diagnostic]:
        detector = self.detector
        values = {"good_class": self.info.good_class, "percent": 100 * detector.false_positive_rate}
        if len(self.classes) > 1:
            codes = ["good_class"]
        else:
            codes = [
                "local_anomalies" if detector.global_weight < 0.5 else "global_anomalies",
                "false_positive_rate" if detector.has_enough_examples else "threshold_from_prior",
            ]
        diagnostics = [Diagnostic(code, values) for code in codes]
        if outliers := detector.find_outliers(examples):
            diagnostics.append(Diagnostic("outlier_examples", {"examples": outliers}))
        return diagnostics

    def compute_certainty(self, batch: PredictionBatch) -> FloatArray:
        if len(self.classes) > 1:
            return batch.confidences
        return np.abs(batch.novelty - self.detector.threshold.value)

    def keeps_good_class(self, class_count: int) -> bool:
        # A single class of ordinary photos is no longer the good class once it gains another.
        return self.is_explicit or (class_count > 1 and self.detector.uses_patches)

    def with_false_positive_rate(self, rate: float) -> Self:
        return replace(self, detector=self.detector.with_false_positive_rate(rate))

    def map_encoders(self, transform: Callable[[Encoder], Encoder]) -> Self:
        return replace(self, detector=self.detector.map_encoder(transform))

    def _add_good_class(self, info: PredictorInfo) -> PredictorInfo:
        return replace(
            info,
            good_class=self.classes.tolist()[self.good_index],
            false_positive_rate=self.detector.false_positive_rate,
        )


@dataclass(frozen=True)
class OneClassPredictor(AnomalyPredictor):
    """Rejects an image whose anomaly score exceeds the detector's threshold.

    Attributes:
        first_stage_views: Those of the model's encoder.
    """

    first_stage_views: ViewWeights

    @classmethod
    def supports_request(cls, request: FitRequest) -> bool:
        return len(request.classes) == 1 and not request.negatives

    @classmethod
    def fit(cls, request: FitRequest) -> tuple[Self, CrossValidationReport]:
        detector, good_index, is_explicit = _fit_detector(request)
        predictor = cls(detector, request.classes, good_index, is_explicit, request.stage_priors[0])
        return predictor, CrossValidationReport()

    @classmethod
    def supports_state(cls, state: PredictorState) -> bool:
        return state.has_nested(*DETECTOR_STATE) and "first_stage_views" in state.fields

    @classmethod
    def from_state(
        cls,
        state: PredictorState,
        classes: NDArray[Any],
        examples: EncodedExamples,
        negatives: EncodedExamples | None,
    ) -> Self:
        detector, good_index, is_explicit = restore_detector(state)
        views = msgspec.convert(state.fields["first_stage_views"], dict[str, float])
        return cls(detector, classes, good_index, is_explicit, views)

    def get_state(self) -> PredictorState:
        views = {"first_stage_views": dict(self.first_stage_views)}
        return super().get_state() | PredictorState(views)

    @cached_property
    def info(self) -> PredictorInfo:
        views = self.first_stage_views
        return self._add_good_class(PredictorInfo(self.classes, views, views))

    @property
    def acquisition_predictor(self) -> None:
        return None

    def forward(self, context: ForwardContext) -> ForwardOutputs:
        scores = self.detector.compute_scores(context)
        is_rejected = context.xp.where(self.detector.threshold.value - scores < 0, 1.0, 0.0)
        return ForwardOutputs(scores * 0 + 1, scores, is_rejected)


@dataclass(frozen=True)
class DefectClassifier(AnomalyPredictor):
    """The detector and a classifier decide together whether an image is good.

    The classifier alone decides which defect it has. `unknown` marks a reject of no class.

    Attributes:
        classifier: None if the only defect examples are negative examples.
        negative_classifier: Has the negative examples as a last class; None if there are none.
    """

    classifier: CascadePredictor | None
    negative_classifier: CascadePredictor | None

    @classmethod
    def supports_request(cls, request: FitRequest) -> bool:
        return request.good_class is not None or len(request.classes) == 1

    @classmethod
    def fit(cls, request: FitRequest) -> tuple[Self, CrossValidationReport]:
        classifier, negative_classifier, report = None, None, CrossValidationReport()
        if len(request.classes) > 1:
            classifier, report = fit_closed_set_classifier(request)
        if request.negatives:
            negative_classifier = fit_negative_classifier(request, classifier)
        detector, good_index, is_explicit = _fit_detector(request)
        if len(request.classes) == 2:
            report = _raise_accuracy(report, detector.estimate_balanced_accuracy())
        predictor = cls(
            detector, request.classes, good_index, is_explicit, classifier, negative_classifier
        )
        return predictor, report

    @classmethod
    def supports_state(cls, state: PredictorState) -> bool:
        return state.has_nested(*DETECTOR_STATE)

    @classmethod
    def from_state(
        cls,
        state: PredictorState,
        classes: NDArray[Any],
        examples: EncodedExamples,
        negatives: EncodedExamples | None,
    ) -> Self:
        detector, good_index, is_explicit = restore_detector(state)
        state = state.drop_nested(*DETECTOR_STATE)
        classifier, negative_classifier = None, None
        if len(classes) > 1:
            classifier = restore_closed_set_classifier(state, classes, examples)
            is_explicit = True
        if state.has_nested(*NEGATIVE_STATE) and negatives:
            negative_classifier = restore_negative_classifier(state, classifier, negatives)
        if not (classifier or negative_classifier):
            raise InconsistentModelError("its defect examples are missing")
        return cls(detector, classes, good_index, is_explicit, classifier, negative_classifier)

    def get_state(self) -> PredictorState:
        state = super().get_state()
        if self.classifier:
            state |= self.classifier.get_state()
        if self.negative_classifier:
            state |= self.negative_classifier.get_state().nest(*NEGATIVE_STATE)
        return state

    @cached_property
    def info(self) -> PredictorInfo:
        info = self._classifiers[0].info
        if not self.classifier:
            info = PredictorInfo(self.classes, info.first_stage_views, info.first_stage_views)
        return self._add_good_class(info)

    @property
    def acquisition_predictor(self) -> Predictor:
        return self._classifiers[-1]

    def get_diagnostics(self, examples: EncodedExamples) -> list[Diagnostic]:
        diagnostics = self.classifier.get_diagnostics(examples) if self.classifier else []
        return diagnostics + super().get_diagnostics(examples)

    def forward(self, context: ForwardContext) -> ForwardOutputs:
        xp, detector = context.xp, self.detector
        scores = detector.compute_scores(context)
        outputs = context.run_cascades([classifier.cascade for classifier in self._classifiers])

        extended = outputs[-1].probabilities.clip(min=_MIN_PROBABILITY)
        is_good = np.zeros(len(self._classifiers[-1].info.classes), np.float32)
        is_good[self.good_index] = 1
        defect_probabilities = extended * (1 - is_good)
        classifier_odds = defect_probabilities.sum(**PER_ROW) / (extended * is_good).sum(**PER_ROW)
        odds = detector.defects.compute_defect_odds(xp, detector.threshold, scores, classifier_odds)
        is_rejected = xp.where(1 - odds < 0, 1.0, 0.0)
        if not self.classifier:
            return ForwardOutputs(scores * 0 + 1, scores, is_rejected)

        unknown = outputs[0].unknown
        if self.negative_classifier:
            is_negative = flag_negative_class(xp, defect_probabilities, len(self.classes))
            unknown = combine_flags(unknown, is_negative)
        probabilities, passes_by_label = _distribute_defect_odds(
            xp, outputs[0].probabilities, is_good[: len(self.classes)], odds
        )
        # A reject whose defect classes share its probability may still have the good class as its
        # most probable label. It is then a reject of no class.
        unknown = combine_flags(unknown, passes_by_label)
        return ForwardOutputs(probabilities, scores, unknown * is_rejected)

    @property
    def _classifiers(self) -> list[CascadePredictor]:
        return list(filter(None, [self.classifier, self.negative_classifier]))


def compute_anomaly_maps(
    predictor: Predictor, examples: EncodedExamples, encoder: Encoder, images: Sequence[Any]
) -> list[Features]:
    """Return a heat map of each image. Without a good class, all `examples` count as good."""
    detector = _get_detector(predictor) or AnomalyDetector.fit(examples, encoder, {})
    return [score.heat_map for score in raise_read_errors(detector.compute_patch_scores(images))]


def _get_detector(predictor: Predictor | None) -> AnomalyDetector | None:
    return predictor.detector if isinstance(predictor, AnomalyPredictor) else None


def _fit_detector(request: FitRequest) -> tuple[AnomalyDetector, int, bool]:
    """Return the detector, the index of its good class, and whether that class is explicit."""
    assert request.encoder
    classes, examples, previous = request.classes.tolist(), request.examples, request.previous
    good_index = 0 if len(classes) == 1 else classes.index(request.good_class)
    is_good = examples.labels == classes[good_index]
    good_examples = examples.select_rows(np.flatnonzero(is_good))
    defects = examples.select_rows(np.flatnonzero(~is_good)).concatenate(request.negatives)
    detector = AnomalyDetector.fit(
        good_examples, request.encoder, request.images, _get_detector(previous)
    )
    was_explicit = isinstance(previous, AnomalyPredictor) and previous.is_explicit
    is_explicit = request.good_class is not None or was_explicit
    return detector.with_defects(defects, request.images), good_index, is_explicit


def _raise_accuracy(
    report: CrossValidationReport, detector_accuracy: float | None
) -> CrossValidationReport:
    """Report the better of the two accuracies, as the fusion is about that accurate."""
    if not (detector_accuracy and report.accuracy and report.interval):
        return report
    gain = max(detector_accuracy - report.accuracy, 0)
    interval = (report.interval[0], min(report.interval[1] + gain, 1.0))
    return replace(report, accuracy=report.accuracy + gain, interval=interval)


def _distribute_defect_odds(
    xp: ModuleType, class_probabilities: Tensor, is_good: NDArray[np.float32], odds: Tensor
) -> tuple[Tensor, Tensor]:
    """Divide the defect probability among the defect classes as `class_probabilities` does.

    Returns:
        The probabilities [n, N], and [n, 1] with 1 where the good class is the most probable.
    """
    defect_weights = class_probabilities.clip(min=_MIN_PROBABILITY) * (1 - is_good)
    pass_probability = 1 / (1 + odds)
    defect_probabilities = (1 - pass_probability) * (defect_weights / defect_weights.sum(**PER_ROW))
    is_good_top = xp.where(xp.amax(defect_probabilities, **PER_ROW) < pass_probability, 1.0, 0.0)
    return pass_probability * is_good + defect_probabilities, is_good_top
