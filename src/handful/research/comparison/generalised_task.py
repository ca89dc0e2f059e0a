"""The generalised few-shot task: classifying held-out images among all base and novel classes."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.novel import get_shot_range
from handful.research.experiments.data_splits import SplitFiles
from handful.utils.errors import require


@dataclass(frozen=True)
class GeneralisedTask:
    """One task whose supports are the base classes' training images and the novel fixed shots.

    Attributes:
        data: The support rows followed by the query rows, as pixels or features.
        support_count: The number of support rows.
        class_ids: Each class's id during training; beyond the trained range for an unseen class.
        is_base: True for each base class.
    """

    data: LabelledSet
    support_count: int
    class_ids: Tensor
    is_base: Tensor

    @classmethod
    def from_split_files(cls, splits: SplitFiles, novel_split: str, shots: int, draw: int) -> Self:
        """Decode the task whose novel classes are those of `novel_split`."""
        require(
            splits.recipe.data.holdout > 0,
            "The generalised test needs held-out images of the training classes. Train with the "
            "recipe key data.holdout, such as 100 on CIFAR or 2 on Omniglot.",
        )
        require(
            novel_split != "train",
            "The generalised test needs novel classes: `split` must be val or test, not train.",
        )
        novel_query_files = splits.select_held_out_files(
            novel_split, get_shot_range(shots, draw).stop
        )
        supports = splits.decode_images(splits.select_trainable_files("train")).append_classes(
            splits.decode_images(splits.select_fixed_shots(novel_split, shots, draw))
        )
        queries = splits.decode_images(splits.select_held_out_files("train")).append_classes(
            splits.decode_images(novel_query_files)
        )
        x = torch.cat([supports.x, queries.x])
        y = torch.cat([supports.y, queries.y])
        data = LabelledSet(x, y, supports.classes, supports.preprocessing)
        class_ids = torch.arange(len(supports.classes))
        is_base = class_ids < splits.count_classes("train")
        if novel_split == "test":  # Training numbers the validation classes before the test ones.
            class_ids[~is_base] += splits.count_classes("val")
        return cls(data, len(supports.y), class_ids, is_base)

    def with_shots(self, shots: int, draw: int) -> Self:
        """Return the task with only the group `draw` of `shots` supports in each novel class."""
        labels = self.data.y
        shot_indices = get_shot_range(shots, draw)
        novel_rows = (~self.is_base[labels[: self.support_count]]).nonzero()[:, 0]
        rows_by_class = novel_rows.view(int((~self.is_base).sum()), -1)
        mask = torch.ones_like(labels, dtype=torch.bool)
        mask[novel_rows] = False
        mask[rows_by_class[:, shot_indices.start : shot_indices.stop]] = True
        if mask.all():
            return self
        support_count = int(mask[: self.support_count].sum())
        return replace(self, data=self.data.select_rows(mask), support_count=support_count)

    def build_evaluation_arguments(
        self, data: LabelledSet
    ) -> tuple[Support, Tensor, Tensor, Tensor]:
        """Return the support, queries, targets and base mask that `evaluate_generalised` takes.

        Args:
            data: `self.data`, or its features.
        """
        inputs = data.gather_inputs(torch.arange(len(data.y)))
        support_inputs, queries = inputs.tensor_split([self.support_count])
        support_labels, targets = data.y.tensor_split([self.support_count])
        support = Support(
            support_inputs[None], support_labels[None], len(self.class_ids), self.class_ids[None]
        )
        return support, queries, targets, self.is_base
