"""Batched data augmentation, implemented as wrappers around another batch source."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from handful.research.episodes.episode import BatchSource, Episode, LabelledBatch
from handful.research.episodes.ops import take_rows
from handful.research.episodes.randomness import draw_uniforms


def shift_and_flip(images: Tensor, random_values: Tensor, shift: int, flip: bool) -> Tensor:
    """Shift each image [n, C, H, W] by up to `shift` pixels and, if `flip`, flip half of them.

    `random_values` [n, 3] are uniform in [0, 1), and select each image's vertical offset,
    horizontal offset and horizontal flip.
    """
    size = images.shape[2:]
    random_values = random_values.to(images.device)
    top, left = (random_values[:, :2] * (2 * shift + 1)).long().unbind(1)
    windows = F.pad(images, (shift,) * 4).unfold(2, size[0], 1).unfold(3, size[1], 1)
    shifted = windows[torch.arange(len(images), device=images.device), :, top, left]
    if not flip:
        return shifted
    is_flipped = random_values[:, 2] < 0.5
    return torch.where(is_flipped[:, None, None, None], shifted.flip(3), shifted)


def shift_and_flip_batch(
    images: Tensor, seed: int, stream_name: str, indices: range, shift: int, flip: bool
) -> Tensor:
    """Apply `shift_and_flip` to the items `indices`, with offsets from the named random stream."""
    flat_images = images.flatten(0, -4)
    values_per_item = 3 * len(flat_images) // len(indices)
    random_values = torch.from_numpy(draw_uniforms(seed, stream_name, indices, values_per_item))
    return shift_and_flip(flat_images, random_values.view(-1, 3), shift, flip).reshape(images.shape)


@dataclass(frozen=True)
class ShiftAndFlip[Images: (Episode, LabelledBatch)](BatchSource[Images]):
    """Applies random horizontal flips and shifts of up to `shift` pixels, padded with the mean."""

    source: BatchSource[Images]
    shift: int = 4
    flip: bool = True
    seed: int = 0

    def sample(self, indices: range, /) -> Images:
        return self.source.sample(indices).map_inputs(
            lambda images: shift_and_flip_batch(
                images, self.seed, "shifts", indices, self.shift, self.flip
            )
        )


@dataclass(frozen=True)
class WithPlainQueries(BatchSource[Episode]):
    """Combines the support sets of `augmented` with the unaugmented queries of `plain`."""

    augmented: BatchSource[Episode]
    plain: BatchSource[Episode]

    def sample(self, indices: range, /) -> Episode:
        return replace(self.augmented.sample(indices), queries=self.plain.sample(indices).queries)


@dataclass(frozen=True)
class TaskMixing(BatchSource[Episode]):
    """TEAM's task internal mixing: blends each image with another image of the same episode.

    The image retains its label, and its blend weight is drawn from U(0.5, 1).

    Args:
        start: Index of the first mixed episode.
        on, off: Mixing then alternates between `on` mixed and `off` unmixed episodes.
        queries: If False, only support images are blended, and only with each other.
    """

    source: BatchSource[Episode]
    start: int = 5000
    on: int = 4
    off: int = 1
    seed: int = 0
    queries: bool = True

    def sample(self, indices: range, /) -> Episode:
        episode = self.source.sample(indices)
        elapsed_episodes = np.asarray(indices) - self.start
        is_active = (elapsed_episodes >= 0) & (elapsed_episodes % (self.on + self.off) < self.on)
        if not is_active.any():
            return episode

        def mix_images(images: Tensor) -> Tensor:
            image_count = images.shape[1]
            random_values = draw_uniforms(self.seed, "mixing", indices, 2 * image_count)
            # An offset of at least 1 prevents an image from being its own partner.
            partner_offsets = 1 + (random_values[:, :image_count] * (image_count - 1)).astype(
                np.int64
            )
            partner_indices = torch.from_numpy(
                (np.arange(image_count) + partner_offsets) % image_count
            ).to(images.device)
            partner_weights = torch.from_numpy(
                0.5 * random_values[:, image_count:] * is_active[:, None]
            ).to(images)
            partner_weights = partner_weights.view(*partner_weights.shape, *[1] * (images.ndim - 2))
            return images.lerp(take_rows(images, partner_indices), partner_weights)

        if self.queries:
            return episode.map_inputs(mix_images)
        return replace(episode, support=replace(episode.support, x=mix_images(episode.support.x)))


def compute_auxiliary_probability(step: int, step_count: int) -> float:
    """Return TADAM's co-training probability at zero-based `step`: from 0.9 down to 0.9 ** 20."""
    return 0.9 ** (1 + 20 * step // step_count)


@dataclass(frozen=True)
class CoTraining(BatchSource[Episode]):
    """Sets `Episode.base` to a batch from `rows`, with a probability that decays over training.

    One call of `sample` covers one training step, or one process's shard of a step.

    Args:
        steps: Total number of training steps.
        batch: Size of the auxiliary batch of a full step.
        tasks: Number of episodes per step.
    """

    source: BatchSource[Episode]
    rows: BatchSource[LabelledBatch]
    steps: int
    batch: int = 64
    seed: int = 0
    tasks: int = 1

    def sample(self, indices: range, /) -> Episode:
        episode = self.source.sample(indices)
        step = indices.start // self.tasks
        [[random_value]] = draw_uniforms(self.seed, "co-training", range(step, step + 1), 1)
        if random_value >= compute_auxiliary_probability(step, self.steps):
            return episode
        start = indices.start * self.batch // self.tasks
        stop = indices.stop * self.batch // self.tasks
        return replace(episode, base=self.rows.sample(range(start, stop)))
