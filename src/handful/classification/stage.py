"""One stage of a cascade classifier: a head, its calibration and its novelty threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Self, cast

import numpy as np

from handful.classification import novelty_threshold
from handful.classification.calibration import Calibration
from handful.classification.cross_validation import (
    OutOfFoldScores,
    cross_validate,
    generate_folds,
)
from handful.classification.early_exit import EarlyExitRule
from handful.classification.feature_lifting import FeatureLift
from handful.classification.novelty import compute_logits_and_novelty
from handful.core.arrays import BoolArray, FloatArray, ViewTensors, softmax
from handful.core.forward import Stage, StageScores
from handful.core.head import FittedHead, Head, HeadTraits, TrainingSet
from handful.encoders.features import PIXEL_VIEW, ImageFeatures, ViewWeights
from handful.heads.kernel_ridge import FittedKernelRidge, KernelRidgeHead


@dataclass(frozen=True)
class HeadStage(Stage):
    """Scores images with a head that was fitted to the examples.

    Attributes:
        prior: Its views, with their weights before any example was seen.
        reference: Supplies the novelty, whichever head supplies the logits.
        threshold: The novelty above which an image is unknown.
        calibration: That of `head`; or of `reference`, if `head` cannot be calibrated.
        head: None if `reference` also supplies the logits.
        exit_rule: None for the last stage.
        lift: For a feature matrix whose norms separate the classes.
    """

    prior: ViewWeights
    reference: FittedKernelRidge
    threshold: float
    calibration: Calibration
    head: FittedHead | None = None
    traits: HeadTraits = field(default_factory=HeadTraits)
    exit_rule: EarlyExitRule | None = None
    lift: FeatureLift | None = None

    @property
    def class_count(self) -> int:
        return self.reference.class_count

    @property
    def view_priors(self) -> ViewWeights:
        return self.prior

    @property
    def similarity_weights(self) -> ViewWeights:
        return self.reference.weights

    @property
    def novelty_threshold(self) -> float:
        return self.threshold

    @property
    def required_views(self) -> list[str]:
        return [*self.prior, PIXEL_VIEW] if self.traits.adapts_network else list(self.prior)

    @property
    def needs_all_rows(self) -> bool:
        # Other heads bound their own memory, and a transductive one needs every image at once.
        return self.head is not None

    def compute_scores(self, xp: ModuleType, views: ViewTensors) -> StageScores:
        if self.lift:
            views = self.lift.transform_views(xp, views)
        logits, novelty = compute_logits_and_novelty(xp, self.reference, views)
        reference_logits = logits
        if self.head and xp is np:
            logits = self.head.compute_logits(ImageFeatures(views))
        elif self.head:
            logits = self.head.record_logits(xp, views)
        if self.traits.from_attributes:
            return StageScores(logits, novelty)
        if self.traits.transductive:
            set_logits = self.calibration.scale_logits(xp, reference_logits)
            return StageScores(logits, novelty, set_logits=set_logits)
        calibrated = self.calibration.scale_logits(xp, logits)
        if not self.exit_rule:
            return StageScores(calibrated, novelty)
        exit_margin = self.exit_rule.compute_exit_margin(
            xp, logits, softmax(calibrated, xp), self.threshold - novelty
        )
        return StageScores(calibrated, novelty, exit_margin)

    def compute_prediction_sets(self, probabilities: FloatArray, coverage: float) -> BoolArray:
        return self.calibration.compute_prediction_sets(probabilities, coverage)


@dataclass(frozen=True)
class StageFitter:
    """Fits and cross-validates the stages of a cascade.

    Attributes:
        head: None if `reference_head` also supplies the logits.
        stage_priors: The views of each stage, with their prior weights.
    """

    reference_head: KernelRidgeHead
    head: Head | None
    stage_priors: Sequence[ViewWeights]

    @classmethod
    def from_head(cls, head: Head, stage_priors: Sequence[ViewWeights]) -> Self:
        """Plan one stage for each prior if `head` blends views, else one stage with all views."""
        if head.traits.blends_views:
            return cls(cast(KernelRidgeHead, head), None, stage_priors)
        return cls(KernelRidgeHead(), head, stage_priors[-1:])

    def fit(self, training_set: TrainingSet) -> tuple[list[HeadStage], OutOfFoldScores]:
        """Return the stages, and the last stage's out-of-fold scores."""
        references = self.reference_head.fit_blends(training_set, self.stage_priors)
        folds = generate_folds(training_set)
        all_scores = cross_validate(training_set, folds, self.score_fold, len(references))
        traits = (self.head or self.reference_head).traits
        log_gain_std = (traits if traits.is_calibratable else KernelRidgeHead.traits).log_gain_std
        stages = []
        for prior, reference, scores in zip(self.stage_priors, references, all_scores, strict=True):
            estimator = novelty_threshold.ThresholdEstimator.from_fit(
                training_set, scores, reference, prior
            )
            exit_rule = None
            if reference is not references[-1]:
                exit_rule = EarlyExitRule.from_heads(reference, prior, references[-1])
            stage = HeadStage(
                prior=prior,
                reference=reference,
                threshold=estimator.compute_threshold(novelty_threshold.RULE),
                calibration=Calibration.fit(scores, log_gain_std),
                head=self.head.fit(training_set) if self.head else None,
                traits=traits,
                exit_rule=exit_rule,
            )
            stages.append(stage)
        return stages, all_scores[-1]

    def select_last_stage(self) -> "StageFitter":
        return StageFitter(self.reference_head, self.head, self.stage_priors[-1:])

    def score_fold(
        self, training_set: TrainingSet, held_out: ImageFeatures
    ) -> list[tuple[FloatArray, FloatArray]]:
        """Implement `FoldScorer`, with the reference's logits if the head cannot be calibrated."""
        # Single precision is twice as fast, and these scores are only aggregated.
        references = self.reference_head.fit_blends(training_set, self.stage_priors, np.float32)
        scores = [
            compute_logits_and_novelty(np, reference, held_out.views) for reference in references
        ]
        if self.head and self.head.traits.is_calibratable:
            logits = self.head.fit(training_set).compute_logits(held_out)
            return [(logits, novelty) for _, novelty in scores]
        return scores
