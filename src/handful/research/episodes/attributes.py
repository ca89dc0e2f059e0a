"""Zero-shot episodes: frozen image features, with one attribute vector per class as the support."""

from dataclasses import dataclass

import torch
from torch import Tensor

from handful.research.episodes.episode import BatchSource, Episode, Support
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.sampler import RowSampler


def build_attribute_support(attributes: Tensor) -> Support:
    """Return a one-episode support set with one class per row of `attributes` [N, A]."""
    labels = torch.arange(len(attributes), device=attributes.device)
    return Support(attributes[None], labels[None], len(attributes))


@dataclass(frozen=True)
class AttributeSampler(BatchSource[Episode]):
    """Samples random images, and uses the attributes of their classes as the support set.

    The class count varies between items, so a batch of items is merged into one larger episode.

    Args:
        attributes: One row per class of `data` [class_count, A].
        images: Number of images per item.
    """

    data: LabelledSet
    attributes: Tensor
    images: int = 32
    seed: int = 0

    def sample(self, indices: range, /) -> Episode:
        image_indices = range(indices.start * self.images, indices.stop * self.images)
        batch = RowSampler(self.data, self.seed).sample(image_indices)
        class_ids, targets = batch.y.unique(return_inverse=True)
        return Episode(
            build_attribute_support(self.attributes[class_ids]), batch.x[None], targets[None]
        )
