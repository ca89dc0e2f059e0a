"""Decoded image data, before its conversion to 8-bit RGB."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_BANDS = 3
HIGH_DEPTH_GREY_MODES = frozenset({"I", "F", "I;16", "I;16L", "I;16B", "I;16N"})


@dataclass(frozen=True)
class Samples:
    """High-bit-depth samples: floats, or integers of a type other than uint8.

    Attributes:
        values: [height, width, 1 to 3 bands].
        alpha: An 8-bit plane [height, width].
        no_data: A mask of the pixels that the file or array declares to hold no measurement.
        is_colour: Whether the bands are red, green and blue, whose balance must be preserved.
        inverted: Whether the minimum value is white.
    """

    values: NDArray[Any]
    alpha: NDArray[np.uint8] | None = None
    no_data: NDArray[np.bool_] | None = None
    is_colour: bool = False
    inverted: bool = False

    @classmethod
    def from_greyscale_image(cls, image: Image.Image) -> Self:
        values = np.asarray(image)
        alpha = None
        if (transparency_key := image.info.get("transparency")) is not None:
            alpha = np.where(values == transparency_key, np.uint8(0), np.uint8(255))
        return cls(values[..., None], alpha)

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind == "f"

    def compute_missing_mask(self) -> NDArray[np.bool_] | None:
        """Return a mask of NaN, infinite and no-data pixels, or None if there are none."""
        mask = self.no_data
        if self.is_float and not (finite := np.isfinite(self.values)).all():
            mask = ~finite.all(axis=2) if mask is None else mask | ~finite.all(axis=2)
        return mask if mask is not None and mask.any() else None


@dataclass(frozen=True)
class RawImage:
    """A decoder's output, before orientation, depth reduction and colour management.

    Attributes:
        size: Width and height in the file, even if the image was decoded at a reduced size.
        orientation: The EXIF orientation code.
        profile: An ICC profile.
        notices: Messages about frames or bands that were ignored.
    """

    content: Image.Image | Samples
    size: tuple[int, int]
    orientation: int = 1
    profile: bytes | None = None
    notices: tuple[str, ...] = ()


FIRST_FRAME_ONLY = "only the first of its frames is used"
FIRST_BANDS_ONLY = "only the first three of its bands are used"


def build_pil_image(
    values: NDArray[np.uint8], alpha: NDArray[np.uint8] | None = None
) -> Image.Image:
    """Return an image from 8-bit `values` [height, width, 1 to 3]. Two bands are red and green."""
    if values.shape[2] == 2:
        values = np.pad(values, [(0, 0), (0, 0), (0, 1)])
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if alpha is not None:
        image.putalpha(Image.fromarray(alpha))
    return image


def convert_low_depth_samples(samples: Samples) -> Image.Image | Samples:
    """Return 1-bit and 8-bit `samples`, which need no scale, as a PIL image; others unchanged."""
    values = samples.values
    if values.dtype not in (np.uint8, np.bool_):
        return samples
    values = convert_to_uint8(values)
    return build_pil_image(255 - values if samples.inverted else values, samples.alpha)


def convert_to_uint8(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Rescale samples whose range is that of their dtype, such as alpha or CMYK, to 8 bits."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "fb":
        return np.rint(np.nan_to_num(values).clip(0, 1) * np.float32(255)).astype(np.uint8)
    bits = int(np.iinfo(values.dtype).max).bit_length()
    if bits < 8:
        return values.clip(0).astype(np.uint8) * np.uint8(2)
    return (values.clip(0) >> (bits - 8)).astype(np.uint8)
