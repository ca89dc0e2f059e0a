"""The predictor for classes with names or descriptions, with or without examples."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from numpy.typing import NDArray

from handful.classification.cascade import CascadePredictor
from handful.classification.open_set import create_extended_classes
from handful.classification.stage import HeadStage
from handful.classification.state import restore_stages, store_stages
from handful.core.class_descriptions import ClassDescriptions
from handful.core.examples import EncodedExamples
from handful.core.forward import Cascade
from handful.core.predictor import Diagnostic, FitRequest, PredictorInfo
from handful.core.report import CrossValidationReport
from handful.core.state import PredictorState, add_prefix, select_prefix
from handful.zero_shot.negative_stage import TextNegativeStage
from handful.zero_shot.state import restore_text_stage, store_text_stage
from handful.zero_shot.text_embedding import get_text_aligned_view
from handful.zero_shot.text_fitting import fit_text_stages
from handful.zero_shot.text_stage import TextStage

_ARRAY_PREFIX = "names/"
# Below this `TextBlend.text_fraction`, the texts are reported as having little effect.
_MIN_STRONG_TEXT_FRACTION = 0.25


@dataclass(frozen=True)
class TextClassifier(CascadePredictor):
    """A cascade whose last stage also compares images with the classes' texts.

    Attributes:
        has_confidence: False if a class has no examples, so that nothing calibrates its
            probability.
    """

    descriptions: ClassDescriptions
    early_stages: tuple[HeadStage, ...]
    text_stage: TextStage
    has_confidence: bool

    @classmethod
    def supports_request(cls, request: FitRequest) -> bool:
        return request.descriptions is not None

    @classmethod
    def fit(cls, request: FitRequest) -> tuple[Self, CrossValidationReport]:
        descriptions = request.descriptions
        assert descriptions
        view = get_text_aligned_view(request.encoder)
        early_stages, stage, report = fit_text_stages(request, descriptions, view)
        return cls(descriptions, tuple(early_stages), stage, bool(stage.has_examples.all())), report

    @classmethod
    def supports_state(cls, state: PredictorState) -> bool:
        return bool(select_prefix(_ARRAY_PREFIX, state.arrays))

    @classmethod
    def from_state(
        cls,
        state: PredictorState,
        classes: NDArray[Any],
        examples: EncodedExamples,
        negatives: EncodedExamples | None,
    ) -> Self:
        stages = restore_stages(state, examples)
        descriptions, text_stage, has_confidence = restore_text_stage(
            select_prefix(_ARRAY_PREFIX, state.arrays), classes, stages[-1] if stages else None
        )
        return cls(descriptions, tuple(stages[:-1]), text_stage, has_confidence)

    def get_state(self) -> PredictorState:
        stages = list(self.early_stages)
        if scorer := self.text_stage.example_scorer:
            stages.append(scorer.stage)
        arrays = store_text_stage(self.descriptions, self.text_stage, self.has_confidence)
        return store_stages(stages) | PredictorState(arrays=add_prefix(_ARRAY_PREFIX, arrays))

    @property
    def cascade(self) -> Cascade:
        return (*self.early_stages, self.text_stage)

    @cached_property
    def info(self) -> PredictorInfo:
        return PredictorInfo(
            classes=self.descriptions.classes,
            first_stage_views=self.cascade[0].view_priors,
            similarity_weights=self.cascade[0].similarity_weights,
            has_confidence=self.has_confidence,
            calibration_count=len(self.text_stage.calibration.true_class_probabilities),
            descriptions=self.descriptions,
        )

    def derive_negative_classifier(self, negatives: EncodedExamples) -> CascadePredictor | None:
        if self.text_stage.has_examples.all():
            return None
        stage = TextNegativeStage.fit(self.text_stage, negatives.features)
        return _TextNegativeClassifier(self.descriptions, (), self.text_stage, False, stage)

    def get_diagnostics(self, examples: EncodedExamples) -> list[Diagnostic]:
        stage, classes = self.text_stage, self.descriptions.classes
        diagnostics = []
        if not stage.example_scorer:
            diagnostics.append(Diagnostic("names_only"))
        else:
            if stage.has_examples.sum() > 1:
                diagnostics.append(_diagnose_text_weight(stage.example_scorer.blend.text_fraction))
            if not stage.has_examples.all():
                values = {"classes": classes[~stage.has_examples].tolist()}
                diagnostics.append(Diagnostic("classes_without_examples", values))
        if len(indices := stage.find_complement_classes()):
            diagnostics.append(
                Diagnostic("negated_classes", {"classes": classes[indices].tolist()})
            )
        return diagnostics


@dataclass(frozen=True)
class _TextNegativeClassifier(TextClassifier):
    """The negative classifier of a `TextClassifier`. It is cheap to derive, and is not stored."""

    stage: TextNegativeStage

    @property
    def cascade(self) -> Cascade:
        return (self.stage,)

    @cached_property
    def info(self) -> PredictorInfo:
        classes = create_extended_classes(self.stage.base.class_count)
        return PredictorInfo(classes, self.stage.view_priors, self.stage.similarity_weights)

    def get_state(self) -> PredictorState:
        return store_stages([])


def _diagnose_text_weight(text_fraction: float) -> Diagnostic:
    if not text_fraction:
        return Diagnostic("names_ignored")
    return Diagnostic("names_weak" if text_fraction < _MIN_STRONG_TEXT_FRACTION else "names_used")
