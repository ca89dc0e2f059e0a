"""Batched evaluation of a learner on episodes."""

import logging
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from handful.research.episodes.devices import choose_device, move_to_device
from handful.research.episodes.episode import BatchSource, Episode
from handful.research.episodes.learner import Learner
from handful.research.episodes.modes import use_evaluation_mode
from handful.research.episodes.sampler import EpisodeSampler
from handful.research.evaluation.scores import EvaluationScores
from handful.research.networks.gradient_based import compute_row_losses
from handful.utils.errors import require
from handful.utils.hardware import keep_freed_memory_temporarily, limit_thread_pools
from handful.utils.progress import track_progress

logger = logging.getLogger(__name__)

MAX_EPISODES = 10_000_000

# Input or logit elements per batch: small enough for a CPU cache, or enough to saturate a GPU.
_VALUES_PER_CPU_BATCH = 1_500_000
_VALUES_PER_GPU_BATCH = 50_000_000
# Estimated size of a network's feature maps relative to its input images.
_ACTIVATION_FACTOR = 16
# An episode with small inputs may still need a per-task copy of the network's weights.
_MIN_VALUES_PER_EPISODE = 2000
# The inner-loop operations of a single episode are too small to saturate a processor.
_MIN_INNER_LOOP_BATCH_SIZE = 16
# A regression task has diverged if its error exceeds that of predicting zero by this factor.
_DIVERGENCE_FACTOR = 1000


def check_episode_count(episodes: int) -> None:
    require(
        2 <= episodes <= MAX_EPISODES,
        f"episodes must be from 2 (for a confidence interval) to {MAX_EPISODES:,}, got {episodes}.",
    )


@keep_freed_memory_temporarily()
@limit_thread_pools()
def evaluate(
    learner: Learner[Any], source: BatchSource[Episode], episodes: int = 1000, device: str = "auto"
) -> EvaluationScores:
    """Evaluate `learner` on the first `episodes` episodes of `source`, moving it to `device`.

    If the backbone is task-independent, each image is encoded only once.

    Example:
        >>> from handful import LabelledSet, ProtoNet
        >>> data = LabelledSet.from_arrays(torch.eye(5).repeat(16, 1), list(range(5)) * 16)
        >>> evaluate(ProtoNet(), EpisodeSampler(data), episodes=10).accuracy
        1.0
    """
    check_episode_count(episodes)
    torch_device = choose_device(device)
    learner.require_trained()
    if isinstance(source, EpisodeSampler):
        learner.require_ways(source.ways)
        source = source.with_data(source.data.preload_to_device(torch_device))
    with use_evaluation_mode(learner.to(torch_device)):
        backbone, head = learner.split()
        if backbone is not None and isinstance(source, EpisodeSampler):
            learner, source = (
                head,
                source.with_data(source.data.encode_inputs(backbone, torch_device)),
            )
        return _score_episodes(learner, source, episodes, torch_device)


def _score_episodes(
    learner: Learner[Any], source: BatchSource[Episode], episodes: int, device: torch.device
) -> EvaluationScores:
    start_time = time.perf_counter()
    # Python floats: small tensors retained between large allocations would fragment the heap.
    episode_totals: list[float] = []
    metric_values: defaultdict[str, list[float]] = defaultdict(list)
    with track_progress("Scoring episodes", episodes) as progress_bar:
        for batch in source.iter_batches(
            range(episodes), _choose_batch_size(learner, source, device), reuse=True
        ):
            batch = move_to_device(batch, device)
            logits, diagnostics = learner.explain(learner.adapt(batch.support), batch.queries)
            is_regression = batch.targets.is_floating_point()
            query_scores = (
                compute_row_losses(logits, batch.targets)
                if is_regression
                else logits.max(2).indices == batch.targets
            )
            episode_totals += query_scores.sum(1).tolist()
            for name, values in (diagnostics | learner.assess(batch)).items():
                metric_values[name] += values[~values.isnan()].tolist()
            progress_bar.advance(len(logits))
    per_episode = np.array(episode_totals) / batch.targets.shape[1]
    metrics = {name: sum(values) / len(values) for name, values in metric_values.items() if values}
    if is_regression:
        metrics |= _compute_divergence_metrics(per_episode, float(batch.targets.square().mean()))
    seconds = time.perf_counter() - start_time
    return EvaluationScores(
        per_episode,
        learner.traits.transductive,
        seconds,
        metrics,
        "squared_error" if is_regression else "accuracy",
    )


def _compute_divergence_metrics(
    errors: NDArray[np.float64], baseline_error: float
) -> dict[str, float]:
    """Count the tasks whose inner loop diverged, and average the error of the other tasks.

    One such task dominates the overall mean. `baseline_error` is the error of predicting zero.
    """
    stable_errors = errors[errors <= _DIVERGENCE_FACTOR * max(baseline_error, 1)]
    diverged_count = len(errors) - len(stable_errors)
    if not diverged_count:
        return {}
    logger.warning(
        "The method diverged in %d of %d tasks, which dominate the mean error. "
        "Try a lower rate, fewer test_steps or more shots.",
        diverged_count,
        len(errors),
    )
    metrics: dict[str, float] = {"diverged": diverged_count}
    if len(stable_errors):
        metrics["error_of_the_rest"] = float(stable_errors.mean())
    return metrics


def _choose_batch_size(
    learner: Learner[Any], source: BatchSource[Episode], device: torch.device
) -> int:
    """Return the number of episodes per batch, estimated from the size of the first episode."""
    episode = source.sample(range(1))
    input_count = episode.support.x.numel() + episode.queries.numel()
    logit_count = episode.targets.numel() * episode.support.ways
    value_count = max(input_count, logit_count, _MIN_VALUES_PER_EPISODE)
    has_small_inner_loop = learner.traits.fixed_ways and value_count < _VALUES_PER_CPU_BATCH / 8
    min_batch_size = _MIN_INNER_LOOP_BATCH_SIZE if has_small_inner_loop else 1
    has_image_inputs = episode.queries.ndim > 3 and episode.queries.shape[2] <= 3
    if has_image_inputs:
        value_count *= _ACTIVATION_FACTOR
    values_per_batch = _VALUES_PER_CPU_BATCH if device.type == "cpu" else _VALUES_PER_GPU_BATCH
    return max(min_batch_size, values_per_batch // value_count)
