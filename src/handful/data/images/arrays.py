"""Read images that are passed as arrays or tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.data.images.alpha import find_mask_opaque_value, scale_opacity
from handful.data.images.samples import (
    FIRST_BANDS_ONLY,
    MAX_BANDS,
    RawImage,
    Samples,
    convert_low_depth_samples,
)
from handful.data.images.sources import check_pixel_count

MAX_CHANNELS = 4


def convert_to_array(source: Any) -> NDArray[Any]:
    """Return `source` as an array, without copying if possible. Masked arrays keep their mask."""
    if hasattr(source, "detach"):  # Detect a torch tensor without importing torch.
        source = source.detach().cpu()
        source = source.float() if "bfloat" in str(source.dtype) else source
    if not hasattr(source, "__array__") or np.isscalar(source):
        raise ValueError(
            "expected a path, bytes, a binary file, a PIL image or an array, "
            f"got {type(source).__name__}"
        )
    return np.asanyarray(source)


def read_array(source: Any) -> RawImage:
    """Return the first three bands of an array image, with its alpha channel and no-data mask."""
    array = _move_channels_last(convert_to_array(source))
    height, width, channels = array.shape
    check_pixel_count(width, height)
    values = np.asarray(array)
    no_data = np.asarray(np.ma.getmaskarray(array).any(axis=2)) if np.ma.is_masked(array) else None
    alpha = _extract_alpha(values[..., -1]) if channels == MAX_CHANNELS else None
    notices = (FIRST_BANDS_ONLY,) if channels == MAX_CHANNELS and alpha is None else ()
    samples = Samples(values[..., :MAX_BANDS], alpha, no_data, is_colour=channels >= MAX_BANDS)
    return RawImage(convert_low_depth_samples(samples), (width, height), notices=notices)


def _move_channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` with the shape [height, width, channels]."""
    if array.dtype.kind not in "buif":
        raise ValueError(f"expected an array of numbers, got one of {array.dtype}")
    shape = list(array.shape)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3 and 0 < array.shape[2] <= MAX_CHANNELS:
        return array
    if array.ndim == 3 and 0 < array.shape[0] <= MAX_CHANNELS:
        return array.transpose(1, 2, 0)
    hints = {
        1: " If it holds a file's content, pass it as bytes",
        3: " Select up to three bands, or pass each frame separately",
        4: " If it is a batch, pass each image separately",
    }
    raise ValueError(
        "expected pixels [height, width], with up to 4 channels first or last, "
        f"got the shape {shape}.{hints.get(array.ndim, '')}".rstrip(".")
    )


def _extract_alpha(plane: NDArray[Any]) -> NDArray[np.uint8] | None:
    """Return `plane` as 8-bit alpha, or None if it is a data band such as infrared.

    A high-bit-depth plane is alpha only if most of its pixels are fully transparent or opaque.
    """
    if plane.dtype == np.uint8:
        return plane
    opaque_value = find_mask_opaque_value(plane)
    return scale_opacity(plane, opaque_value) if opaque_value else None
