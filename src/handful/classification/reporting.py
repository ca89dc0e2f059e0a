"""Summarizes a classifier's out-of-fold scores as a `CrossValidationReport`."""

from collections import Counter

import numpy as np

from handful.classification.accuracy_estimation import estimate_balanced_accuracy
from handful.classification.calibration import Calibration, sample_calibration_rows
from handful.classification.cross_validation import (
    MIN_OUT_OF_FOLD_COUNT,
    FoldScorer,
    OutOfFoldScores,
)
from handful.classification.label_issues import find_label_issues
from handful.classification.stage import HeadStage
from handful.core.examples import EncodedExamples
from handful.core.head import TrainingSet
from handful.core.report import CrossValidationReport


def build_report(
    training_set: TrainingSet,
    out_of_fold: OutOfFoldScores,
    stage: HeadStage,
    score_fold: FoldScorer,
    examples: EncodedExamples,
) -> CrossValidationReport:
    """Build the report of a cascade's last `stage`, which `score_fold` refits."""
    classes = examples.classes.tolist()
    predicted_indices = out_of_fold.logits.argmax(1).tolist()
    counts = Counter(zip(out_of_fold.labels.tolist(), predicted_indices, strict=True))
    estimate = estimate_balanced_accuracy(training_set, out_of_fold, score_fold)
    accuracy, interval = estimate or (None, None)
    has_view_weights = len(stage.prior) > 1 and training_set.ways > 1 and not stage.head
    return CrossValidationReport(
        accuracy=accuracy,
        interval=interval,
        confusion=[
            (classes[actual], classes[predicted], count)
            for (actual, predicted), count in sorted(counts.items())
        ],
        suspects=find_label_issues(training_set, out_of_fold, stage, examples),
        untested=[classes[index] for index in np.flatnonzero(training_set.shots == 1).tolist()],
        near_copies=len(examples) - len(training_set.distinct_rows),
        views=dict(stage.similarity_weights) if has_view_weights else {},
        mean_confidence=_compute_mean_confidence(out_of_fold, stage.calibration),
    )


def _compute_mean_confidence(
    out_of_fold: OutOfFoldScores, calibration: Calibration
) -> float | None:
    if len(out_of_fold.rows) < MIN_OUT_OF_FOLD_COUNT:
        return None
    logits = out_of_fold.logits[sample_calibration_rows(len(out_of_fold.rows))]
    return float(calibration.compute_probabilities(logits.astype(float)).max(1).mean())
