"""Blends text matches into the examples' logits, as far as the examples match their own texts.

No text was fitted to the examples, so even one example per class is a valid test of the texts.

Shapes: n images, N classes, D features.
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from handful.core.arrays import Tensor, encode_one_hot, normalize_features, sum_by_group
from handful.core.head import TrainingSet
from handful.encoders.features import Features
from handful.zero_shot.matcher import TextMatcher


class TextWeightRule(NamedTuple):
    """Maps a `TextAgreement` to the texts' weight. Fitted in benchmarks/tune_zero_shot.py.

    Attributes:
        max_weight: The weight of fully reliable texts, at one shot.
        midpoint: The standardized margin at which the logistic reliability is 0.5.
        small_sample_discount: Lowers the midpoint by this over the square root of the number of
            comparisons, since a few cannot show a large margin.
        per_deficit: Raises the midpoint by this for each 0.01 of `TextAgreement.deficit`.
        shots_exponent: The weight falls with this power of the shots.
    """

    max_weight: float = 8.06
    midpoint: float = 1.13
    small_sample_discount: float = 1.38
    per_deficit: float = 0.32
    shots_exponent: float = 0.1


RULE = TextWeightRule()
_LOGISTIC_SLOPE = 4
_PRIOR_STD = 0.01
_PRIOR_DEGREES_OF_FREEDOM = 2
_EXPECTED_MATCH = 0.1
# Below this weight, texts would only add noise, and are ignored.
_MIN_WEIGHT = 0.5
# Texts and examples are correlated. This fraction of the matches that the examples' scores imply
# is subtracted, and the sum is damped by `DAMPING` for each unit of weight.
_REDUNDANCY = 0.45
DAMPING = 0.05


class TextAgreement(NamedTuple):
    """How well the examples match their texts. Each field is a number, or an array over tasks.

    Attributes:
        margin: The mean excess cosine of an example with its own text, after centering the
            matches by row and by column.
        residual_std: The standard deviation of the matches that the margin leaves unexplained.
        deficit: How far a class's match with its own text is below `_EXPECTED_MATCH`, on average.
            That distinguishes codes from words, even with two classes.
    """

    margin: Any
    residual_std: Any
    deficit: Any
    ways: Any
    shots: Any

    @classmethod
    def from_examples(cls, training_set: TrainingSet, view: str, matcher: TextMatcher) -> Self:
        """Measure the agreement, with classes weighted equally and near-duplicates counted once."""
        rows, ways = training_set.distinct_rows, training_set.ways
        class_indices = training_set.class_indices[rows]
        embeddings = normalize_features(training_set.features.views[view][rows], np.float32)
        matches = matcher.compute_matches(np, embeddings)
        weights = (1 / (ways * training_set.shots[class_indices]))[:, None]
        centered = matches - (weights * matches).sum(0)
        centered -= centered.mean(1, keepdims=True)
        targets = encode_one_hot(class_indices, ways, np.float32) - 1 / ways
        margin = (weights * centered * targets).sum() / (1 - 1 / ways)
        sample_size = 1 / np.square(weights).sum()
        squared_error = sample_size * (weights * np.square(centered - margin * targets)).sum()
        degrees_of_freedom = (sample_size - 1) * (ways - 1) - 1
        # A few matches may be similar by chance, so their variance is pooled with a prior.
        pooled_error = squared_error + _PRIOR_DEGREES_OF_FREEDOM * _PRIOR_STD**2
        residual_std = math.sqrt(pooled_error / (degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM))
        true_matches = matches[np.arange(len(rows)), class_indices]
        class_matches = np.bincount(class_indices, true_matches) / training_set.shots
        deficits = (_EXPECTED_MATCH - class_matches[matcher.has_text]).clip(min=0)
        return cls(margin, residual_std, deficits.mean(), ways, sample_size / ways)

    def compute_weight(self, rule: TextWeightRule = RULE) -> Any:
        """Return the weight of a text cosine, relative to example scores from 0 to 1."""
        comparison_count = self.shots * (self.ways - 1)
        midpoint = rule.midpoint - rule.small_sample_discount / np.sqrt(comparison_count)
        midpoint = midpoint + rule.per_deficit * (100 * self.deficit)
        standardized_margin = self.margin / self.residual_std
        reliability = (1 + np.tanh(_LOGISTIC_SLOPE * (standardized_margin - midpoint) / 2)) / 2
        return rule.max_weight * reliability / self.shots**rule.shots_exponent


@dataclass(frozen=True)
class TextBlend:
    """Adds text matches to the logits of the classes that have examples.

    Attributes:
        matcher: For those classes.
        class_means: The mean embedding of each class's examples [N, D].
        weight: 0 if the examples contradict the texts.
    """

    matcher: TextMatcher
    class_means: Features
    weight: Any

    @classmethod
    def fit(cls, training_set: TrainingSet, view: str, matcher: TextMatcher) -> Self:
        class_indices = training_set.class_indices
        embeddings = normalize_features(training_set.features.views[view], np.float32)
        means = sum_by_group(embeddings, class_indices) / np.bincount(class_indices)[:, None]
        weight = 0.0
        if training_set.ways > 1:
            agreement = TextAgreement.from_examples(training_set, view, matcher)
            weight = float(agreement.compute_weight(RULE))
        return cls(matcher, means.astype(np.float32), weight if weight >= _MIN_WEIGHT else 0.0)

    @property
    def text_fraction(self) -> float:
        """The texts' approximate contribution to a prediction, from 0 to 1."""
        return float(self.weight / (self.weight + RULE.max_weight))

    def blend_logits(
        self, xp: ModuleType, embeddings: Tensor, logits: Tensor, scale: float
    ) -> Tensor:
        """Return [n, N] from L2-normalized `embeddings` and the example scores times `scale`.

        Some texts match every image of a task better than others, so each match is centered on
        the examples' mean.
        """
        centered_means = self.class_means - self.class_means.mean(0)
        implied = logits @ (_REDUNDANCY / scale * centered_means)
        baseline = self.matcher.compute_matches(np, self.class_means).mean(0)
        matches = self.matcher.compute_matches(xp, embeddings - implied) - baseline
        return (logits + matches * (scale * self.weight)) / (1 + DAMPING * self.weight)
