"""Samplers for GCR's setting: each novel class has K fixed shots, which training may use.

Draw d of a class consists of its images d * K to (d + 1) * K - 1, sorted by file name.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handful.research.episodes.augment import shift_and_flip_batch
from handful.research.episodes.episode import BatchSource, Episode
from handful.research.episodes.randomness import draw_distinct
from handful.research.episodes.sampler import EpisodeIndices, EpisodeSampler, check_class_sizes
from handful.utils.errors import require


def get_shot_range(shots: int, draw: int) -> range:
    """Return the within-class indices of the fixed shots of draw number `draw`."""
    require(draw >= 0, f"draw must not be negative, got {draw}.")
    return range(draw * shots, (draw + 1) * shots)


@dataclass(frozen=True)
class FixedShotSampler(EpisodeSampler):
    """Samples test episodes with the fixed shots as supports and other images as queries.

    Args:
        draw: Selects the fixed shots; see the module docstring.
        known: Whether the learner was trained on these shots.
    """

    draw: int = 0
    known: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_class_sizes(
            self._usable_sizes_by_name, self.ways, get_shot_range(self.shots, self.draw).stop, 0
        )

    def _draw_class_offsets(
        self, random_values: NDArray[np.float64], sizes: NDArray[np.int64]
    ) -> NDArray[np.int32]:
        shot_indices = get_shot_range(self.shots, self.draw)
        query_indices = draw_distinct(random_values[..., self.shots :], sizes - self.shots)
        query_indices += self.shots * (query_indices >= shot_indices.start)
        return np.concatenate(
            [np.broadcast_to(shot_indices, (*sizes.shape, self.shots)), query_indices], 2
        )

    def gather_episode(
        self, episode_indices: EpisodeIndices, buffer: Tensor | None = None
    ) -> Episode:
        episode = super().gather_episode(episode_indices, buffer)
        return replace(episode, support=replace(episode.support, known=self.known))


@dataclass(frozen=True)
class BaseAndNovelSampler(EpisodeSampler):
    """Samples training episodes from base classes and novel classes (ids from `base_classes` on).

    The shots of a novel class are divided between supports and queries, and repeated to fill both.
    A single shot is used as both support and query.
    """

    base_classes: int = 0

    def _check_sizes(self) -> None:
        required_size = self.shots + self.queries
        sizes = {
            name: size if class_id < self.base_classes else required_size
            for class_id, (name, size) in enumerate(self._usable_sizes_by_name.items())
        }
        check_class_sizes(sizes, self.ways, self.shots, self.queries)

    def _draw_class_offsets(
        self, random_values: NDArray[np.float64], sizes: NDArray[np.int64]
    ) -> NDArray[np.int32]:
        drawn_indices = draw_distinct(random_values, sizes)
        sizes = sizes[..., None]
        support_counts = np.minimum(self.shots, (sizes + 1) // 2)
        query_counts = np.maximum(sizes - support_counts, 1)
        slots = np.arange(random_values.shape[2])
        query_slots = np.minimum(support_counts + (slots - self.shots) % query_counts, sizes - 1)
        repeated_slots = np.where(slots < self.shots, slots % support_counts, query_slots)
        return np.take_along_axis(
            drawn_indices, np.where(sizes >= len(slots), slots, repeated_slots), 2
        )


@dataclass(frozen=True)
class NovelAugmentation(BatchSource[Episode]):
    """Shifts and flips only the images of novel classes: the pixel-level part of GCR's step S1."""

    source: BatchSource[Episode]
    base_classes: int
    shift: int
    flip: bool
    seed: int = 0

    def sample(self, indices: range, /) -> Episode:
        episode = self.source.sample(indices)
        assert episode.support.classes is not None
        labels = torch.cat([episode.support.y, episode.targets], 1)
        is_novel = episode.support.classes.gather(1, labels) >= self.base_classes

        def augment_novel_images(images: Tensor) -> Tensor:
            augmented = shift_and_flip_batch(
                images, self.seed, "novel shifts", indices, self.shift, self.flip
            )
            return torch.where(is_novel.to(images.device)[..., None, None, None], augmented, images)

        return episode.map_inputs(augment_novel_images)
