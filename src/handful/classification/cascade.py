"""The few-shot classifier: a cascade of stages, from the cheapest encoder to the costliest."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from handful.classification.feature_lifting import fit_feature_lift
from handful.classification.near_duplicates import group_near_duplicates
from handful.classification.reporting import build_report
from handful.classification.stage import HeadStage, StageFitter
from handful.classification.state import restore_stages, store_stages
from handful.core.examples import EncodedExamples
from handful.core.forward import Cascade, ForwardContext, ForwardOutputs
from handful.core.head import TrainingSet
from handful.core.predictor import FitRequest, Predictor, PredictorInfo
from handful.core.report import CrossValidationReport
from handful.core.state import PredictorState
from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.utils.hardware import limit_thread_pools


class CascadePredictor(Predictor):
    """A predictor whose forward pass is one cascade. Composite predictors are built from these."""

    @property
    def cascade(self) -> Cascade:
        """The stages in order. An image is labelled by the first that exits, else by the last."""
        raise NotImplementedError

    def forward(self, context: ForwardContext) -> ForwardOutputs:
        return context.run_cascades([self.cascade])[0]

    def derive_negative_classifier(self, negatives: EncodedExamples) -> "CascadePredictor | None":
        """Return this classifier with `negatives` as a last class, if that needs no new fit."""
        return None


@dataclass(frozen=True)
class CascadeClassifier(CascadePredictor):
    """A head that is fitted to the examples, with one stage for each stage of the encoder."""

    classes: NDArray[Any]
    stages: tuple[HeadStage, ...]

    @classmethod
    def supports_request(cls, request: FitRequest) -> bool:
        return True

    @classmethod
    @limit_thread_pools()
    def fit(cls, request: FitRequest) -> tuple[Self, CrossValidationReport]:
        examples = request.examples
        features, lift = examples.features, None
        if not request.encoder:
            lift = fit_feature_lift(features.views[DEFAULT_VIEW], examples.class_indices)
        if lift:
            features = ImageFeatures(lift.transform_views(np, features.views))
        training_set = build_training_set(request, features)
        fitter = StageFitter.from_head(request.head, request.stage_priors)
        stages, out_of_fold = fitter.fit(training_set)
        score_fold = fitter.select_last_stage().score_fold
        report = build_report(training_set, out_of_fold, stages[-1], score_fold, examples)
        return cls(examples.classes, tuple(replace(stage, lift=lift) for stage in stages)), report

    @classmethod
    def supports_state(cls, state: PredictorState) -> bool:
        return bool(state.fields.get("stages"))

    @classmethod
    def from_state(
        cls,
        state: PredictorState,
        classes: NDArray[Any],
        examples: EncodedExamples,
        negatives: EncodedExamples | None,
    ) -> Self:
        return cls(classes, tuple(restore_stages(state, examples)))

    def get_state(self) -> PredictorState:
        return store_stages(self.stages)

    @property
    def cascade(self) -> Cascade:
        return self.stages

    @cached_property
    def info(self) -> PredictorInfo:
        first_stage, last_stage = self.stages[0], self.stages[-1]
        return PredictorInfo(
            classes=self.classes,
            first_stage_views=first_stage.view_priors,
            similarity_weights=first_stage.similarity_weights,
            traits=last_stage.traits,
            has_confidence=True,
            calibration_count=len(last_stage.calibration.true_class_probabilities),
        )


def build_training_set(request: FitRequest, features: ImageFeatures) -> TrainingSet:
    """Group the near-duplicates among the request's examples, which have these `features`."""
    examples, priors = request.examples, request.stage_priors
    paths = examples.names if request.encoder else None
    groups = group_near_duplicates(
        features.concatenate_views(priors[0]), examples.class_indices, paths
    )
    return TrainingSet(features, examples.class_indices, groups, priors[-1])
