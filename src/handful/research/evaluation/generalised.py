"""Evaluation on one fixed task over many classes: generalised few-shot and zero-shot."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from handful.research.episodes.devices import choose_device, move_to_device
from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner
from handful.research.episodes.modes import use_evaluation_mode
from handful.research.evaluation.scores import EvaluationScores
from handful.utils.hardware import limit_thread_pools


@limit_thread_pools()
def compute_query_logits(
    learner: Learner[Any], support: Support, queries: Tensor, device: str
) -> Tensor:
    """Compute logits [Q, N] for any number of `queries` [Q, ...] from a single support set."""
    torch_device = choose_device(device)
    learner.require_trained()
    with use_evaluation_mode(learner.to(torch_device)):
        state = learner.recall(move_to_device(support, torch_device))
        return learner.explain_in_batches(state, queries[None].to(torch_device), support)[0]


def compute_per_class_accuracies(predictions: Tensor, targets: Tensor) -> NDArray[np.float64]:
    """Compute the accuracy of each class that occurs in `targets`, ordered by class id."""
    class_sizes = np.bincount(targets.numpy())
    correct_counts = np.bincount(targets.numpy(), weights=(predictions == targets).numpy())
    return correct_counts[class_sizes > 0] / class_sizes[class_sizes > 0]


def compute_harmonic_mean(first: float, second: float) -> float:
    return 2 * first * second / (first + second) if first + second else 0.0


def compute_generalised_scores(
    predictions: Tensor, targets: Tensor, is_base: Tensor, transductive: bool, seconds: float
) -> EvaluationScores:
    """Compute per-class accuracies, their `base` and `novel` means, and the harmonic mean `H`.

    `is_base` is a boolean mask over all classes.
    """
    accuracies = compute_per_class_accuracies(predictions, targets)
    base_mask = is_base[targets.unique()].numpy()
    base = float(accuracies[base_mask].mean())
    novel = float(accuracies[~base_mask].mean())
    metrics = {"base": base, "novel": novel, "H": compute_harmonic_mean(base, novel)}
    return EvaluationScores(accuracies, transductive, seconds, metrics)


def evaluate_generalised(
    learner: Learner[Any],
    support: Support,
    queries: Tensor,
    targets: Tensor,
    is_base: Tensor,
    device: str = "auto",
) -> EvaluationScores:
    """Evaluate held-out `queries` [Q, ...] in the joint label space of base and novel classes."""
    start_time = time.perf_counter()
    predictions = compute_query_logits(learner, support, queries, device).argmax(1)
    seconds = time.perf_counter() - start_time
    return compute_generalised_scores(
        predictions, targets, is_base, learner.traits.transductive, seconds
    )
