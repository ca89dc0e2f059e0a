"""Supervised pretraining of the backbone, which the runs of an ablation can share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from handful.research.experiments.checkpoints import RunWriter, write_weights
from handful.research.experiments.run import Run
from handful.research.experiments.training_plan import TrainingPlan
from handful.research.methods.pretrain import Pretrain
from handful.research.recipes.learners import infer_feature_shape
from handful.research.run_format import PRETRAINED_WEIGHTS_FILE
from handful.research.training.history import Checkpoint, History, TensorsByName
from handful.research.training.loop import train
from handful.research.training.schedule import Schedule
from handful.research.training.workers import Workers
from handful.utils.errors import InputError, require

# Prefixes of the recipe keys that affect the result of pretraining.
_PRETRAINING_KEY_PREFIXES = (
    "seed",
    "data.",
    "backbone.",
    "pretrain.",
    "semi.labelled_share",
    "semi.partition",
    "semi.unlabelled_classes",
    "train.precision",
)


@dataclass(frozen=True)
class PretrainingResult:
    """The backbone weights and metrics records of a finished pretraining phase."""

    backbone_weights: TensorsByName
    records: list[dict[str, Any]]


def pretrain_backbone(
    plan: TrainingPlan,
    workers: Workers,
    writer: RunWriter | None,
    checkpoint: Checkpoint | None,
    stop: Callable[[], bool],
) -> History:
    """Train the backbone of `plan.model` in place, as a classifier over all base classes."""
    assert plan.minibatches
    recipe = plan.run.recipe
    backbone = plan.model.get_submodule("backbone")
    feature_count = math.prod(infer_feature_shape(backbone, plan.run.preprocessing.channels_first))
    schedule = Schedule(
        steps=recipe.pretraining_steps,
        tasks=recipe.pretrain.batch,
        learning_rate=recipe.pretrain.learning_rate,
        weight_decay=recipe.pretrain.weight_decay,
        decay=0.1,
        decay_at=recipe.pretrain.decay_at,
        precision=recipe.train.precision,
        replay=recipe.train.replay,
    )
    return train(
        Pretrain(backbone, feature_count, plan.run.inputs.base_classes),
        plan.minibatches,
        schedule,
        description="Pretraining",
        stop=stop,
        recorder=writer,
        resume=checkpoint,
        device=workers,
    )


def save_pretrained_backbone(plan: TrainingPlan) -> None:
    """Write the backbone's current weights to `pretrained.safetensors`."""
    write_weights(
        plan.run.directory / PRETRAINED_WEIGHTS_FILE,
        plan.model.get_submodule("backbone").state_dict(),
    )


def read_pretraining(source_run: Run, run: Run) -> PretrainingResult:
    """Read the pretraining result of `source_run`, provided that `run` would reproduce it."""
    source_settings = _get_pretraining_settings(source_run)
    settings = _get_pretraining_settings(run)
    for key in settings | source_settings:
        require(
            source_settings.get(key) == settings.get(key),
            f"Cannot share the pretraining of {source_run.directory}: its {key} is "
            f"{source_settings.get(key)!r}, and this run's is {settings.get(key)!r}.",
        )
    path = source_run.directory / PRETRAINED_WEIGHTS_FILE
    if not path.is_file():
        raise InputError(
            f"{source_run.directory} has no {PRETRAINED_WEIGHTS_FILE}: it has not completed a "
            "pretraining phase."
        )
    try:
        weights = safetensors.torch.load(path.read_bytes())
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    return PretrainingResult(weights, source_run.read_pretraining_records())


def apply_pretraining(
    plan: TrainingPlan, result: PretrainingResult, writer: RunWriter | None
) -> None:
    """Load the weights of `result` into the backbone, and copy its records to the metrics log."""
    plan.model.get_submodule("backbone").load_state_dict(result.backbone_weights)
    if writer:
        for record in result.records:
            writer.log_record(record)


def _get_pretraining_settings(run: Run) -> dict[str, Any]:
    recipe = run.recipe
    settings = {
        key: value
        for key, value in recipe.to_flat_dict().items()
        if key.startswith(_PRETRAINING_KEY_PREFIXES)
    }
    return settings | {
        "pretrain.ratio": None,  # Only the resulting number of steps matters.
        "pretrain.steps": recipe.pretraining_steps,
        "use of unlabelled images": recipe.semi.unlabelled > 0,
        "digest of the training files": run.digests["train"],
    }
