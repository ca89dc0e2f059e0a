"""Negative examples beside classes that have only a text, and so no images to compare with.

An image is negative if it is as close to the negative examples as those are to each other. Matching
a text better than they do counts against that.

Shapes: n images, M negative examples, N classes, D features.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Self

import numpy as np

from handful.core.arrays import (
    PER_ROW,
    BoolArray,
    FloatArray,
    Tensor,
    ViewTensors,
    apply_in_batches,
    log_softmax,
    normalize_features,
)
from handful.core.forward import Stage, StageScores
from handful.core.inference import select_by_cumulative_probability
from handful.encoders.features import ImageFeatures, ViewWeights
from handful.zero_shot.matcher import TextMatcher
from handful.zero_shot.text_only import LOGIT_SCALE
from handful.zero_shot.text_stage import TextStage

# benchmarks/negative_examples.py measures these, which are all in units of a cosine.
_NEIGHBOR_TEMPERATURE = 0.05
_TEXT_WEIGHT = 2.0
# The threshold lies this many standard deviations below the negatives' leave-one-out scores.
_THRESHOLD_DEVIATIONS = 0.8
_MAX_STD = 0.05
# A negative example with no other this similar matches only its near-duplicates.
_MIN_NEIGHBOR_SIMILARITY = 0.7
_NEAR_DUPLICATE_SIMILARITY = 0.95
_MAX_NEGATIVE_COUNT = 2000


@dataclass(frozen=True)
class TextNegativeStage(Stage):
    """Appends the negative class as a last column to the logits of `base`.

    Attributes:
        vectors: The negative examples' L2-normalized embeddings [M, D].
        thresholds: The score [M] above which an image near each of them is negative.
    """

    base: TextStage
    vectors: FloatArray
    thresholds: FloatArray

    @classmethod
    def fit(cls, base: TextStage, negatives: ImageFeatures) -> Self:
        step = 1 + len(negatives) // _MAX_NEGATIVE_COUNT
        vectors = normalize_features(negatives.views[base.view][::step])
        similarities = vectors @ vectors.T
        np.fill_diagonal(similarities, -1)
        has_neighbor = similarities.max(1) > _MIN_NEIGHBOR_SIMILARITY
        scores, _ = _compute_negative_scores(np, base.matcher, vectors, similarities, vectors)
        # One threshold for each, since the negative examples may be of several kinds.
        thresholds = np.full(len(vectors), _NEAR_DUPLICATE_SIMILARITY)
        if len(scores := scores[has_neighbor, 0]):
            thresholds[has_neighbor] = scores - _THRESHOLD_DEVIATIONS * min(scores.std(), _MAX_STD)
        return cls(base, vectors, thresholds)

    @property
    def class_count(self) -> int:
        return self.base.class_count + 1

    @property
    def view_priors(self) -> ViewWeights:
        return self.base.view_priors

    @property
    def similarity_weights(self) -> ViewWeights:
        return self.base.similarity_weights

    @property
    def novelty_threshold(self) -> float:
        return self.base.novelty_threshold

    def compute_scores(self, xp: ModuleType, views: ViewTensors) -> StageScores:
        return StageScores(*apply_in_batches(xp, lambda batch: self._score_batch(xp, batch), views))

    def compute_prediction_sets(self, probabilities: FloatArray, coverage: float) -> BoolArray:
        return select_by_cumulative_probability(probabilities, coverage)

    def _score_batch(self, xp: ModuleType, views: ViewTensors) -> tuple[Tensor, Tensor]:
        base_scores = self.base.compute_scores(xp, views)
        embeddings = self.base.compute_embeddings(xp, views)
        scores, weights = _compute_negative_scores(
            xp, self.base.matcher, embeddings, embeddings @ self.vectors.T, self.vectors
        )
        margins = (scores - weights @ self.thresholds[:, None]) * LOGIT_SCALE
        negative_logits = xp.amax(base_scores.logits, **PER_ROW) + margins
        return xp.concatenate([base_scores.logits, negative_logits], axis=1), base_scores.novelty


def _compute_negative_scores(
    xp: ModuleType,
    matcher: TextMatcher,
    embeddings: Tensor,
    similarities: Tensor,
    negatives: FloatArray,
) -> tuple[Tensor, Tensor]:
    """Return the scores [n, 1], and the weight [n, M] of each negative example in them."""
    weights = xp.exp(log_softmax(similarities / _NEIGHBOR_TEMPERATURE, xp))
    matches = matcher.compute_matches(xp, embeddings)
    excess = matches - weights @ matcher.compute_matches(np, negatives)
    text_gain = (xp.exp(log_softmax(matches * LOGIT_SCALE, xp)) * excess).sum(**PER_ROW)
    return (weights * similarities).sum(**PER_ROW) - text_gain * _TEXT_WEIGHT, weights
