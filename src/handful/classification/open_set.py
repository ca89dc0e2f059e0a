"""Open-set classification with negative examples, which are images of none of the classes.

A second classifier has them as one further class. It decides only `unknown`, so the labels and
confidences of the model's own classes do not depend on them.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from handful.classification.cascade import CascadeClassifier, CascadePredictor
from handful.core.arrays import PER_ROW, Tensor
from handful.core.examples import EncodedExamples
from handful.core.forward import ForwardContext, ForwardOutputs
from handful.core.predictor import (
    Diagnostic,
    FitRequest,
    Predictor,
    PredictorInfo,
    fit_predictor,
    restore_predictor,
)
from handful.core.report import CrossValidationReport
from handful.core.state import PredictorState
from handful.encoders.features import ImageFeatures
from handful.heads.kernel_ridge import KernelRidgeHead

# The negative classifier's key in the manifest, and the prefix of its arrays.
NEGATIVE_STATE = ("negative_classifier", "negatives/")


@dataclass(frozen=True)
class OpenSetClassifier(Predictor):
    """Marks an image unknown if `classifier` does, or if the negative class is predicted."""

    classifier: CascadePredictor
    negative_classifier: CascadePredictor

    @classmethod
    def supports_request(cls, request: FitRequest) -> bool:
        return bool(request.negatives)

    @classmethod
    def fit(cls, request: FitRequest) -> tuple[Self, CrossValidationReport]:
        classifier, report = fit_closed_set_classifier(request)
        return cls(classifier, fit_negative_classifier(request, classifier)), report

    @classmethod
    def supports_state(cls, state: PredictorState) -> bool:
        return state.has_nested(*NEGATIVE_STATE)

    @classmethod
    def from_state(
        cls,
        state: PredictorState,
        classes: NDArray[Any],
        examples: EncodedExamples,
        negatives: EncodedExamples | None,
    ) -> Self:
        classifier = restore_closed_set_classifier(state, classes, examples)
        assert negatives
        return cls(classifier, restore_negative_classifier(state, classifier, negatives))

    def get_state(self) -> PredictorState:
        negative_state = self.negative_classifier.get_state().nest(*NEGATIVE_STATE)
        return self.classifier.get_state() | negative_state

    @property
    def info(self) -> PredictorInfo:
        return self.classifier.info

    @property
    def acquisition_predictor(self) -> Predictor:
        return self.negative_classifier

    def forward(self, context: ForwardContext) -> ForwardOutputs:
        cascades = [self.classifier.cascade, self.negative_classifier.cascade]
        outputs, extended = context.run_cascades(cascades)
        is_negative = flag_negative_class(
            context.xp, extended.probabilities, len(self.info.classes)
        )
        return outputs._replace(unknown=combine_flags(outputs.unknown, is_negative))

    def get_diagnostics(self, examples: EncodedExamples) -> list[Diagnostic]:
        return self.classifier.get_diagnostics(examples)


def fit_closed_set_classifier(
    request: FitRequest,
) -> tuple[CascadePredictor, CrossValidationReport]:
    """Fit the classifier that `request` selects without its negatives and its good class."""
    classifier, report = fit_predictor(replace(request, negatives=None, good_class=None))
    return cast(CascadePredictor, classifier), report


def restore_closed_set_classifier(
    state: PredictorState, classes: NDArray[Any], examples: EncodedExamples
) -> CascadePredictor:
    classifier = restore_predictor(state.drop_nested(*NEGATIVE_STATE), classes, examples, None)
    return cast(CascadePredictor, classifier)


def fit_negative_classifier(
    request: FitRequest, classifier: CascadePredictor | None
) -> CascadePredictor:
    """Fit a classifier whose last class is the request's negative examples.

    Args:
        classifier: The classifier of the other classes; None if there is only one.
    """
    examples, negatives = request.examples, request.negatives
    assert negatives
    if classifier and (derived := classifier.derive_negative_classifier(negatives)):
        return derived
    class_count = len(request.classes)
    class_indices = [
        *request.classes.searchsorted(examples.labels),
        *[class_count] * len(negatives),
    ]
    views = request.stage_priors[-1]
    extended_examples = EncodedExamples(
        ImageFeatures.concatenate(
            [examples.features.select_views(views), negatives.features.select_views(views)]
        ),
        create_extended_classes(class_count)[class_indices],
        examples.names + negatives.names,
        examples.digests + negatives.digests,
    )
    extended_request = FitRequest(
        request.encoder, request.stage_priors, KernelRidgeHead(), extended_examples
    )
    return CascadeClassifier.fit(extended_request)[0]


def restore_negative_classifier(
    state: PredictorState, classifier: CascadePredictor | None, negatives: EncodedExamples
) -> CascadePredictor:
    if classifier and (derived := classifier.derive_negative_classifier(negatives)):
        return derived
    classes = create_extended_classes(len(classifier.info.classes) if classifier else 1)
    return CascadeClassifier.from_state(state.get_nested(*NEGATIVE_STATE), classes, negatives, None)


def create_extended_classes(class_count: int) -> NDArray[Any]:
    """Return sorted placeholder labels for `class_count` classes and the negative class."""
    return np.array([f"{index:05d}" for index in range(class_count + 1)])


def flag_negative_class(xp: ModuleType, probabilities: Tensor, class_count: int) -> Tensor:
    """Return [n, 1]: 1 where the last of the `class_count` + 1 columns is the largest, else 0."""
    top_class_probability = xp.amax(probabilities[:, :class_count], **PER_ROW)
    return xp.where(top_class_probability < probabilities[:, class_count:], 1.0, 0.0)


def combine_flags(first: Tensor, second: Tensor) -> Tensor:
    """Return the logical OR of two tensors of 0.0 and 1.0."""
    return 1 - (1 - second) * (1 - first)
