"""Training and evaluation on generated tasks: sinusoid regression and 2D navigation."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from handful.research.episodes.devices import choose_device, fork_random_state, seed_torch
from handful.research.episodes.episode import BatchSource
from handful.research.episodes.modes import use_evaluation_mode
from handful.research.episodes.synthetic_tasks import GoalSampler, Sinusoids
from handful.research.evaluation.evaluate import evaluate
from handful.research.evaluation.scores import EvaluationScores
from handful.research.experiments.batch_sources import EpisodeProtocol
from handful.research.experiments.run import Run
from handful.research.experiments.training_plan import TrainingPlan
from handful.research.recipes.learners import LearnerInputs, build_learner
from handful.research.recipes.recipe import Recipe
from handful.research.reinforcement.policy_maml import PolicyMaml
from handful.utils.progress import track_progress

_GOALS_PER_BATCH = 50


def plan_generated_tasks(
    recipe: Recipe, output_directory: Path, device: torch.device
) -> TrainingPlan:
    """Build the learner, task source and validation function of a recipe without image data."""
    inputs = LearnerInputs(None, features=_count_input_features(recipe))
    run = Run(output_directory, recipe, inputs, None, {}, {})
    model = build_learner(recipe, inputs)
    train, validation = recipe.train, recipe.validation
    training_protocol = EpisodeProtocol(shots=train.shots, queries=train.queries, seed=recipe.seed)
    source = build_task_source(recipe, training_protocol, "train")
    validation_protocol = EpisodeProtocol(
        shots=validation.shots or train.shots,
        queries=validation.queries or train.queries,
        episodes=validation.episodes,
    )
    validate = partial(
        score_generated_tasks, recipe, model, validation_protocol, "val", str(device)
    )
    return TrainingPlan(run, model, source, validate)


def _count_input_features(recipe: Recipe) -> int:
    if recipe.is_navigation:
        return 2  # The position.
    return 3 if recipe.data.oracle else 1  # The oracle also receives amplitude and phase.


def build_task_source(
    recipe: Recipe, protocol: EpisodeProtocol, split_name: str
) -> BatchSource[Any]:
    """Build the source of navigation goals or sinusoid episodes for `split_name`."""
    if recipe.is_navigation:
        return GoalSampler(recipe.policy.reach, protocol.seed, split_name)
    oracle = recipe.data.oracle
    return Sinusoids(protocol.shots, protocol.queries, protocol.seed, oracle, split_name)


def score_generated_tasks(
    recipe: Recipe, model: Any, protocol: EpisodeProtocol, split_name: str, device: str
) -> EvaluationScores:
    """Compute each task's squared error or return after `model.test_steps` adaptation steps."""
    source = build_task_source(recipe, protocol, split_name)
    if not recipe.is_navigation:
        return evaluate(model, source, protocol.episodes, device)
    start_time = time.perf_counter()
    returns = compute_returns_by_step(model, source, protocol, device).double().numpy()
    metrics = {f"return_after_{step}": float(mean) for step, mean in enumerate(returns.mean(0))}
    return EvaluationScores(
        returns[:, -1], False, time.perf_counter() - start_time, metrics, "return"
    )


def compute_returns_by_step(
    model: PolicyMaml, goals: BatchSource[torch.Tensor], protocol: EpisodeProtocol, device: str
) -> torch.Tensor:
    """Compute the returns [episodes, test_steps + 1] before and after each adaptation step.

    The action noise depends only on `protocol.seed`, so it is the same for every model.
    """
    torch_device = choose_device(device)
    returns = []
    with (
        use_evaluation_mode(model.to(torch_device)),
        fork_random_state(torch_device),
        track_progress("Scoring goals", protocol.episodes) as progress_bar,
    ):
        seed_torch(protocol.seed, torch_device)
        for batch in goals.iter_batches(range(protocol.episodes), _GOALS_PER_BATCH):
            rollouts = model.iter_adaptation_rollouts(
                batch.to(torch_device), model.test_steps, protocol.shots, protocol.queries
            )
            returns.append(torch.stack([rollout.returns for rollout in rollouts], 1).cpu())
            progress_bar.advance(len(batch))
    return torch.cat(returns)
