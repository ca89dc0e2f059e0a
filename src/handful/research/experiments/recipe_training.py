"""`train_recipe`: training a recipe on a data directory, into a run directory."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from handful.data.images.depth import DepthScale
from handful.research.experiments.checkpoints import (
    PRETRAIN_PHASE,
    TRAIN_PHASE,
    RunWriter,
    read_checkpoints,
    truncate_metrics_log,
)
from handful.research.experiments.collapse import check_for_collapse, monitor_validation
from handful.research.experiments.generated_tasks import plan_generated_tasks
from handful.research.experiments.image_tasks import plan_image_tasks
from handful.research.experiments.pretraining import (
    PretrainingResult,
    apply_pretraining,
    pretrain_backbone,
    read_pretraining,
    save_pretrained_backbone,
)
from handful.research.experiments.run import Run, check_run_output
from handful.research.experiments.training_plan import TrainingPlan
from handful.research.experiments.zero_shot import plan_zero_shot
from handful.research.recipes.loading import load_recipe
from handful.research.recipes.recipe import Recipe
from handful.research.recipes.unused import find_unused_keys
from handful.research.run_format import RUN_MANIFEST_FILE, TENSORBOARD_DIRECTORY
from handful.research.training.history import Checkpoint, History
from handful.research.training.loop import train
from handful.research.training.parameter_selection import validate_module_names
from handful.research.training.workers import Workers
from handful.utils.errors import InputError, require

logger = logging.getLogger(__name__)


def train_recipe(
    recipe: str | Path | Recipe,
    data: str | Path | None,
    output: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    resume: bool = False,
    device: str = "auto",
    devices: int = 1,
    tensorboard: bool = False,
    share_pretraining: str | Path | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> tuple[Run, History]:
    """Train a recipe, as `handful train` does, and return the run and its history.

    Nothing is written until the settings and the data have been validated.

    Args:
        recipe: The name of a shipped recipe, a TOML file, a run directory or a `Recipe`.
        data: The data directory. None for generated tasks, or to resume with the stored path.
        output: The run directory.
        overrides: Recipe keys and their new values, such as `{"train.steps": 500}`.
        overwrite: Replace an existing run in `output`.
        resume: Continue the run in `output`, if there is one.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        devices: The number of data-parallel processes. The additional ones rerun this program.
        tensorboard: Also write TensorBoard events to `output/tensorboard`.
        share_pretraining: A run with identical pretraining settings, whose result is reused.
        stop: Called after each step. If it returns True, training stops in a resumable state.

    Raises:
        TrainingCollapsed: The run is complete and saved, but no better than chance.
    """
    require(not (overwrite and resume), "Pass `overwrite=True` or `resume=True`, not both.")
    workers = Workers(device, devices)
    output = Path(output)
    check_run_output(output, overwrite=overwrite or resume)
    resumed_run = Run.open(output) if resume and (output / RUN_MANIFEST_FILE).exists() else None
    recipe, overridden_keys = _resolve_recipe(recipe, overrides or {}, resumed_run, workers.count)
    checkpoints = {}
    depth_scale = None
    if resumed_run:
        checkpoints = read_checkpoints(resumed_run)
        data = data or resumed_run.data_directory
        depth_scale = resumed_run.depth_scale
    with torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        plan = _plan_training(recipe, data, output, workers.device, depth_scale)
        validate_module_names(plan.model, recipe.train)
        run = replace(plan.run, overridden_keys=overridden_keys)
        if resumed_run and (resumed_run.split, resumed_run.digests) != (run.split, run.digests):
            raise InputError(
                f"{run.data_directory} has gained or lost files since {output} was started."
            )
        shared = read_pretraining(Run.open(share_pretraining), run) if share_pretraining else None
        workers.launch_processes()
        is_main_process = workers.rank == 0
        if is_main_process and resumed_run:
            truncate_metrics_log(run, checkpoints)
        elif is_main_process:
            run.initialize_directory()
        with _open_summary_writer(run, tensorboard and is_main_process) as summary_writer:
            history = _run_phases(plan, workers, checkpoints, shared, summary_writer, stop)
        if is_main_process:  # An exception in another process would kill the main one.
            check_for_collapse(plan, history, workers.device)
        return run, history


def _resolve_recipe(
    source: str | Path | Recipe,
    overrides: Mapping[str, Any],
    resumed_run: Run | None,
    process_count: int,
) -> tuple[Recipe, tuple[str, ...]]:
    """Return the recipe to train and its overridden keys, including those of `resumed_run`."""
    overrides = dict(overrides)
    if resumed_run:
        overrides = resumed_run.recipe.get_values(resumed_run.overridden_keys) | overrides
    recipe = load_recipe(source, overrides)
    if recipe.train.tasks < process_count:
        logger.info("Raising train.tasks to %d, one task per process.", process_count)
        overrides["train.tasks"] = process_count
        recipe = load_recipe(recipe, {"train.tasks": process_count})
    if resumed_run:
        _require_same_recipe(resumed_run, recipe)
    for key, reason in find_unused_keys(recipe, overrides).items():
        logger.warning("%s has no effect on this training: %s.", key, reason)
    return recipe, tuple(overrides)


def _require_same_recipe(resumed_run: Run, recipe: Recipe) -> None:
    stored = resumed_run.recipe.to_flat_dict()
    requested = recipe.to_flat_dict()
    for key in stored | requested:
        require(
            key == "summary" or stored.get(key) == requested.get(key),
            f"Cannot resume {resumed_run.directory} with {key} = {requested.get(key)!r}: it was "
            f"started with {stored.get(key)!r}. To continue with the stored settings, pass the "
            "run directory as the recipe.",
        )


def _plan_training(
    recipe: Recipe,
    data: str | Path | None,
    output_directory: Path,
    device: torch.device,
    depth_scale: DepthScale | None,
) -> TrainingPlan:
    if recipe.dataset.generated:
        return plan_generated_tasks(recipe, output_directory, device)
    require(data is not None, f"This recipe needs `data`, a directory with {recipe.dataset.layout}")
    build_plan = plan_zero_shot if recipe.traits.from_attributes else plan_image_tasks
    return build_plan(recipe, Path(str(data)), output_directory, device, depth_scale)


def _run_phases(
    plan: TrainingPlan,
    workers: Workers,
    checkpoints: dict[str, Checkpoint],
    shared_pretraining: PretrainingResult | None,
    summary_writer: Any,
    stop: Callable[[], bool],
) -> History:
    """Run any remaining pretraining, then training. The history is empty if pretraining stops."""
    recipe = plan.run.recipe

    def create_writer(phase: str) -> RunWriter | None:
        return RunWriter(plan.run, plan.model, phase, summary_writer) if workers.rank == 0 else None

    # Each phase is seeded separately, so that skipping pretraining does not change training.
    if plan.minibatches and TRAIN_PHASE not in checkpoints:
        torch.manual_seed(recipe.seed)
        writer = create_writer(PRETRAIN_PHASE)
        checkpoint = checkpoints.get(PRETRAIN_PHASE)
        if shared_pretraining and checkpoint is None:
            apply_pretraining(plan, shared_pretraining, writer)
        elif not pretrain_backbone(plan, workers, writer, checkpoint, stop).finished:
            return History()
        if workers.rank == 0:
            save_pretrained_backbone(plan)
    torch.manual_seed(recipe.seed + 1)
    checkpoint = checkpoints.get(TRAIN_PHASE)
    return train(
        plan.model,
        plan.source,
        recipe.train,
        monitor_validation(plan, checkpoint.history if checkpoint else None),
        data=plan.data,
        stop=stop,
        recorder=create_writer(TRAIN_PHASE),
        resume=checkpoint,
        device=workers,
    )


@contextmanager
def _open_summary_writer(run: Run, enabled: bool) -> Iterator[Any]:
    """Yield a TensorBoard writer for `run`, or None unless `enabled`."""
    if not enabled:
        yield None
        return
    from tensorboardX import SummaryWriter  # Slow to import, and most runs do not need it.

    with SummaryWriter(str(run.directory / TENSORBOARD_DIRECTORY), flush_secs=10) as summary_writer:
        yield summary_writer
