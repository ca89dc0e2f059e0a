"""Evaluates a saved model against labelled images."""

import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from handful.classification.accuracy_estimation import compute_wilson_interval
from handful.classification.calibration import compute_calibration_error
from handful.core.class_aliases import resolve_aliases
from handful.core.evaluation_result import ClassScore, ModelShape, Result
from handful.core.examples import NEGATIVE_LABEL, compute_example_digest
from handful.core.predictions import NOT_AN_EXAMPLE, REJECT, Prediction
from handful.data.examples import read_examples
from handful.data.labels import unify_labels
from handful.model import Model
from handful.pipeline.prediction import predict_images
from handful.utils.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

# The outcome of a rejected image whose label is the good class.
_UNNAMED_DEFECT = "(a defect)"


def evaluate_model(model: Model, data_path: Path) -> Result:
    """Score `model` on the labelled images at `data_path`, except those that are its examples."""
    classes = model.classes.tolist()
    start_time = time.perf_counter()
    samples = _predict_new_images(model, data_path)
    known = [(prediction, label) for prediction, label in samples if label in classes]
    if not known:
        raise InputError(
            f"{data_path} holds no new image of the model's classes: "
            f"{format_truncated_list(classes)}."
        )
    # With one class the verdict is scored, and the images of any other label are defects.
    is_one_class = len(classes) == 1
    scored = samples if is_one_class else known
    outcomes = [(label, _get_outcome(prediction, label, model)) for prediction, label in scored]
    class_scores = _compute_class_scores(outcomes, classes)
    is_correct = np.array([label == outcome for label, outcome in outcomes])

    metrics: dict[str, Any] = {"class_mean": np.mean([score.accuracy for score in class_scores])}
    if not is_one_class:
        if model.decision_rule.has_confidence:
            confidences = np.array([prediction.confidence for prediction, _ in known])
            metrics["calibration_error"] = compute_calibration_error(confidences, is_correct)
        metrics["coverage"] = np.mean(
            [label in prediction.candidates for prediction, label in known]
        )
    metrics["known_flagged"] = np.mean([prediction.unknown for prediction, _ in known])
    if flags := [prediction.unknown for prediction, label in samples if label not in classes]:
        usage = "as defects" if is_one_class else "only in others_flagged"
        logger.info("Images of other classes, which are counted %s: %d.", usage, len(flags))
        metrics["others_flagged"] = np.mean(flags)
    low, high = compute_wilson_interval(is_correct.mean(), len(is_correct))
    shots = round(len(model.examples) / len(classes))
    queries = round(len(is_correct) / len(class_scores))
    return Result(
        method=model.method.text,
        shape=ModelShape(len(classes), shots, queries, episodes=1, images=len(is_correct)),
        mean=float(is_correct.mean()),
        ci95=(high - low) / 2,
        seconds=time.perf_counter() - start_time,
        metrics={name: float(value) for name, value in metrics.items()},
        classes=class_scores,
    )


def _predict_new_images(model: Model, data_path: Path) -> list[tuple[Prediction, Any]]:
    """Return the prediction and the true label of each image that is not an example."""
    labelled = read_examples(data_path, min_classes=1)
    batch = predict_images(model, labelled.paths + labelled.negatives)
    batch.require_readable()
    labels = unify_labels(
        resolve_aliases(labelled.labels, model.class_aliases),
        model.classes.tolist(),
        from_directories=labelled.from_directories,
    )
    labels += [NEGATIVE_LABEL] * len(labelled.negatives)
    example_digests = set(model.examples.digests)
    samples = [
        (prediction, labels[row])
        for row, prediction in batch.to_predictions().items()
        if batch.example_classes[row] == NOT_AN_EXAMPLE
        and compute_example_digest(str(prediction.path)) not in example_digests
    ]
    if skipped_count := len(labels) - len(samples):
        logger.info(
            "Images skipped because they are among the model's examples: %d.", skipped_count
        )
    return samples


def _get_outcome(prediction: Prediction, label: Any, model: Model) -> Any:
    """Return the value that counts as correct if it equals the true `label`."""
    if prediction.verdict != REJECT or prediction.label != model.good_class:
        return prediction.label
    # A model without defect classes cannot name a defect, so rejecting one is correct.
    return label if len(model.classes) == 1 and label != model.good_class else _UNNAMED_DEFECT


def _compute_class_scores(outcomes: list[tuple[Any, Any]], classes: list[Any]) -> list[ClassScore]:
    """Count pairs of true label and outcome, for `classes` first and then for any other label."""
    counts_by_label: dict[Any, Counter[Any]] = {label: Counter() for label in classes}
    for label, outcome in outcomes:
        counts_by_label.setdefault(label, Counter())[outcome] += 1
    return [
        ClassScore(
            label,
            counts.total(),
            counts[label],
            {outcome: count for outcome, count in counts.most_common() if outcome != label},
        )
        for label, counts in counts_by_label.items()
        if counts
    ]
