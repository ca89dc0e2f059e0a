"""Distinguish an alpha channel from a data band, such as near infrared."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.data.images.depth import SENSOR_BITS

_OPAQUE_VALUES = (1, *(2**bits - 1 for bits in SENSOR_BITS))
_MIN_MASK_FRACTION = 0.5
# An 8-bit band is a measurement only if fewer of its pixels than this are 0 or 255.
_MAX_8_BIT_EXTREME_FRACTION = 0.1
_MIN_SMOOTH_FRACTION = 0.9
_SAMPLED_ROW_COUNT = 64


def find_mask_opaque_value(plane: NDArray[Any]) -> float | None:
    """Return the fully opaque value if most of `plane` is 0 or that value; otherwise None."""
    peak = plane.max()
    is_mask = (
        float(peak) in _OPAQUE_VALUES
        and _compute_extreme_fraction(plane, peak) >= _MIN_MASK_FRACTION
    )
    return float(peak) if is_mask else None


def find_tagged_opaque_value(plane: NDArray[Any], full_scale: float) -> float | None:
    """Return the fully opaque value of a band that is tagged as alpha, or None if it is data.

    TIFF writers tag the fourth band as alpha by default. `full_scale` is the opaque value that
    the sample type implies.
    """
    if plane.dtype in (np.uint8, np.bool_):
        has_extremes = _compute_extreme_fraction(plane, full_scale) >= _MAX_8_BIT_EXTREME_FRACTION
        return full_scale if has_extremes or _is_smooth(plane, full_scale) else None
    if opaque_value := find_mask_opaque_value(plane):
        return opaque_value
    peak = float(plane.max())
    is_uniform = peak == plane.min() and full_scale / 4 <= peak <= full_scale
    is_gradient = peak == full_scale and _is_smooth(plane, full_scale)
    return full_scale if is_uniform or is_gradient else None


def scale_opacity(plane: NDArray[Any], opaque_value: float) -> NDArray[np.uint8]:
    """Return `plane` as 8-bit alpha, with `opaque_value` mapped to 255."""
    if plane.dtype == np.uint8:
        return plane
    levels = np.nan_to_num(plane * np.float32(255 / opaque_value))
    return np.rint(levels.clip(0, 255)).astype(np.uint8)


def _compute_extreme_fraction(plane: NDArray[Any], opaque_value: float) -> float:
    return float(((plane == 0) | (plane == opaque_value)).mean())


def _is_smooth(plane: NDArray[Any], full_scale: float) -> bool:
    """Return whether `plane` lacks the texture of a measurement, as a drawn gradient does."""
    rows = plane[:: 1 + len(plane) // _SAMPLED_ROW_COUNT].astype(np.float32)
    is_flat = np.abs(np.diff(rows, n=2, axis=1)) <= full_scale / 255
    return bool(is_flat.size == 0 or is_flat.mean() >= _MIN_SMOOTH_FRACTION)
