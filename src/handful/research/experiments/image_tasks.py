"""Building the training plan of a recipe whose episodes are sampled from image files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from handful.data.images.depth import DepthScale
from handful.research.datasets.splits import SPLIT_NAMES
from handful.research.evaluation.evaluate import evaluate
from handful.research.experiments.batch_sources import (
    add_unlabelled_tasks,
    build_minibatch_source,
    build_training_sampler,
    build_training_source,
    build_validation_sampler,
)
from handful.research.experiments.data_splits import SplitFiles
from handful.research.experiments.run import Run
from handful.research.experiments.training_plan import TrainingPlan
from handful.research.recipes.learners import LearnerInputs, build_learner
from handful.research.recipes.recipe import Recipe
from handful.utils.errors import InputError


def plan_image_tasks(
    recipe: Recipe,
    data_directory: Path,
    output_directory: Path,
    device: torch.device,
    depth_scale: DepthScale | None = None,
) -> TrainingPlan:
    """Decode the images, and build the learner, batch sources and validation function.

    The plan contains no image of a test class, except the recipe's fixed novel shots.
    """
    splits = SplitFiles.from_directory(recipe, data_directory)
    if recipe.data.train_on_val:
        training_classes = splits.split["train"] + splits.split["val"]
        splits = replace(splits, split=splits.split | {"train": training_classes, "val": []})
    splits = splits.with_depth_scale(depth_scale)
    unlabelled_classes = splits.select_unlabelled_classes()
    labelled_splits = splits.exclude_training_classes(unlabelled_classes)
    base_class_count = labelled_splits.count_classes("train")
    class_count = splits.count_classes(*SPLIT_NAMES) if recipe.novel.shots else base_class_count
    inputs = LearnerInputs(splits.preprocessing, class_count, base_class_count)
    run = Run(
        output_directory,
        recipe,
        inputs,
        data_directory.resolve(),
        splits.split,
        splits.compute_digests(),
        depth_scale=splits.depth_scale,
    )
    learner = build_learner(recipe, inputs)
    with _add_error_context("training", "train.ways, train.shots, train.queries or data.holdout"):
        sampler = build_training_sampler(
            recipe,
            labelled_splits.decode_training_set().preload_to_device(device),
            base_class_count,
        )
    source = build_training_source(recipe, sampler, base_class_count)
    if unlabelled_classes:
        with _add_error_context("unlabelled", "semi.unlabelled_classes"):
            unlabelled_splits = splits.exclude_training_classes(labelled_splits.split["train"])
            unlabelled_data = unlabelled_splits.decode_training_set().preload_to_device(device)
            source = add_unlabelled_tasks(recipe, source, unlabelled_data)
    validate = None
    if recipe.train.validate_every:
        with _add_error_context("validation", "the validation keys, or train.validate_every=0"):
            validation_data = splits.decode_images(splits.select_files("val")).preload_to_device(
                device
            )
            episodes = build_validation_sampler(recipe, validation_data)
        validate = partial(evaluate, learner, episodes, recipe.validation.episodes, str(device))
    if splits.split["test"]:  # Report unreadable test images before training instead of after it.
        splits.decode_images(splits.select_files("test"))
    minibatches = None
    if recipe.pretraining_steps:
        minibatches = build_minibatch_source(recipe, sampler, base_class_count)
    return TrainingPlan(run, learner, source, validate, sampler.get_training_data(), minibatches)


@contextmanager
def _add_error_context(class_group: str, recipe_keys: str) -> Iterator[None]:
    """Add the affected `class_group` and the `recipe_keys` to change to an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"Cannot use the {class_group} classes. {error}\nChange the data, or {recipe_keys}."
        ) from error
