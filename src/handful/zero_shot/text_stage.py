"""The last stage of a classifier that uses class names.

Shapes: n images, N classes.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from handful.classification.calibration import Calibration
from handful.classification.novelty import compute_logits_and_novelty
from handful.classification.stage import HeadStage
from handful.core.arrays import (
    PER_ROW,
    BoolArray,
    FloatArray,
    IndexArray,
    Tensor,
    ViewTensors,
    apply_in_batches,
    l2_normalize,
)
from handful.core.forward import Stage, StageScores
from handful.encoders.features import ViewWeights
from handful.zero_shot.group_mixture import GroupMixture
from handful.zero_shot.matcher import TextMatcher, compute_group_maxima
from handful.zero_shot.text_blend import TextBlend
from handful.zero_shot.text_only import LOGIT_SCALE, NOVELTY_THRESHOLD, compute_text_novelty


@dataclass(frozen=True)
class ExampleScorer:
    """The examples' stage, calibrated with the texts blended in, and that blend."""

    stage: HeadStage
    blend: TextBlend

    def compute_scores(
        self, xp: ModuleType, views: ViewTensors, embeddings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the calibrated logits of the classes that have examples, and the novelty."""
        reference = self.stage.reference
        logits, novelty = compute_logits_and_novelty(xp, reference, views)
        if self.blend.weight:
            logits = self.blend.blend_logits(xp, embeddings, logits, reference.scale)
        return self.stage.calibration.scale_logits(xp, logits), novelty


@dataclass(frozen=True)
class TextStage(Stage):
    """Scores images by the classes' texts, and by their examples where they have some.

    Attributes:
        view: The view that is compared with the texts.
        matcher, column_classes: The matcher's columns are the classes, followed by the merged
            descriptions that no example covers. `column_classes` is the class of each column.
        example_scorer: None if no class has examples.
        mixture: None unless some columns have examples and others have none.
    """

    view: str
    matcher: TextMatcher
    column_classes: IndexArray
    example_scorer: ExampleScorer | None = None
    mixture: GroupMixture | None = None

    @property
    def class_count(self) -> int:
        return int(self.column_classes.max()) + 1

    @property
    def view_priors(self) -> ViewWeights:
        return self.example_scorer.stage.prior if self.example_scorer else {self.view: 1.0}

    @property
    def similarity_weights(self) -> ViewWeights:
        scorer = self.example_scorer
        return scorer.stage.similarity_weights if scorer else self.view_priors

    @property
    def novelty_threshold(self) -> float:
        return self.example_scorer.stage.threshold if self.example_scorer else NOVELTY_THRESHOLD

    @property
    def has_examples(self) -> BoolArray:
        if self.mixture:
            return self.mixture.has_examples[: self.class_count]
        return np.full(self.class_count, self.example_scorer is not None)

    @property
    def calibration(self) -> Calibration:
        """The calibration for prediction sets, which needs examples of every class."""
        if self.example_scorer and not self.mixture:
            return self.example_scorer.stage.calibration
        return Calibration()

    def compute_scores(self, xp: ModuleType, views: ViewTensors) -> StageScores:
        return StageScores(*apply_in_batches(xp, lambda batch: self._score_batch(xp, batch), views))

    def compute_prediction_sets(self, probabilities: FloatArray, coverage: float) -> BoolArray:
        return self.calibration.compute_prediction_sets(probabilities, coverage)

    def compute_embeddings(self, xp: ModuleType, views: ViewTensors) -> Tensor:
        return l2_normalize(xp, views[self.view].reshape(-1, self.matcher.vectors.shape[1]))

    def find_complement_classes(self) -> IndexArray:
        """Return the indices of the negated classes, unless the examples contradict the texts."""
        scorer = self.example_scorer
        uses_texts = not scorer or self.mixture or scorer.blend.weight
        return self.column_classes[self.matcher.is_complement & bool(uses_texts)]

    def _score_batch(self, xp: ModuleType, views: ViewTensors) -> tuple[Tensor, Tensor]:
        embeddings = self.compute_embeddings(xp, views)
        threshold = self.novelty_threshold
        if self.example_scorer:
            logits, novelty = self.example_scorer.compute_scores(xp, views, embeddings)
        else:
            matches = self.matcher.compute_matches(xp, embeddings)
            logits, novelty = matches * LOGIT_SCALE, compute_text_novelty(xp, matches)
        if self.mixture:
            matches = self.matcher.compute_matches(xp, embeddings)
            logits = self.mixture.mix_logits(xp, matches, logits, novelty - threshold)
            # An image is unknown only if it is unlike the examples and matches no other text.
            text_only_matches = xp.take(matches, self.mixture.text_only_indices, axis=1)
            text_novelty = compute_text_novelty(xp, text_only_matches)
            text_novelty = text_novelty * (threshold / NOVELTY_THRESHOLD)
            novelty = xp.amin(xp.concatenate([novelty, text_novelty], axis=1), **PER_ROW)
        if len(self.find_complement_classes()):
            # A class and its complement cover every image, so novelty is capped at the threshold.
            novelty = threshold - (threshold - novelty).clip(min=0)
        return compute_group_maxima(xp, logits, self.column_classes), novelty
