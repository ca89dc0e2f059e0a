"""Grouped, stratified cross-validation, on which calibration and the novelty threshold rest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from handful.core.arrays import BoolArray, FloatArray, IndexArray, rank_within_class
from handful.core.head import TrainingSet
from handful.encoders.features import ImageFeatures

FOLD_COUNT = 5
# Estimates from fewer out-of-fold examples are too noisy to use.
MIN_OUT_OF_FOLD_COUNT = 10

# Fits one or more heads to a training set. Returns each head's logits [n, N] and novelty [n, 1]
# for the held-out images.
type FoldScorer = Callable[[TrainingSet, ImageFeatures], list[tuple[FloatArray, FloatArray]]]


@dataclass(frozen=True)
class OutOfFoldScores:
    """The scores of one example from each group of near-duplicates.

    Attributes:
        rows: Their indices in the training set.
        labels: Their class indices.
    """

    rows: IndexArray
    labels: IndexArray
    logits: NDArray[np.float32]
    novelty: FloatArray

    @property
    def is_correct(self) -> BoolArray:
        return self.logits.argmax(1) == self.labels

    @property
    def balancing_weights(self) -> FloatArray:
        """Sample weights under which every class counts equally."""
        return 1 / np.bincount(self.labels)[self.labels]

    @property
    def balanced_accuracy(self) -> float:
        return float(np.average(self.is_correct, weights=self.balancing_weights))


def generate_folds(training_set: TrainingSet) -> Iterator[BoolArray]:
    """Yield each fold's held-out mask: a fifth of every class that has several examples.

    Near-duplicates share a fold, since one in the training part would leak the other's label.
    """
    fold_indices = _rank_groups(training_set) % FOLD_COUNT
    can_hold_out = training_set.shots[training_set.class_indices] > 1
    for fold_index in range(FOLD_COUNT):
        if (held_out := can_hold_out & (fold_indices == fold_index)).any():
            yield held_out


def generate_one_shot_folds(training_set: TrainingSet) -> Iterator[BoolArray]:
    """Yield masks that hold out all but one distinct example of each class."""
    ranks = _rank_groups(training_set)
    for fold_index in range(min(FOLD_COUNT, int(training_set.shots.max()))):
        yield ranks != fold_index % training_set.shots[training_set.class_indices]


def cross_validate(
    training_set: TrainingSet,
    folds: Iterator[BoolArray],
    score_fold: FoldScorer,
    head_count: int = 1,
) -> list[OutOfFoldScores]:
    """Return the out-of-fold scores of each of the `head_count` heads that `score_fold` fits."""
    distinct_rows = training_set.distinct_rows
    fold_rows = [np.empty(0, np.intp)]
    logits = [[np.empty((0, training_set.ways), np.float32)] for _ in range(head_count)]
    novelty = [[np.empty(0)] for _ in range(head_count)]
    for held_out in folds:
        fold_rows.append(distinct_rows[held_out[distinct_rows]])
        scores = score_fold(training_set[~held_out], training_set.features[fold_rows[-1]])
        for index, (fold_logits, fold_novelty) in enumerate(scores):
            logits[index].append(fold_logits.astype(np.float32))
            novelty[index].append(fold_novelty[:, 0])
    rows = np.concatenate(fold_rows)
    labels = training_set.class_indices[rows]
    return [
        OutOfFoldScores(rows, labels, np.concatenate(head_logits), np.concatenate(head_novelty))
        for head_logits, head_novelty in zip(logits, novelty, strict=True)
    ]


def _rank_groups(training_set: TrainingSet) -> IndexArray:
    """Return, for each row, the position of its near-duplicate group within its class."""
    groups, distinct_rows = training_set.groups, training_set.distinct_rows
    ranks = np.empty(groups.max() + 1, np.intp)
    ranks[groups[distinct_rows]] = rank_within_class(training_set.class_indices[distinct_rows])
    return ranks[groups]
