"""Encodes an image as one feature vector per patch.

An image with an aspect ratio above 3 is split into sections. Each section is resized to a square,
and a large one is split into a grid of tiles. The backbone runs on one tile at a time, so time
grows linearly with the area, and memory stays constant.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from handful.anomaly.quantization import QuantizedPatches, quantize_patches
from handful.core.arrays import Tensor, l2_normalize
from handful.core.forward import PatchLoader
from handful.data.images.decode import decode_image
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.encoder import Encoder
from handful.encoders.encoding import LoadedBackbone
from handful.utils.errors import UnreadableImage
from handful.utils.hardware import map_in_parallel
from handful.utils.progress import track_progress

# Saved models store this name, so its meaning never changes.
PATCH_NETWORK = "dinov2-patches"
_PIXELS_PER_PATCH = 14
# A tile covers about this many source pixels per side, which preserves a hairline crack.
_PIXELS_PER_TILE = 1000
_MAX_TILE_COUNT = 12
_SIZE_SAMPLE_COUNT = 5


class ImagePatches(NamedTuple):
    """One image's quantized features [tiles, patches, width], and its tile rows and columns."""

    features: QuantizedPatches
    grid: tuple[int, int]

    @property
    def rows(self) -> QuantizedPatches:
        """The features as a matrix [tiles * patches, width]."""
        return self.features.reshape(-1, self.features.shape[-1])

    def arrange_as_map(self, values: Tensor) -> Tensor:
        """Reshape one value per patch to a two-dimensional map of the image."""
        row_count, column_count = self.grid
        side = math.isqrt(self.features.shape[1])
        tiles = values.reshape(row_count, column_count, side, side)
        return tiles.swapaxes(1, 2).reshape(row_count * side, -1)


@dataclass(frozen=True)
class PatchEncoder:
    """Splits images into tiles and encodes them.

    Attributes:
        encoder: The encoder of `PATCH_NETWORK`.
        tiles_per_side: The tile count along an image's shorter side. It is the same for every
            image, since parts must be encoded at the examples' scale.
        example_grid: The tile rows and columns of a typical example.
    """

    encoder: Encoder
    tiles_per_side: int = 1
    example_grid: tuple[int, int] = (1, 1)

    @classmethod
    def from_examples(cls, images: Sequence[Any], main_encoder: Encoder) -> Self:
        """Choose the tile count from the median size of `images`."""
        encoder = Encoder(PATCH_NETWORK, precision=main_encoder.precision)
        encoder = copy_runtime_options(encoder, main_encoder)
        sample = images[:: math.ceil(len(images) / _SIZE_SAMPLE_COUNT)]
        sizes = [decode_image(image, encoder.depth_scale, 1).size for image in sample]
        size = sorted(sizes, key=math.prod)[len(sizes) // 2]
        section_count = cls(encoder).section_preprocessing.count_tiles(*size)
        ideal_count = round(math.sqrt(math.prod(size) / section_count) / _PIXELS_PER_TILE)
        tiles_per_side = max(1, min(ideal_count, math.isqrt(_MAX_TILE_COUNT // section_count)))
        patch_encoder = cls(encoder.with_records(), tiles_per_side)
        return replace(patch_encoder, example_grid=patch_encoder.compute_grid(size))

    @property
    def backbone(self) -> LoadedBackbone:
        return self.encoder.load_backbone(PATCH_NETWORK)

    @property
    def section_preprocessing(self) -> Preprocessing:
        tile_preprocessing = self.backbone.preprocessing
        return replace(tile_preprocessing, size=tile_preprocessing.size * self.tiles_per_side)

    @property
    def patches_per_tile(self) -> int:
        return (self.backbone.preprocessing.size // _PIXELS_PER_PATCH) ** 2

    def compute_grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the tile rows and columns of an image of `size`, which is (width, height)."""
        short_side = self.tiles_per_side
        long_side = short_side * self.section_preprocessing.count_tiles(*size)
        return (short_side, long_side) if size[0] > size[1] else (long_side, short_side)

    def encode_image(self, image: Any) -> ImagePatches:
        preprocessing = self.section_preprocessing
        network, tile_preprocessing = self.backbone
        decoded = decode_image(image, self.encoder.depth_scale, 2 * preprocessing.size)
        grid = self.compute_grid(decoded.size)
        pixels = decoded.preprocess(preprocessing)
        if grid[1] > grid[0]:  # Preprocessing stacks the sections vertically.
            pixels = np.hstack(np.split(pixels, len(pixels) // preprocessing.size))
        features = network.encode(split_into_tiles(pixels, grid, tile_preprocessing.size))
        return ImagePatches(quantize_patches(self.average_layers(np, features)), grid)

    def average_layers(self, xp: ModuleType, features: Tensor) -> Tensor:
        """Return the normalized mean [tiles, patches, width] of the backbone's output layers."""
        layers, patch_count = self.backbone.backend.views, self.patches_per_tile
        by_layer = features.reshape(-1, len(layers), patch_count, layers[0][1] // patch_count)
        return l2_normalize(xp, l2_normalize(xp, by_layer).sum(axis=1))

    def map_images[Result](
        self,
        reduce_patches: Callable[[ImagePatches], Result],
        images: Sequence[Any],
        description: str,
        load_patches: PatchLoader | None = None,
    ) -> Iterator[Result | UnreadableImage]:
        """Encode `images` on all cores. Each image's patches are reduced at once to save memory."""

        def process_image(image: Any) -> Result | UnreadableImage:
            try:
                if load_patches:
                    patches = load_patches(self.encode_image, self.tiles_per_side, image)
                else:
                    patches = self.encode_image(image)
                return reduce_patches(patches)
            except UnreadableImage as error:
                return error

        self.encoder.load_backbone(
            PATCH_NETWORK
        )  # Loads the backbone once, before the threads start.
        with track_progress(description, len(images)) as meter:
            for result in map_in_parallel(process_image, images, 1):
                yield result
                meter.advance()


def copy_runtime_options(encoder: Encoder, source: Encoder) -> Encoder:
    """Return `encoder` with the device and the depth scale of `source`."""
    return replace(encoder, device=source.device, depth_scale=source.depth_scale)


def raise_read_errors[Result](results: Iterable[Result | UnreadableImage]) -> Iterator[Result]:
    for result in results:
        if isinstance(result, UnreadableImage):
            raise result
        yield result


def split_into_tiles(pixels: Tensor, grid: tuple[int, int], size: int) -> Tensor:
    """Return [tiles, size, size, 3] in row-major order."""
    tiles = pixels.reshape(grid[0], size, grid[1], size, 3).transpose(0, 2, 1, 3, 4)
    return tiles.reshape(-1, size, size, 3)
