"""Decode any supported image source to 8-bit RGB, with its EXIF orientation applied."""

import logging
import threading
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from handful.data.images.colour import composite_alpha, convert_to_srgb
from handful.data.images.depth import DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.data.images.reading import read_raw_image
from handful.data.images.reduction import reduce_depth
from handful.data.images.samples import Samples
from handful.data.images.sources import ImageLike as ImageLike
from handful.data.images.sources import get_source_name

logger = logging.getLogger(__name__)

type Pixels = NDArray[np.uint8]

# Included in every cache key. Increment it when the same file would decode to different pixels.
DECODER_VERSION = 2

_PER_IMAGE_SCALE = DepthScale()

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)

_MAX_NOTICE_COUNT = 3
# A notice's rate limit resets after this interval without an occurrence.
_NOTICE_RESET_SECONDS = 60
_notice_lock = threading.Lock()
_notice_history: dict[str, tuple[set[str], float]] = {}


@dataclass(frozen=True)
class DecodedImage:
    """An image that is decoded once and can be preprocessed for any number of networks.

    Attributes:
        size: Width and height of the original after orientation, even if decoded at a reduced size.
        is_high_depth: Whether the pixels depend on the `DepthScale`.
        notices: Messages about frames or bands of the file that were ignored.
    """

    size: tuple[int, int]
    is_high_depth: bool
    _oriented_image: Image.Image
    _profile: bytes | None
    notices: tuple[str, ...] = ()

    def preprocess(self, preprocessing: Preprocessing) -> Pixels:
        """Return the resized pixels [height, width, channels]."""
        # Applying the profile after the resize is faster.
        image = convert_to_srgb(preprocessing.resize(self._oriented_image), self._profile)
        if len(preprocessing.mean) == 1:
            return np.asarray(image.convert("L"))[..., None]
        return np.asarray(image)

    def to_pil_image(self) -> Image.Image:
        """Return the whole image in 8-bit sRGB, at the size at which it was decoded."""
        image = convert_to_srgb(self._oriented_image, self._profile)
        image.info = {}  # Orientation and profile are applied, and must not be applied again.
        return image


def decode_image(source: ImageLike, scale: DepthScale, min_side: int | None) -> DecodedImage:
    """Decode `source`, mapping high-bit-depth samples to 8 bits with `scale`.

    If `min_side` is set, a large JPEG is decoded at a reduced size, with both sides at least
    `min_side` pixels long.

    Raises:
        UnreadableImage: With the name of the file and the cause.
    """
    with read_raw_image(source, min_side, prefer_pillow=scale.sensor_bits) as raw_image:
        content = raw_image.content
        image = composite_alpha(
            reduce_depth(content, scale) if isinstance(content, Samples) else content
        )
        if raw_image.orientation in _TRANSPOSE_BY_ORIENTATION:
            image = image.transpose(_TRANSPOSE_BY_ORIENTATION[raw_image.orientation])
    for notice in raw_image.notices:
        log_decode_notice(get_source_name(source), notice)
    width, height = raw_image.size
    size = (
        (height, width) if raw_image.orientation in _AXIS_SWAPPING_ORIENTATIONS else (width, height)
    )
    return DecodedImage(
        size, isinstance(content, Samples), image, raw_image.profile, raw_image.notices
    )


def load_image(image: ImageLike, scale: DepthScale = _PER_IMAGE_SCALE) -> Image.Image:
    """Return an 8-bit RGB image with its EXIF orientation and colour profile applied.

    Args:
        image: A path, a file's bytes, a binary file object, a PIL image or an array.
        scale: Maps high-bit-depth samples to 8 bits. By default it is estimated per image.

    Raises:
        UnreadableImage: With the name of the file and the cause.
    """
    return decode_image(image, scale, None).to_pil_image()


def load_pixels(
    image: ImageLike, preprocessing: Preprocessing, scale: DepthScale = _PER_IMAGE_SCALE
) -> Pixels:
    """Return preprocessed pixels [size, size, channels]. Large JPEGs decode at a reduced size."""
    # Decode at twice the final size, so that the resize can still antialias.
    return decode_image(image, scale, 2 * preprocessing.size).preprocess(preprocessing)


def log_decode_notice(name: str, notice: str) -> None:
    """Log a warning about the image `name`, rate-limited to a few images per distinct `notice`."""
    with _notice_lock:
        now = time.monotonic()
        names, last_time = _notice_history.get(notice, (set(), now))
        if now - last_time > _NOTICE_RESET_SECONDS:
            names = set()
        _notice_history[notice] = names, now
        if name in names or len(names) > _MAX_NOTICE_COUNT:
            return
        names.add(name)
        suffix = (
            " Further warnings of this kind are suppressed."
            if len(names) > _MAX_NOTICE_COUNT
            else ""
        )
    logger.warning("%s: %s.%s", name, notice, suffix)


def reset_decode_notices() -> None:
    """Reset the rate limit of `log_decode_notice`."""
    with _notice_lock:
        _notice_history.clear()
