"""Detecting training collapse: a model that stays at chance accuracy, or falls back to it.

The checks use predictions, because the chance-level loss depends on the method and an adversarial
loss need not decrease. Some methods stay near chance for thousands of steps before they learn, so
chance accuracy is reported only after training has finished.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from handful.research.episodes.devices import move_to_device
from handful.research.episodes.episode import BatchSource, Episode
from handful.research.episodes.learner import Learner
from handful.research.episodes.modes import use_evaluation_mode
from handful.research.evaluation.evaluate import evaluate
from handful.research.evaluation.scores import EvaluationScores, MeanEstimate
from handful.research.experiments.run import Run
from handful.research.experiments.training_plan import TrainingPlan
from handful.research.training.history import History
from handful.utils.errors import TrainingCollapsed

logger = logging.getLogger(__name__)

# Shorter runs are smoke tests, and are not checked.
MIN_STEPS = 100
# In shorter runs, chance accuracy is only a warning.
MIN_STEPS_FOR_ERROR = 2000
# A small sample of training episodes shows most runs to be above chance; a large one decides the
# others.
_SMALL_EPISODE_COUNT = 4
_LARGE_EPISODE_COUNT = 200


def monitor_validation(
    plan: TrainingPlan, history: History | None
) -> Callable[[], EvaluationScores] | None:
    """Wrap `plan.validate` so that it logs a warning when accuracy falls to chance.

    Args:
        history: The history so far, if the run is being resumed.
    """
    validate = plan.validate
    if validate is None:
        return None
    run = plan.run
    schedule = run.recipe.train
    accuracies = _get_validation_accuracies(history or History())

    def validate_and_warn() -> EvaluationScores:
        scores = validate()
        if scores.measure == "accuracy":
            had_fallen = _has_fallen_to_chance(accuracies, run)
            accuracies.append(MeanEstimate(scores.mean, scores.ci95))
            step = len(accuracies) * schedule.validate_every
            is_new_fall = _has_fallen_to_chance(accuracies, run) and not had_fallen
            if is_new_fall and MIN_STEPS <= step < schedule.steps:
                logger.warning("Validation has fallen to chance. The best weights remain saved.")
        return scores

    return validate_and_warn


def check_for_collapse(plan: TrainingPlan, history: History, device: torch.device) -> None:
    """Check a finished run for collapse. `plan.model` must hold the best weights.

    Raises:
        TrainingCollapsed: The best weights are no better than chance.
    """
    run, model = plan.run, plan.model
    if not (history.finished and history.steps >= MIN_STEPS and isinstance(model, Learner)):
        return
    remedy = f"a train.learning_rate below {run.recipe.train.learning_rate:g}"
    location = f"The run is saved in {run.directory}."
    episodes = [
        move_to_device(episode, device)
        for episode in plan.source.iter_batches(range(_SMALL_EPISODE_COUNT), 1)
    ]
    if all(_has_constant_logits(model, episode) for episode in episodes):
        raise TrainingCollapsed(
            f"Training collapsed: after {history.steps:,} steps, the model gives every input the "
            f"same prediction, which is no better than chance. {location} Train again with "
            f"{remedy}."
        )
    if episodes[0].targets.is_floating_point():  # Regression has no chance level.
        return
    accuracies = _get_validation_accuracies(history)
    training_chance = 1 / episodes[0].support.ways
    if evidence := _describe_chance_accuracy(plan, model, accuracies, training_chance, device):
        if _has_constant_loss(history):
            raise TrainingCollapsed(
                f"Training collapsed: the loss has stopped changing, and {evidence}. {location} "
                f"Train again with {remedy}."
            )
        message = (
            f"After {history.steps:,} steps, the best weights are no better than chance: "
            f"{evidence}. {location} If the loss was still falling, or the method converges "
            f"slowly, train for more steps. Otherwise try {remedy}, and check the labels."
        )
        if history.steps >= MIN_STEPS_FOR_ERROR:
            raise TrainingCollapsed(message)
        logger.warning("%s", message)
    elif _has_fallen_to_chance(accuracies, run):
        logger.warning(
            "Training collapsed: validation accuracy fell to chance, %s, after step %s, whose "
            "weights are saved. For better weights, train again with %s.",
            f"{accuracies[-1].mean:.2%}",
            f"{history.best_step:,}",
            remedy,
        )


def _get_validation_accuracies(history: History) -> list[MeanEstimate]:
    validations = (record.get("validation", {}) for record in history.records)
    return [
        MeanEstimate(validation["accuracy"], validation["ci95"])
        for validation in validations
        if "accuracy" in validation
    ]


def _compute_validation_chance(run: Run) -> float:
    recipe = run.recipe
    if recipe.traits.from_attributes:
        return 1 / len(run.split["val"])
    return 1 / (recipe.train.ways if recipe.traits.fixed_ways else recipe.validation.ways)


def _compute_chance_margin(chance: float) -> float:
    """Return the smallest useful accuracy gain over `chance`: 0.04 at 5 ways, 0.025 at 20."""
    return min((1 - chance) / 20, chance / 2)


def _has_fallen_to_chance(accuracies: Sequence[MeanEstimate], run: Run) -> bool:
    """Return True if the last accuracy is at chance and significantly below the best one."""
    if not accuracies:
        return False
    best = max(accuracies)
    last = accuracies[-1]
    chance = _compute_validation_chance(run)
    threshold = chance + _compute_chance_margin(chance) / 2
    is_significant = best.mean - best.ci95 > last.mean + last.ci95
    return is_significant and last.mean < threshold < best.mean


def _has_constant_loss(history: History) -> bool:
    """Return True if the last two logged losses are equal up to rounding."""
    losses = [next(iter(record["loss"].values())) for record in history.records[-2:]]
    # The losses of a model that depends on its inputs differ by far more than this.
    return len(losses) == 2 and math.isclose(*losses, rel_tol=1e-6)


def _has_constant_logits(model: Learner[Any], episode: Episode) -> bool:
    with use_evaluation_mode(model):
        [logits] = model.predict(model.adapt(episode.support), episode.queries)
    return len(logits) > 1 and torch.allclose(logits, logits[:1], rtol=1e-6, atol=0)


def _describe_chance_accuracy(
    plan: TrainingPlan,
    model: Learner[Any],
    accuracies: Sequence[MeanEstimate],
    training_chance: float,
    device: torch.device,
) -> str | None:
    """Return the evidence that the best weights are at chance, or None if they are above it."""
    if accuracies:
        best = max(accuracies)
        chance = _compute_validation_chance(plan.run)
        margin = _compute_chance_margin(chance)
        if best.mean >= chance + margin:
            return None
        if best.ci95 < margin:  # A wider interval is inconclusive.
            return f"validation accuracy is {best.mean:.2%}, where guessing gives {chance:.2%}"
    min_accuracy = training_chance + _compute_chance_margin(training_chance)
    source = _LazyEpisodeSource(plan.source)
    scores = evaluate(model, source, _SMALL_EPISODE_COUNT, str(device))
    if scores.mean - scores.ci95 >= min_accuracy:
        return None
    scores = evaluate(model, source, _LARGE_EPISODE_COUNT, str(device))
    if scores.mean >= min_accuracy:
        return None
    return (
        f"accuracy on training episodes is {scores.mean:.2%}, where guessing gives "
        f"{training_chance:.2%}"
    )


@dataclass(frozen=True)
class _LazyEpisodeSource(BatchSource[Episode]):
    """Wraps a sampler, so that `evaluate` does not encode its whole data set up front."""

    source: BatchSource[Episode]

    def sample(self, indices: range, /) -> Episode:
        return self.source.sample(indices)
