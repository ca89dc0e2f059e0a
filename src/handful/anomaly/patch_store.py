"""Selects the good examples' patches that a model stores, so that its size stays bounded.

Up to a few dozen examples are stored completely, and can be cross-validated. Each further example
contributes only its patches that are farthest from those, which would cause false positives.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from handful.anomaly.memory_bank import MAX_BANK_SIZE, MemoryBank
from handful.anomaly.patches import ImagePatches, PatchEncoder, raise_read_errors
from handful.anomaly.quantization import QuantizedPatches, sample_rows
from handful.core.arrays import IndexArray

_MIN_COMPLETE_COUNT = 12
_MAX_COMPLETE_COUNT = 64
_MAX_COMPLETE_PATCHES = 65_536
# A full bank is half a random sample, and half the patches that are farthest from that sample.
_HALF_BANK_SIZE = MAX_BANK_SIZE // 2


@dataclass(frozen=True)
class PatchStore:
    """Patches by the content identifier of their example.

    Attributes:
        complete: All patches of an example.
        partial: Some patches of an example, the farthest first.
    """

    complete: Mapping[bytes, QuantizedPatches] = field(default_factory=dict)
    partial: Mapping[bytes, QuantizedPatches] = field(default_factory=dict)

    @property
    def content_ids(self) -> set[bytes]:
        return {*self.complete, *self.partial}

    @property
    def example_patches(self) -> list[QuantizedPatches]:
        return [*self.complete.values(), *self.partial.values()]

    def concatenate_patches(self) -> QuantizedPatches:
        return np.concatenate(self.example_patches)

    def compute_example_indices(self) -> IndexArray:
        """Return, for each row of `concatenate_patches`, its index in `example_patches`."""
        sizes = [len(patches) for patches in self.example_patches]
        return np.arange(len(sizes)).repeat(sizes)

    def update_examples(self, images: Mapping[bytes, Any], encoder: PatchEncoder) -> Self:
        """Return a store of exactly these examples. An image is None if it is not available."""
        complete = {key: self.complete[key] for key in images if key in self.complete}
        available = [
            key for key, image in images.items() if image is not None and key not in complete
        ]
        free_count = max(_compute_complete_capacity(encoder) - len(complete), 0)
        selected = [available[index] for index in sample_rows(len(available), free_count)]
        encoded = _encode_images(encoder, lambda patches: patches.rows, images, selected)
        complete |= zip(selected, encoded, strict=True)

        quota = max(1, _HALF_BANK_SIZE // len(images))
        partial = {
            key: self.partial[key][:quota]
            for key in images
            if key in self.partial and key not in complete
        }
        if new_keys := [key for key in available if key not in complete and key not in partial]:
            sample = MemoryBank.from_sample(list(complete.values()), _HALF_BANK_SIZE)

            def select_farthest(patches: ImagePatches) -> QuantizedPatches:
                return patches.rows[sample.find_farthest_rows(patches.rows, quota)]

            encoded = _encode_images(encoder, select_farthest, images, new_keys)
            partial |= zip(new_keys, encoded, strict=True)
        return type(self)({key: complete[key] for key in images if key in complete}, partial)

    def select_bank_rows(self) -> IndexArray:
        """Return the rows of `concatenate_patches` that form the memory bank."""
        sizes = [len(patches) for patches in self.example_patches]
        if sum(sizes) <= MAX_BANK_SIZE:
            return np.arange(sum(sizes))
        random_rows = sample_rows(sum(sizes[: len(self.complete)]), _HALF_BANK_SIZE)
        sample = MemoryBank(self.concatenate_patches()[random_rows])
        quota = max(1, _HALF_BANK_SIZE // len(sizes))
        offsets = [sample.find_farthest_rows(patches, quota) for patches in self.complete.values()]
        offsets += [np.arange(min(quota, len(patches))) for patches in self.partial.values()]
        starts = np.cumsum([0, *sizes[:-1]])
        far_rows = np.concatenate(
            [start + offset for start, offset in zip(starts, offsets, strict=True)]
        )
        return np.union1d(random_rows, far_rows[sample_rows(len(far_rows), _HALF_BANK_SIZE)])


def _compute_complete_capacity(encoder: PatchEncoder) -> int:
    patches_per_image = math.prod(encoder.example_grid) * encoder.patches_per_tile
    capacity = _MAX_COMPLETE_PATCHES // patches_per_image
    return min(_MAX_COMPLETE_COUNT, max(_MIN_COMPLETE_COUNT, capacity))


def _encode_images(
    encoder: PatchEncoder,
    select_patches: Callable[[ImagePatches], QuantizedPatches],
    images: Mapping[bytes, Any],
    keys: Sequence[bytes],
) -> Iterator[QuantizedPatches]:
    selected_images = [images[key] for key in keys]
    return raise_read_errors(
        encoder.map_images(select_patches, selected_images, "Encoding good examples")
    )
