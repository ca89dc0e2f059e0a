"""Label error detection: finds mislabelled examples from their out-of-fold logits.

A label is modelled as correct, or with probability `noise_rate` as a uniformly random other class.
The noise rate and the logits' gain are estimated jointly: a gain that is fitted alone explains
wrong labels as uncertainty, and so hides them.
"""

from dataclasses import replace

import numpy as np

from handful.classification.calibration import (
    Calibration,
    compute_label_probabilities,
    sample_calibration_rows,
)
from handful.classification.cross_validation import MIN_OUT_OF_FOLD_COUNT, OutOfFoldScores
from handful.classification.stage import HeadStage
from handful.core.arrays import FloatArray, softmax, split_into_batches
from handful.core.examples import EncodedExamples
from handful.core.head import TrainingSet
from handful.core.report import LabelIssue
from handful.heads.kernel_ridge import KernelRidgeHead

# An example is reported if its label is at least this likely to be wrong. Checking one costs a user
# little, so this is well under a half. Chosen in benchmarks/label_noise.py.
_MIN_ERROR_PROBABILITY = 0.125
_MIN_GROUP_ERROR_PROBABILITY = 0.5
# The grid of the posterior. The prior is uniform over the noise rates, and normal over the log
# gains, which are in standard deviations.
_NOISE_RATES = np.geomspace(0.005, 0.16, 6)
_LOG_GAINS = np.linspace(-3, 5, 17)
_BATCH_SIZE = 1024


def find_label_issues(
    training_set: TrainingSet,
    out_of_fold: OutOfFoldScores,
    stage: HeadStage,
    examples: EncodedExamples,
    min_error_probability: float = _MIN_ERROR_PROBABILITY,
) -> list[LabelIssue]:
    """Return the misclassified examples that may be mislabelled, the most probable first."""
    if len(examples) < MIN_OUT_OF_FOLD_COUNT or out_of_fold.is_correct.all():
        return []
    traits = stage.traits if stage.traits.is_calibratable else KernelRidgeHead.traits
    calibration = stage.calibration
    errors = estimate_label_error_probabilities(out_of_fold, calibration, traits.log_gain_std)
    groups = training_set.groups[out_of_fold.rows]
    group_sizes = np.bincount(training_set.groups)[groups]
    # Unless the rest of the class outnumbers a group, the rest may be the mislabelled part.
    is_minority = 2 * group_sizes < np.bincount(training_set.class_indices)[out_of_fold.labels]
    is_issue = (errors >= min_error_probability) & ~out_of_fold.is_correct & is_minority
    classes = examples.classes.tolist()
    issues = []
    for index in sorted(np.flatnonzero(is_issue), key=lambda index: -errors[index]):
        probabilities = calibration.compute_probabilities(out_of_fold.logits[index].astype(float))
        label, predicted = classes[out_of_fold.labels[index]], classes[probabilities.argmax()]
        rows = out_of_fold.rows[index : index + 1]
        if errors[index] >= _MIN_GROUP_ERROR_PROBABILITY:
            # Only the first of a group of near-duplicates was scored; a clear error implicates all.
            rows = np.flatnonzero(training_set.groups == groups[index])
        issues += [
            LabelIssue(examples.names[row], label, predicted, float(probabilities.max()))
            for row in rows
        ]
    return issues


def estimate_label_error_probabilities(
    out_of_fold: OutOfFoldScores, calibration: Calibration, log_gain_std: float
) -> FloatArray:
    """Return the posterior probability that each out-of-fold row's label is wrong."""
    logits, labels = out_of_fold.logits, out_of_fold.labels
    class_count = logits.shape[1]
    scale_logits = replace(calibration, gain=1.0).scale_logits
    sample = sample_calibration_rows(len(labels))
    gains = np.exp(log_gain_std * _LOG_GAINS)
    predicted = compute_label_probabilities(scale_logits(np, logits[sample]), labels[sample], gains)
    correct, wrong = _compute_joint_likelihoods(predicted, _NOISE_RATES[:, None, None], class_count)
    log_posterior = np.log(correct + wrong).sum(-1) - _LOG_GAINS**2 / 2
    posterior = softmax(log_posterior.ravel()).reshape(log_posterior.shape)
    noise_rate = posterior.sum(1) @ _NOISE_RATES
    gain = np.exp(log_gain_std * posterior.sum(0, keepdims=True) @ _LOG_GAINS)

    batches = [
        compute_label_probabilities(scale_logits(np, logits[rows]), labels[rows], gain)[0]
        for rows in split_into_batches(len(labels), _BATCH_SIZE)
    ]
    correct, wrong = _compute_joint_likelihoods(np.concatenate(batches), noise_rate, class_count)
    return wrong / (correct + wrong)


def _compute_joint_likelihoods(
    predicted: FloatArray, noise_rate: FloatArray, class_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the probability of observing each label as a correct one, and as a wrong one."""
    return (1 - noise_rate) * predicted, noise_rate * (1 - predicted) / (class_count - 1)
