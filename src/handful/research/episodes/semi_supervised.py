"""Semi-supervised episodes: each class is split into labelled and unlabelled images."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handful.research.episodes.episode import BatchSource, Episode
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.randomness import draw_distinct, draw_uniforms
from handful.research.episodes.sampler import EpisodeIndices, EpisodeSampler
from handful.utils.errors import InputError, format_truncated_list, require


@dataclass(frozen=True)
class SemiSupervisedSampler(EpisodeSampler):
    """Samples supports and queries from the labelled subset, and a pool from the unlabelled one.

    Args:
        unlabelled: Images per class in an episode's pool.
        labelled_share: Fraction of each class's images that is labelled.
        partitions: Indices of the random labelled/unlabelled splits that episodes cycle through.
    """

    unlabelled: int = 20
    labelled_share: float = 0.4
    partitions: range = range(10)

    def _check_sizes(self) -> None:
        require(self.unlabelled > 0, f"unlabelled must be positive, got {self.unlabelled}.")
        try:
            super()._check_sizes()
        except InputError as error:
            raise InputError(
                f"With {self.labelled_share:.0%} of images labelled: {error}"
            ) from None
        unlabelled_sizes = zip(
            self.data.classes, self._class_sizes - self._usable_sizes, strict=True
        )
        if undersized := [
            f"'{name}' has {size}" for name, size in unlabelled_sizes if size < self.unlabelled
        ]:
            raise InputError(
                f"Every class needs {self.unlabelled} unlabelled images, "
                f"but {format_truncated_list(undersized)}."
            )

    @cached_property
    def _usable_sizes(self) -> NDArray[np.int64]:
        return (self._class_sizes * self.labelled_share).round().astype(np.int64)

    @cached_property
    def _rows_by_class(self) -> NDArray[np.int64]:
        """Row indices grouped by class, shuffled once per partition, with labelled rows first."""
        keys = draw_uniforms(0, "partitions", self.partitions, len(self.data.y))
        return (self.data.y.numpy() + keys).argsort(kind="stable").ravel()

    def _get_class_starts(self, indices: range, classes: NDArray[np.int32]) -> NDArray[np.int64]:
        partition = np.asarray(indices) % len(self.partitions)
        return super()._get_class_starts(indices, classes) + partition[:, None] * len(self.data.y)

    def get_training_data(self) -> LabelledSet:
        """Return the labelled subset of the first partition."""
        rows = self._rows_by_class[: len(self.data.y)]
        labels = self.data.y.numpy()[rows]
        is_labelled = np.arange(len(rows)) - self._class_starts[labels] < self._usable_sizes[labels]
        return self.data.select_rows(torch.from_numpy(rows[is_labelled]))

    def sample_indices(self, indices: range) -> EpisodeIndices:
        episode_indices = super().sample_indices(indices)
        classes = episode_indices.classes.numpy()
        random_values = self._draw_uniforms("pool", indices, self.ways * self.unlabelled)
        sizes = self._usable_sizes[classes]
        class_offsets = draw_distinct(
            random_values.reshape(*sizes.shape, -1), self._class_sizes[classes] - sizes
        )
        rows = self._rows_by_class[
            (self._get_class_starts(indices, classes) + sizes)[..., None] + class_offsets
        ]
        [pool] = self._shuffle_columns("pool order", indices, rows)
        return episode_indices._replace(pool=torch.from_numpy(pool))

    def gather_episode(
        self, episode_indices: EpisodeIndices, buffer: Tensor | None = None
    ) -> Episode:
        episode = super().gather_episode(episode_indices, buffer)
        return replace(
            episode,
            support=replace(episode.support, pool=self.data.gather_inputs(episode_indices.pool)),
        )


@dataclass(frozen=True)
class WithUnlabelledTasks(BatchSource[Episode]):
    """Sets `Episode.unlabelled` to episodes from `others` whose labels are replaced by zeros."""

    source: BatchSource[Episode]
    others: BatchSource[Episode]

    def sample(self, indices: range, /) -> Episode:
        tasks = self.others.sample(indices)
        support = replace(
            tasks.support, y=torch.zeros_like(tasks.support.y), classes=None, labelled=False
        )
        unlabelled = Episode(support, tasks.queries, torch.zeros_like(tasks.targets))
        return replace(self.source.sample(indices), unlabelled=unlabelled)
