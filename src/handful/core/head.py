"""The head protocol: the part of a classifier that maps features to one logit per class."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Protocol, Self

import numpy as np

from handful.core.arrays import BoolArray, FloatArray, IndexArray, Tensor, ViewTensors
from handful.encoders.features import Features, ImageFeatures, ViewWeights


@dataclass(frozen=True)
class TrainingSet:
    """The examples in the form that a head is fitted to.

    Attributes:
        class_indices: Each example's class, from 0. Every class has an example.
        groups: Equal for examples that are near-duplicates of each other, and so count as one.
        view_weights: The views to use, with their prior weights.
    """

    features: ImageFeatures
    class_indices: IndexArray
    groups: IndexArray
    view_weights: ViewWeights

    def __getitem__(self, rows: BoolArray | IndexArray) -> Self:
        return replace(
            self,
            features=self.features[rows],
            class_indices=self.class_indices[rows],
            groups=self.groups[rows],
        )

    @property
    def ways(self) -> int:
        return int(self.class_indices.max()) + 1

    @cached_property
    def vectors(self) -> Features:
        """The weighted concatenation of the views."""
        return self.features.concatenate_views(self.view_weights)

    @cached_property
    def distinct_rows(self) -> IndexArray:
        """The first row of each group of near-duplicates, ascending."""
        return np.sort(np.unique(self.groups, return_index=True)[1])

    @cached_property
    def shots(self) -> IndexArray:
        """The number of distinct examples of each class."""
        return np.bincount(self.class_indices[self.distinct_rows])


@dataclass(frozen=True)
class HeadTraits:
    """A head's capabilities. Callers branch on these, never on the head's name or type.

    Attributes:
        transductive: An image's prediction depends on the other images.
        adapts_network: The head changes its backbone for each task, so it reads the view
            `PIXEL_VIEW`.
        from_attributes: Its classes are the rows of an attribute table, with or without examples.
        blends_views: It is a `KernelRidgeHead`: it fits each view separately, so it supports
            cascades and class names, and supplies the novelty score itself.
        ways: The only class count that it accepts, if there is one.
        log_gain_std: The standard deviation of the prior on its log inverse temperature.
    """

    transductive: bool = False
    adapts_network: bool = False
    from_attributes: bool = False
    blends_views: bool = False
    ways: int | None = None
    log_gain_std: float = 0.8

    @property
    def is_calibratable(self) -> bool:
        """Whether cross-validation on the examples can calibrate the head's logits."""
        return not (self.transductive or self.from_attributes)

    @property
    def is_savable(self) -> bool:
        """Whether a model with this head can be saved, extended and exported."""
        return self.is_calibratable and not self.adapts_network


class FittedHead(Protocol):
    def compute_logits(self, features: ImageFeatures) -> FloatArray:
        """Return logits [image_count, class_count]."""

    def record_logits(self, xp: ModuleType, views: ViewTensors) -> Tensor:
        """Record `compute_logits` in an ONNX graph, which is how a head is saved and exported."""


class Head(Protocol):
    """A classification method with its options."""

    @property
    def traits(self) -> HeadTraits: ...

    def fit(self, training_set: TrainingSet) -> FittedHead: ...
