"""Convert high-bit-depth samples to 8 bits, and fill in defective and missing pixels.

Hot pixels, dead pixels and gaps are filled because a network would treat them as image features.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from handful.data.images.depth import SENSOR_BITS, DepthScale
from handful.data.images.intensity import Range
from handful.data.images.samples import Samples, build_pil_image

_PIXELS_PER_CHUNK = 2**18

type Mask = NDArray[np.bool_]
type _Coordinates = tuple[NDArray[np.intp], NDArray[np.intp]]
# A defective pixel is outside the range by at least this fraction of the range's width.
_OUTLIER_MARGIN = 0.25
# Up to this fraction of the pixels can be defective, or be interpolated individually.
_MAX_SPARSE_FRACTION = 0.1
# Unlike in noise, pixels at this lag differ by at least this factor more than adjacent pixels.
_LAG = 4
_MIN_LAG_RATIO = 1.15


def reduce_depth(samples: Samples, scale: DepthScale) -> Image.Image:
    """Return an 8-bit image that depends only on `samples` and `scale`."""
    levels = (
        _scale_by_sensor_bits(samples) if scale.sensor_bits else _scale_by_ranges(samples, scale)
    )
    return build_pil_image(255 - levels if samples.inverted else levels, samples.alpha)


def _scale_by_ranges(samples: Samples, scale: DepthScale) -> NDArray[np.uint8]:
    values = samples.values
    ranges = scale.compute_band_ranges(samples)
    levels = np.empty(values.shape, np.uint8)
    for band, (black, white) in enumerate(ranges):
        _rescale_band(values[..., band], black, white, levels[..., band])
    if (missing := samples.compute_missing_mask()) is not None:
        _fill_masked_pixels(levels, missing)
    if (defective := _find_defective_pixels(values, ranges, levels)) is not None:
        _fill_masked_pixels(levels, defective)
    return levels


def _rescale_band(
    band: NDArray[Any], black: float, white: float, levels: NDArray[np.uint8]
) -> None:
    """Map [`black`, `white`] to [0, 255] into `levels`, in chunks of rows to limit float memory."""
    rows_per_chunk = max(1, _PIXELS_PER_CHUNK // band.shape[1])
    for start in range(0, len(band), rows_per_chunk):
        chunk = band[start : start + rows_per_chunk].astype(np.result_type(band.dtype, np.float32))
        with np.errstate(over="ignore", invalid="ignore"):  # NaN is filled in afterwards.
            chunk -= black
            chunk *= 255 / (white - black)
            levels[start : start + rows_per_chunk] = chunk.round(out=chunk).clip(0, 255, out=chunk)


def _scale_by_sensor_bits(samples: Samples) -> NDArray[np.uint8]:
    """Scale by the smallest sufficient bit depth. Saved models and runs need this exact mapping."""
    values = samples.values
    if samples.is_float:
        values = np.nan_to_num(values, posinf=0, neginf=0)
    black, white = _compute_sensor_range(
        values if samples.alpha is None else values[samples.alpha > 0]
    )
    levels = np.empty(values.shape, np.uint8)
    _rescale_band(values.astype(np.float32), black, white, levels)
    return levels


def _compute_sensor_range(values: NDArray[Any]) -> Range:
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if low < 0 or high >= 2 ** SENSOR_BITS[-1]:
        return low, high
    if values.dtype.kind == "f" and high <= 1:
        return 0, 1
    return 0, next(2**bits - 1 for bits in SENSOR_BITS if high < 2**bits)


def _find_defective_pixels(
    values: NDArray[Any], ranges: list[Range], levels: NDArray[np.uint8]
) -> Mask | None:
    """Return a mask of isolated pixels or pairs far outside `ranges`, or None.

    `levels` is `values` in 8 bits. If the background is pure noise, as in fluorescence microscopy,
    such pixels are the signal, and only those at the maximum of the dtype count as defective.
    """
    outliers = np.zeros(values.shape[:2], bool)
    for band, (black, white) in zip(values.transpose(2, 0, 1), ranges, strict=True):
        margin = _OUTLIER_MARGIN * (white - black)
        with np.errstate(over="ignore"):
            outliers |= (band > white + margin) | (band < black - margin)
    if not 0 < np.count_nonzero(outliers) <= _MAX_SPARSE_FRACTION * outliers.size:
        return None
    rows, columns = np.nonzero(outliers)
    is_defective = (
        sum(
            outliers[neighbours] & in_bounds
            for neighbours, in_bounds in _iter_neighbours((rows, columns), outliers.shape)
        )
        <= 1
    )
    if _is_noise(levels):
        dtype_max = np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        is_defective &= (values[rows, columns] == dtype_max).any(axis=1)
    outliers[rows, columns] = is_defective
    return outliers


def _fill_masked_pixels(levels: NDArray[np.uint8], mask: Mask) -> None:
    """Set the pixels under `mask` to the mean of their valid neighbours, or else the image mean."""
    valid = ~mask
    step = 1 + min(mask.shape) // 256
    sample = levels[::step, ::step][valid[::step, ::step]]
    levels[mask] = sample.mean(axis=0).round() if len(sample) else 0
    if mask.mean() > _MAX_SPARSE_FRACTION:
        return
    rows, columns = np.nonzero(mask)
    sums = np.zeros((len(rows), levels.shape[2]), np.uint16)
    counts = np.zeros((len(rows), 1), np.uint16)
    for neighbours, in_bounds in _iter_neighbours((rows, columns), mask.shape):
        is_valid = (valid[neighbours] & in_bounds)[:, None]
        sums += levels[neighbours] * is_valid
        counts += is_valid
    has_neighbours = counts[:, 0] > 0
    levels[rows[has_neighbours], columns[has_neighbours]] = (
        sums[has_neighbours] / counts[has_neighbours]
    ).round()


def _iter_neighbours(
    coordinates: _Coordinates, shape: tuple[int, ...]
) -> Iterator[tuple[_Coordinates, Mask]]:
    """Yield the neighbour coordinates and an in-bounds mask for each of the eight directions."""
    for row_offset in (-1, 0, 1):
        for column_offset in (-1, 0, 1) if row_offset else (-1, 1):
            rows, columns = coordinates[0] + row_offset, coordinates[1] + column_offset
            neighbours = rows.clip(0, shape[0] - 1), columns.clip(0, shape[1] - 1)
            yield neighbours, (neighbours[0] == rows) & (neighbours[1] == columns)


def _is_noise(levels: NDArray[np.uint8]) -> bool:
    """Return whether `levels` has no spatial correlation along its rows."""
    rows = levels[:: 1 + len(levels) // 64].astype(np.int16)
    if rows.shape[1] <= _LAG:
        return True
    adjacent_difference, lagged_difference = (
        np.abs(rows[:, lag:] - rows[:, :-lag]).mean() for lag in (1, _LAG)
    )
    return bool(lagged_difference <= _MIN_LAG_RATIO * adjacent_difference)
