"""Cropping, tiling and resizing of an image to a network's input size."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from handful.utils.errors import require

SRGB_INSTRUCTIONS = (
    "Turn the image upright by its EXIF orientation and convert it to 8-bit sRGB, with "
    "transparency on white."
)
CROP_MODES = ("center", "squash", "border")
# Bounds the time and memory per image. The tiles of a longer image are distorted more.
MAX_TILES = 8


@dataclass(frozen=True)
class Preprocessing:
    """Crop and resize an image to a square. The network input is (pixel / 255 - mean) / std.

    Args:
        size: The side length of the square, in pixels.
        mean: One value per channel: three for colour, one for greyscale.
        std: One value per channel.
        crop: The crop's side as a fraction of the image's. With 0, the whole image is stretched.
        interpolation: The name of a Pillow resampling filter.
        crop_mode: As in timm; the crop is always centred. `center` takes a square relative to the
            shorter side, `squash` keeps the image's aspect ratio, and `border` takes a square
            relative to the longer side and pads it with the mean colour.
        tile_aspect: If set, an image with a larger aspect ratio is split into the fewest equal
            tiles that do not exceed it. The tiles are resized separately and stacked vertically.
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    tile_aspect: float = 0.0

    def __post_init__(self) -> None:
        # Convert JSON lists to tuples, so that equal instances have equal hashes and
        # representations.
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))
        require(
            self.crop_mode in CROP_MODES,
            f"`crop_mode` must be center, squash or border, not '{self.crop_mode}'.",
        )

    @property
    def channels_first(self) -> tuple[int, int, int]:
        """The network input shape: channels, height, width."""
        return len(self.mean), self.size, self.size

    @property
    def shape(self) -> tuple[int, int, int]:
        """The pixel array shape of one tile: height, width, channels."""
        return self.size, self.size, len(self.mean)

    def describe(self) -> str:
        """Return instructions that reproduce this preprocessing, for ONNX metadata."""
        return (
            f"{SRGB_INSTRUCTIONS} Take {self._describe_crop()}, and resize that to "
            f"{self.size} x {self.size} with Pillow's {self.interpolation} filter, which "
            f"antialiases. {self._describe_tiles()}Do not normalise."
        )

    def _describe_tiles(self) -> str:
        if not self.tile_aspect:
            return ""
        return (
            f"If the longer side is over {self.tile_aspect:g} times the shorter, first cut the "
            f"image across it into ceil(longer / shorter / {self.tile_aspect:g}) equal tiles, but "
            f"no more than {MAX_TILES}; resize each, and stack them from top to bottom. "
        )

    def _describe_crop(self) -> str:
        if not self.crop or (self.crop_mode == "squash" and self.crop == 1):
            return "all of it"
        if self.crop_mode == "center":
            return (
                f"the central square whose side is {min(self.crop, 1.0):g} times the shorter side"
            )
        region = f"the central square whose side is {self.crop:g} times the longer side"
        if self.crop_mode == "squash":
            region = f"the central part whose sides are {self.crop:g} times the image's"
        if self.crop_mode == "border" or self.crop > 1:
            region += f", with the colour {self._padding_colour} wherever it is outside the image"
        return region

    @property
    def _padding_colour(self) -> tuple[int, ...]:
        """The RGB padding colour. As in timm, `squash` pads with black."""
        if self.crop_mode != "border":
            return (0, 0, 0)
        colour = tuple(round(255 * mean) for mean in self.mean)
        return colour if len(colour) == 3 else colour * 3

    def _compute_crop_size(self, width: int, height: int) -> tuple[float, float]:
        """Return the crop's width and height for an image of `width` x `height` pixels."""
        if not self.crop:
            return width, height
        if self.crop_mode == "squash":
            return width * self.crop, height * self.crop
        if self.crop_mode == "border":
            return (max(width, height) * self.crop,) * 2
        return (min(width, height) * min(self.crop, 1.0),) * 2

    def has_same_crop(self, other: "Preprocessing") -> bool:
        """Return whether `other` crops and tiles an RGB image identically, at any output size."""
        resized = replace(self, size=other.size, mean=other.mean, std=other.std)
        return resized == other and len(self.mean) == len(other.mean) == 3

    def downscale(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Resize the `pixels` of a larger preprocessing for which `has_same_crop` is true."""
        if (side := pixels.shape[1]) == self.size:
            return pixels
        size = (self.size, self.size)
        resampling = Image.Resampling[self.interpolation.upper()]
        tiles = pixels.reshape(-1, side, side, 3)
        resized_tiles = (Image.fromarray(tile).resize(size, resampling) for tile in tiles)
        return np.concatenate([np.asarray(tile) for tile in resized_tiles])

    def count_tiles(self, width: int, height: int) -> int:
        """Return the number of tiles for an image of `width` x `height` pixels."""
        if not self.tile_aspect:
            return 1
        aspect = max(width, height) / min(width, height)
        return min(math.ceil(aspect / self.tile_aspect), MAX_TILES)

    def resize(self, image: Image.Image) -> Image.Image:
        """Return the cropped and resized square, or one square per tile, stacked vertically."""
        count = self.count_tiles(*image.size)
        if count == 1:
            return self._resize_to_square(image)
        width, height = image.size
        boundaries = [round(max(width, height) * index / count) for index in range(count + 1)]
        boxes = [
            (start, 0, stop, height) if width > height else (0, start, width, stop)
            for start, stop in pairwise(boundaries)
        ]
        squares = [self._resize_to_square(image.crop(box)) for box in boxes]
        stacked = Image.new(squares[0].mode, (self.size, self.size * count))
        for index, square in enumerate(squares):
            stacked.paste(square, (0, index * self.size))
        return stacked

    def _resize_to_square(self, image: Image.Image) -> Image.Image:
        crop_width, crop_height = self._compute_crop_size(*image.size)
        width, height = min(crop_width, image.width), min(crop_height, image.height)
        left, top = (image.width - width) / 2, (image.height - height) / 2
        fractions = (width / crop_width, height / crop_height)
        columns, rows = (max(round(self.size * fraction), 1) for fraction in fractions)
        resized = image.resize(
            (columns, rows),
            Image.Resampling[self.interpolation.upper()],
            box=(left, top, left + width, top + height),
            reducing_gap=3.0,
        )
        if columns == rows == self.size:
            return resized
        square = Image.new("RGB", (self.size, self.size), self._padding_colour)
        if resized.mode == "CMYK":  # The ICC profile is applied later.
            square = square.convert("CMYK")
        square.paste(resized, ((self.size - columns) // 2, (self.size - rows) // 2))
        return square
