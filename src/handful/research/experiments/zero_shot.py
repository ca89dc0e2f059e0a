"""Training and evaluation of a zero-shot recipe, which describes classes by attributes."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from handful.data.images.depth import DepthScale
from handful.data.tabular.attributes import AttributeTable
from handful.research.datasets.splits import SPLIT_NAMES
from handful.research.episodes.attributes import AttributeSampler, build_attribute_support
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.learner import Learner
from handful.research.evaluation.generalised import (
    compute_generalised_scores,
    compute_per_class_accuracies,
    compute_query_logits,
)
from handful.research.evaluation.scores import EvaluationScores
from handful.research.experiments.data_splits import SplitFiles
from handful.research.experiments.run import Run
from handful.research.experiments.training_plan import TrainingPlan
from handful.research.experiments.zero_shot_data import ZeroShotData
from handful.research.recipes.learners import LearnerInputs, build_learner
from handful.research.recipes.recipe import Recipe
from handful.utils.errors import InputError, require


def plan_zero_shot(
    recipe: Recipe,
    data_directory: Path,
    output_directory: Path,
    device: torch.device,
    depth_scale: DepthScale | None = None,
) -> TrainingPlan:
    """Load the frozen features, and build the learner, sampler and validation function."""
    if recipe.dataset.has_precomputed_features:
        data = ZeroShotData.from_xian_files(data_directory)
        digests = {}
    else:
        splits = SplitFiles.from_directory(recipe, data_directory).with_depth_scale(depth_scale)
        depth_scale = splits.depth_scale
        data = ZeroShotData.from_images(splits, data_directory, str(device))
        digests = splits.compute_digests()
    attributes = torch.from_numpy(data.table.values)
    seen = data.load_subset("train")
    if recipe.data.train_on_val:
        extra = data.load_subset("val")
        seen = replace(seen, x=torch.cat([seen.x, extra.x]), y=torch.cat([seen.y, extra.y]))
    inputs = LearnerInputs(
        None,
        features=seen.x.shape[1],
        attributes=attributes.shape[1],
        attribute_names=data.table.columns,
    )
    run = Run(
        output_directory,
        recipe,
        inputs,
        data_directory.resolve(),
        data.split,
        digests,
        depth_scale=depth_scale or DepthScale(),
    )
    learner = build_learner(recipe, inputs)
    learner.set_statistics(seen.x, attributes[seen.y.unique()])
    validate = None
    if recipe.train.validate_every:
        validation_data = data.load_subset("val")
        validate = partial(_score_conventional, learner, attributes, validation_data, str(device))
    source = AttributeSampler(seen, attributes, recipe.train.queries, recipe.seed)
    return TrainingPlan(run, learner, source, validate)


def evaluate_zero_shot(
    run: Run, learner: Learner[Any], split_name: str, device: str
) -> tuple[EvaluationScores, EvaluationScores | None]:
    """Return the conventional (T1) and the generalised zero-shot scores on `split_name`.

    The generalised scores are None if no images of the seen classes were held out.
    """
    recipe = run.recipe
    data_directory = run.get_data_directory()
    require(
        split_name == "test" or (split_name == "val" and not recipe.data.train_on_val),
        f"The {split_name} classes were trained on, so a zero-shot test needs another `split`.",
    )
    has_held_out_images = recipe.dataset.has_precomputed_features or recipe.data.holdout > 0
    if recipe.dataset.has_precomputed_features:
        data = ZeroShotData.from_xian_files(data_directory)
    else:
        splits = run.list_split_files(SPLIT_NAMES, verify_digests=has_held_out_images)
        data = ZeroShotData.from_images(splits, data_directory, device)
    check_attributes(run, data.table)
    attributes = torch.from_numpy(data.table.values)
    unseen = data.load_subset("test_unseen" if split_name == "test" else "val")
    conventional = _score_conventional(learner, attributes, unseen, device)
    if not has_held_out_images:
        return conventional, None
    seen_classes = list(run.split["train"])
    if recipe.data.train_on_val:
        seen_classes += run.split["val"]
    seen = data.load_subset("test_seen")
    seen = seen.select_rows(
        torch.isin(seen.y, torch.tensor(data.table.get_row_indices(seen_classes)))
    )
    return conventional, _score_generalised(learner, attributes, seen, unseen, device)


def check_attributes(run: Run, table: AttributeTable) -> None:
    """Raise InputError unless `table` has the attribute columns that `run` was trained on."""
    actual_count = table.values.shape[1]
    if actual_count != run.inputs.attributes:
        raise InputError(
            f"{table.source} has {actual_count} attributes; {run.directory} needs "
            f"{run.inputs.attributes}."
        )
    for actual, expected in zip(table.columns, run.inputs.attribute_names, strict=False):
        if actual.casefold() != expected.casefold():
            raise InputError(
                f"{table.source} has column '{actual}' where {run.directory} needs '{expected}'."
            )


def _score_conventional(
    learner: Learner[Any], attributes: Tensor, data: LabelledSet, device: str
) -> EvaluationScores:
    """Compute T1: per-class top-1 accuracy, with only the classes of `data` as candidates."""
    start_time = time.perf_counter()
    classes, targets = data.y.unique(return_inverse=True)
    require(len(classes) >= 2, f"A zero-shot test needs at least two classes; got {len(classes)}.")
    support = build_attribute_support(attributes[classes])
    predictions = compute_query_logits(learner, support, data.x, device).argmax(1)
    accuracies = compute_per_class_accuracies(predictions, targets)
    return EvaluationScores(accuracies, False, time.perf_counter() - start_time)


def _score_generalised(
    learner: Learner[Any], attributes: Tensor, seen: LabelledSet, unseen: LabelledSet, device: str
) -> EvaluationScores:
    """Score among seen and unseen classes. Metrics `base` and `novel` are the papers' s and u."""
    start_time = time.perf_counter()
    classes, targets = torch.cat([seen.y, unseen.y]).unique(return_inverse=True)
    support = build_attribute_support(attributes[classes])
    predictions = compute_query_logits(
        learner, support, torch.cat([seen.x, unseen.x]), device
    ).argmax(1)
    seconds = time.perf_counter() - start_time
    return compute_generalised_scores(
        predictions, targets, torch.isin(classes, seen.y), False, seconds
    )
