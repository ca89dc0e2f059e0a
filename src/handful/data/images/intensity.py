"""Intensity ranges of a high-bit-depth image, robust to sensor defects and no-data values."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.data.images.samples import Samples

type Range = tuple[float, float]

_SAMPLED_PIXELS = 2**16
# This fraction of the pixels at each end is trimmed, unless it forms spots.
_TAIL_FRACTION = 0.02
# This many 2 x 2 blocks at each end are discarded as possible clusters of defective pixels.
_MAX_DEFECTIVE_BLOCKS = 8
# A value is a sentinel if its distance from the other values exceeds this multiple of their range.
_SENTINEL_GAP_FACTOR = 4
_MIN_FLOAT_SENTINEL = 1e30


class IntensityStatistics:
    """Robust per-band intensity statistics of one image.

    A percentile alone would discard sparse spots on a dark background along with hot pixels. They
    differ in shape: a spot fills 2 x 2 blocks, and a hot pixel or column does not.
    """

    def __init__(self, samples: Samples) -> None:
        self._values = samples.values
        self._ignored = samples.compute_missing_mask()
        if samples.alpha is not None and (transparent := samples.alpha == 0).any():
            self._ignored = transparent if self._ignored is None else self._ignored | transparent
        step = max(1, int((self._values[..., 0].size / _SAMPLED_PIXELS) ** 0.5))
        pixels = self._values[::step, ::step]
        if self._ignored is not None:
            pixels = pixels[~self._ignored[::step, ::step]]
        bands = pixels.reshape(-1, self._values.shape[2]).T
        self._sorted_bands = [np.sort(band).astype(np.float64) for band in bands]
        self._sentinels = [_find_sentinels(band, self._values.dtype) for band in self._sorted_bands]
        self._sorted_bands = [
            band[~np.isin(band, sentinels)] if sentinels else band
            for band, sentinels in zip(self._sorted_bands, self._sentinels, strict=True)
        ]

    @property
    def is_empty(self) -> bool:
        return not all(len(band) for band in self._sorted_bands)

    def compute_trimmed_ranges(self, tail_fraction: float) -> list[Range]:
        """Return each band's range after trimming `tail_fraction` of the pixels at both ends."""
        trim_counts = [int(tail_fraction * len(band)) for band in self._sorted_bands]
        return [
            (float(band[trim_count]), float(band[-1 - trim_count]))
            for band, trim_count in zip(self._sorted_bands, trim_counts, strict=True)
        ]

    def compute_signal_ranges(self) -> list[Range]:
        """Return each band's trimmed range, extended to include its spots."""
        return [
            merge_ranges([trimmed_range, *self._compute_spot_ranges(band_index)])
            for band_index, trimmed_range in enumerate(self.compute_trimmed_ranges(_TAIL_FRACTION))
        ]

    def _compute_spot_ranges(self, band_index: int) -> list[Range]:
        """Return the range of values that fill a 2 x 2 block, or [] if no block is valid."""
        band = self._values[..., band_index]
        block_minima = reduce(np.minimum, _split_block_corners(band))
        block_maxima = reduce(np.maximum, _split_block_corners(band))
        valid = np.ones(block_minima.shape, bool)
        if self._ignored is not None:
            valid &= ~reduce(np.logical_or, _split_block_corners(self._ignored))
        for sentinel in self._sentinels[band_index]:
            valid &= (block_minima != sentinel) & (block_maxima != sentinel)
        block_minima, block_maxima = block_minima[valid], block_maxima[valid]
        if not len(block_minima):
            return []
        skip_count = min(_MAX_DEFECTIVE_BLOCKS, len(block_minima) // 250)
        block_maxima.partition(skip_count)
        block_minima.partition(-1 - skip_count)
        return [(float(block_maxima[skip_count]), float(block_minima[-1 - skip_count]))]


def merge_ranges(ranges: list[Range]) -> Range:
    """Return the smallest range that contains all `ranges`."""
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _split_block_corners(plane: NDArray[Any]) -> list[NDArray[Any]]:
    """Return four views of `plane`, one for each position in its 2 x 2 blocks."""
    height, width = (side - side % 2 for side in plane.shape)
    return [plane[row:height:2, column:width:2] for row in (0, 1) for column in (0, 1)]


def _find_sentinels(sorted_values: NDArray[np.float64], dtype: np.dtype[Any]) -> list[float]:
    """Return undeclared no-data or overflow values, such as -9999, a border of 0, or 65,535."""
    if not len(sorted_values):
        return []
    lowest = sorted_values[0]
    highest = sorted_values[-1] if dtype.kind == "f" else float(np.iinfo(dtype).max)
    candidates = [lowest] if lowest <= 0 else []
    if dtype.kind != "f" or highest > _MIN_FLOAT_SENTINEL:
        candidates.append(highest)
    other_values = sorted_values[~np.isin(sorted_values, candidates)]
    if not len(other_values):
        return []
    trim_count = int(_TAIL_FRACTION * len(other_values))
    low, high = other_values[trim_count], other_values[-1 - trim_count]
    if low == high:
        return []  # A mask or drawing, in which every value is data.
    gap = _SENTINEL_GAP_FACTOR * (high - low)
    # Zero is the background, not a sentinel, if the other pixels are sparse.
    is_background = lowest == 0 and len(other_values) < len(sorted_values) / 4
    return [
        float(value)
        for value in candidates
        if value > high + gap or (value < low - gap and not is_background)
    ]
