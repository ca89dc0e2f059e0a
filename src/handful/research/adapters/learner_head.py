"""A research learner as a classifier head: the examples are the support set of one episode."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor

from handful.core.arrays import FloatArray, l2_normalize
from handful.core.head import HeadTraits, TrainingSet
from handful.encoders.features import (
    DEFAULT_VIEW,
    PIXEL_VIEW,
    ImageFeatures,
    concatenate_weighted_views,
)
from handful.registry import METHODS, MethodChoice
from handful.research.adapters.batch_norm import (
    estimate_batch_norm_statistics,
    find_batch_norm_layers,
)
from handful.research.adapters.tracing import trace_head
from handful.research.episodes.devices import choose_device
from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner, reject_unused_options
from handful.research.episodes.options import validate_options
from handful.research.experiments.run import Run
from handful.utils.errors import require
from handful.utils.hardware import limit_thread_pools

logger = logging.getLogger(__name__)

# The maximum number of (example, class) pairs for estimating batch normalization statistics.
_MAX_STATISTICS_PAIRS = 4096


@dataclass(frozen=True)
class LearnerHead:
    """A learner in evaluation mode, with the form of input that it requires.

    Attributes:
        normalizes_features: The input features must be L2-normalized.
        on_pixels: The input is images, because the learner adapts its network to each task.
    """

    learner: Learner[Any]
    device: str = "auto"
    normalizes_features: bool = False
    on_pixels: bool = False

    @classmethod
    def from_method(
        cls, choice: MethodChoice, run: Run | None = None, device: str = "auto"
    ) -> Self:
        """Load the trained head of `run` if `choice` is its method; else build a training-free one.

        A trained head takes the backbone's raw features, and any other takes them L2-normalized.
        """
        if run and choice.name == run.recipe.method.name:
            run.require_images()
            backbone, learner = run.load(**choice.options).split()
            learner.require_trained()
            on_pixels = backbone is None and bool(run.inputs.preprocessing)
            return cls(learner, device, on_pixels=on_pixels)
        entry = METHODS[choice.name]
        method = entry.load()
        if method.traits.from_attributes:
            hint = "Classify with a table as `attributes`, or see `handful list recipes`."
        else:
            hint = "Train it with `handful train`, then evaluate that run or pass it as `encoder`."
        require(
            not method.traits.needs_training,
            f"{choice.name} must be trained before it is used. {hint}",
        )
        options = {**entry.frozen_options, **choice.options}
        options = validate_options(method, options, f"{choice.name}:")
        reject_unused_options(method, options, choice.options)
        return cls(method(**options).eval(), device, normalizes_features=True)

    @classmethod
    def from_few_shot_method(
        cls, choice: MethodChoice, run: Run | None, device: str, *, has_unlabelled: bool = False
    ) -> Self:
        """Call `from_method`, rejecting zero-shot methods and options that would have no effect.

        Args:
            has_unlabelled: The tasks include unlabelled images.
        """
        head = cls.from_method(choice, run, device)
        traits = head.learner.traits
        require(
            not traits.from_attributes,
            f"{choice.name} describes classes by attributes: classify with a table as "
            "`attributes`.",
        )
        require(
            has_unlabelled or not (traits.needs_unlabelled and choice.options),
            f"{choice.text} has an option that works on unlabelled images, and so would do "
            "nothing here. Omit it, or evaluate with `unlabelled`.",
        )
        return head

    @property
    def traits(self) -> HeadTraits:
        """The capabilities of the learner as a head."""
        return HeadTraits(
            transductive=self.learner.traits.transductive,
            adapts_network=self.on_pixels,
            ways=self.learner.ways,
        )

    def fit(self, training_set: TrainingSet) -> "FittedLearnerHead":
        """Adapt a copy of the learner to the examples of `task`."""
        return FittedLearnerHead(self, training_set)


def build_learner_head(
    choice: MethodChoice, run_directory: Path | None, device: str
) -> LearnerHead:
    """Build the few-shot head of `choice`, with the weights of `run_directory` if they apply."""
    run = Run.open(run_directory) if run_directory else None
    return LearnerHead.from_few_shot_method(choice, run, device)


class FittedLearnerHead:
    """A learner that was adapted to one support set, and scores any number of query images."""

    def __init__(self, head: LearnerHead, training_set: TrainingSet) -> None:
        self._head = head
        self._training_set = training_set
        self._device = choose_device(head.device)
        self._learner = copy.deepcopy(head.learner).to(self._device)
        labels = torch.tensor(training_set.class_indices, device=self._device)[None]
        self._support = Support(
            self._build_inputs(training_set.features), labels, training_set.ways
        )
        with torch.no_grad():
            self._state = self._learner.adapt(self._support)
        uses_running_statistics = not (head.on_pixels or head.traits.transductive)
        if uses_running_statistics and find_batch_norm_layers(self._learner):
            stride = (
                1 + len(training_set.class_indices) * training_set.ways // _MAX_STATISTICS_PAIRS
            )
            sample = self._support.x[:, ::stride]
            estimate_batch_norm_statistics(
                self._learner, lambda: self._learner.predict(self._state, sample)
            )

    @torch.no_grad()
    @limit_thread_pools()
    def compute_logits(self, features: ImageFeatures) -> FloatArray:
        """Compute the logits [image_count, class_count], logging the method's diagnostics."""
        queries = self._build_inputs(features)
        logits, diagnostics = self._learner.explain_in_batches(self._state, queries, self._support)
        for name in sorted(diagnostics):
            logger.info("The method reports: %s.", name)
        return logits.double().numpy()

    def record_logits(self, xp: ModuleType, views: Mapping[str, Any]) -> Any:
        """Trace the learner on the CPU, and append it to the ONNX graph that computes `views`."""
        if self._device.type != "cpu":
            return (
                replace(self._head, device="cpu").fit(self._training_set).record_logits(xp, views)
            )

        def compute_logits(rows: Tensor) -> Tensor:
            return self._learner.predict(self._state, self._convert_to_episode(rows))[0]

        graph_head = trace_head(compute_logits, self._learner, self._training_set.vectors)
        return graph_head.record_logits(
            xp,
            {DEFAULT_VIEW: concatenate_weighted_views(xp, views, self._training_set.view_weights)},
        )

    def _build_inputs(self, features: ImageFeatures) -> Tensor:
        if self._head.on_pixels:
            rows = features.views[PIXEL_VIEW]
        else:
            rows = features.concatenate_views(self._training_set.view_weights)
        tensor = torch.tensor(rows, dtype=torch.float32, device=self._device)
        return self._convert_to_episode(tensor)

    def _convert_to_episode(self, rows: Tensor) -> Tensor:
        """Normalize `rows` if the head requires it, and add the leading episode dimension."""
        if self._head.normalizes_features:
            rows = l2_normalize(torch, rows.flatten(1))
        return rows[None]
