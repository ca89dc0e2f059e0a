"""Baseline runs that a figure trains for comparison, stored inside the plotted run's directory."""

import logging
from collections.abc import Sequence
from typing import Any

from handful.research.experiments import generated_tasks as generated
from handful.research.experiments.batch_sources import EpisodeProtocol
from handful.research.experiments.checkpoints import TRAIN_PHASE, read_checkpoints
from handful.research.experiments.recipe_training import train_recipe
from handful.research.experiments.run import Run
from handful.research.recipes.loading import load_recipe
from handful.research.run_format import CHECKPOINT_FILE, RUN_MANIFEST_FILE

logger = logging.getLogger(__name__)


def train_variant(run: Run, name: str, changes: dict[str, Any], device: str) -> Run:
    """Train the recipe of `run` with `changes` in `RUN/name`, or reuse a finished run there."""
    recipe = load_recipe(run.recipe, changes)
    variant_directory = run.directory / name
    existing_run = (
        Run.open(variant_directory) if (variant_directory / RUN_MANIFEST_FILE).exists() else None
    )
    resume = False
    if existing_run and (existing_run.recipe, existing_run.digests) == (recipe, run.digests):
        # A finished run's checkpoint may have been deleted, and release 0.1 wrote none.
        resume = (variant_directory / CHECKPOINT_FILE).exists()
        checkpoint = read_checkpoints(existing_run).get(TRAIN_PHASE) if resume else None
        is_finished = checkpoint.history.finished if checkpoint else existing_run.is_finished()
        if is_finished:
            return existing_run.with_data_directory(run.data_directory)
    if not resume:
        logger.info("Training %s for comparison.", variant_directory)
    return train_recipe(
        recipe,
        run.data_directory,
        variant_directory,
        overwrite=not resume,
        resume=resume,
        device=device,
    )[0]


def train_joint_baseline(
    run: Run, name: str, steps: int | None, device: str, oracle: bool = False
) -> Run:
    """Train the network of `run` jointly on all synthetic tasks, with no inner step."""
    changes = {"method.steps": 0, "method.test_steps": 0, "data.oracle": oracle}
    return train_variant(
        run, f"baselines/{name}", changes | {"train.steps": steps or run.recipe.train.steps}, device
    )


def tune_inner_rate(
    run: Run, rates: Sequence[float], protocol: EpisodeProtocol, steps: int, device: str
) -> float:
    """Select the inner learning rate of `rates` with the best validation score after `steps`."""
    best_score = None
    selected_rate = rates[0]
    for rate in rates:
        model = run.load(rate=rate, test_steps=steps)
        scores = generated.score_generated_tasks(run.recipe, model, protocol, "val", device)
        if scores.is_better_than(best_score):
            best_score, selected_rate = scores.mean, rate
    return selected_rate
