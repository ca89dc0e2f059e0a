"""Generalized zero-shot gating: between classes with examples and classes with only a text.

Example scores and text scores have different scales, so each ranks only its own classes, and a
logistic gate decides between the two groups. If the examples match their own texts best, the gate
compares text matches. If not, it relies on the image's novelty, and on whether the image matches
a text better than the examples do.

Shapes: n images, E classes with examples, M without, N = E + M, D features.
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from handful.core.arrays import (
    PER_ROW,
    BoolArray,
    FloatArray,
    IndexArray,
    Tensor,
    log_softmax,
    normalize_features,
)
from handful.core.head import TrainingSet
from handful.encoders.features import Features
from handful.zero_shot.matcher import TextMatcher
from handful.zero_shot.text_only import LOGIT_SCALE


class GateRule(NamedTuple):
    """The gate's coefficients. Fitted by log loss in benchmarks/tune_zero_shot.py.

    Attributes:
        reliability: The intercept and the slope on the text margin of the log odds that texts can
            compare all classes.
        if_reliable, if_unreliable: The weights of the gate's features in either case.
    """

    reliability: tuple[float, ...] = (-0.37, 0.4)
    if_reliable: tuple[float, ...] = (1.54, 0.0, 1.04, 0.0, 0.0, 0.93)
    if_unreliable: tuple[float, ...] = (-1.71, 1.27, 0.0, 0.55, 0.14, 8.29)

    def compute_weights(self, text_margin: Any) -> Any:
        intercept, slope = self.reliability
        reliability = (1 + np.tanh((intercept + slope * text_margin) / 2)) / 2
        reliable_weights = reliability * np.array(self.if_reliable)
        return reliable_weights + (1 - reliability) * np.array(self.if_unreliable)


RULE = GateRule()
_PERCENT = 100  # Cosines are small, so the rule takes them in hundredths.


def compute_text_margin(
    training_set: TrainingSet, view: str, matcher: TextMatcher, has_examples: BoolArray
) -> float:
    """Return by how many hundredths an example matches its own text better than the best other."""
    rows = training_set.distinct_rows
    rows = rows[matcher.has_text[has_examples][training_set.class_indices[rows]]]
    if not len(rows):
        return 0.0
    class_indices = training_set.class_indices[rows]
    embeddings = normalize_features(training_set.features.views[view][rows], np.float32)
    matches = matcher.compute_matches(np, embeddings)
    true_cells = np.arange(len(rows)), np.flatnonzero(has_examples)[class_indices]
    true_matches = matches[true_cells]
    matches[true_cells] = -1
    margins = true_matches - matches.max(1)
    return _PERCENT * float(np.average(margins, weights=1 / training_set.shots[class_indices]))


@dataclass(frozen=True)
class GroupMixture:
    """Combines the logits of the two groups of classes.

    Attributes:
        has_examples: [N].
        example_matches: Between each class's examples and each text-only class [E, M].
        gate_weights: For the columns of `compute_gate_features`.
    """

    has_examples: BoolArray
    example_matches: Features
    gate_weights: FloatArray

    @classmethod
    def from_weights(
        cls,
        matcher: TextMatcher,
        has_examples: BoolArray,
        class_means: Features,
        gate_weights: FloatArray,
    ) -> Self:
        """Build the mixture from the mean embedding of each class's examples [E, D]."""
        example_matches = matcher.compute_matches(np, class_means)[:, ~has_examples]
        return cls(has_examples, example_matches, gate_weights)

    @property
    def text_only_indices(self) -> IndexArray:
        return np.flatnonzero(~self.has_examples)

    def mix_logits(
        self, xp: ModuleType, matches: Tensor, example_logits: Tensor, excess_novelty: Tensor
    ) -> Tensor:
        """Return [n, N] from the text `matches` [n, N] and the calibrated `example_logits` [n, E].

        Args:
            excess_novelty: The examples' novelty score minus its threshold [n, 1].
        """
        gate_features = self.compute_gate_features(xp, matches, example_logits, excess_novelty)
        log_odds = gate_features @ self.gate_weights[:, None]
        text_logits = xp.take(matches, self.text_only_indices, axis=1) * LOGIT_SCALE
        groups = [log_softmax(example_logits, xp), log_softmax(text_logits, xp) + log_odds]
        order = np.concatenate([np.flatnonzero(self.has_examples), self.text_only_indices])
        return xp.take(xp.concatenate(groups, axis=1), order.argsort(), axis=1)

    def compute_gate_features(
        self, xp: ModuleType, matches: Tensor, example_logits: Tensor, excess_novelty: Tensor
    ) -> Tensor:
        """Return [n, 6] features, each of which is evidence for the text-only classes."""
        text_only_matches = xp.take(matches, self.text_only_indices, axis=1)
        other_matches = xp.take(matches, np.flatnonzero(self.has_examples), axis=1)
        best_match = xp.amax(text_only_matches, **PER_ROW)
        # The matches of the examples of the classes that the image would otherwise get.
        baseline = xp.exp(log_softmax(example_logits, xp)) @ self.example_matches
        text_probabilities = xp.exp(log_softmax(text_only_matches * LOGIT_SCALE, xp))
        example_class_count, text_class_count = self.example_matches.shape
        ones = best_match * 0 + 1
        columns = [
            ones,
            ones * math.log(text_class_count / example_class_count),
            (best_match - xp.amax(other_matches, **PER_ROW)) * _PERCENT,
            (text_probabilities * (text_only_matches - baseline)).sum(**PER_ROW) * _PERCENT,
            best_match * _PERCENT,
            excess_novelty,
        ]
        return xp.concatenate(columns, axis=1)
