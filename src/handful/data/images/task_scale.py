"""Estimate one `DepthScale` for all high-bit-depth images of a task from its examples."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from handful.data.images.depth import DepthScale, compute_image_range, find_nominal_white
from handful.data.images.intensity import IntensityStatistics, Range, merge_ranges
from handful.data.images.reading import is_high_depth, read_raw_image
from handful.data.images.samples import Samples
from handful.data.images.sources import ImageLike, get_source_name, is_encoded, open_image_file
from handful.utils.errors import UnreadableImage

# Measurement stops at _MAX_IMAGES, or at _MAX_SAMPLES once _MIN_IMAGES are measured.
_MAX_IMAGES = 256
_MIN_IMAGES = 12
_MAX_SAMPLES = 10**8
# New images may exceed the examples' range by this fraction of it without being clipped.
_HEADROOM = 0.2
# A maximum close to one of these values is assumed to be the white point.
_COMMON_WHITE_POINTS = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1)
# An example is an outlier if it exceeds the others' range by this multiple of its width.
_OUTLIER_FACTOR = 3
# A band that spans less than this fraction of the common range gets a separate range, with a
# limited gain.
_LOW_CONTRAST_FRACTION = 1 / 8
_MAX_GAIN = 16


@dataclass(frozen=True)
class _ImageRanges:
    bands: list[Range]
    is_float: bool
    is_colour: bool


def fit_depth_scale(images: Sequence[ImageLike]) -> DepthScale:
    """Return the scale for `images`, independent of their order. Unreadable images are skipped.

    Only the header of an 8-bit file is read. Of many high-bit-depth images, a deterministic sample
    is decoded.
    """
    high_depth_images = []
    low_depth_count = 0
    for image in images:
        with suppress(UnreadableImage):
            if is_high_depth(image):
                high_depth_images.append(image)
            else:
                low_depth_count += 1
    measurements = _measure_images(high_depth_images)
    match_8_bit = 3 * low_depth_count >= len(high_depth_images)
    integers = [example for example in measurements if not example.is_float]
    floats = [example for example in measurements if example.is_float]
    if integers and floats and _have_same_unit(integers, floats):
        ranges = _fit_ranges(measurements, False, match_8_bit)
        return DepthScale(ranges, ranges)
    return DepthScale(
        _fit_ranges(integers, False, match_8_bit), _fit_ranges(floats, True, match_8_bit)
    )


def _measure_images(images: list[ImageLike]) -> list[_ImageRanges]:
    if len(images) > _MIN_IMAGES:
        images = sorted(images, key=_compute_sampling_key)
    measurements: list[_ImageRanges] = []
    sample_count = 0
    for image in images:
        with suppress(UnreadableImage), read_raw_image(image) as raw_image:
            samples = raw_image.content
            if (
                isinstance(samples, Samples)
                and not (statistics := IntensityStatistics(samples)).is_empty
            ):
                measurements.append(
                    _ImageRanges(
                        statistics.compute_signal_ranges(), samples.is_float, samples.is_colour
                    )
                )
                sample_count += samples.values.size
        if len(measurements) >= (_MIN_IMAGES if sample_count > _MAX_SAMPLES else _MAX_IMAGES):
            break
    return measurements


def _compute_sampling_key(image: ImageLike) -> tuple[int, str]:
    """Return a content-based sort key, so that sampling ignores input order and directories."""
    checksum = 0
    with suppress(UnreadableImage):
        if is_encoded(image):
            with open_image_file(image) as stream:
                size = stream.seek(0, os.SEEK_END)
                for quarter in (1, 2, 3):
                    stream.seek(size * quarter // 4)
                    checksum = zlib.crc32(stream.read(4096), checksum)
        else:
            with read_raw_image(image) as raw_image:
                if isinstance(raw_image.content, Samples):
                    checksum = zlib.crc32(np.ascontiguousarray(raw_image.content.values).data)
    return checksum, get_source_name(image)


def _have_same_unit(integers: list[_ImageRanges], floats: list[_ImageRanges]) -> bool:
    """Return whether the float images hold the same counts as the integer images."""
    low, high = _merge_example_ranges(integers)
    float_low, float_high = _merge_example_ranges(floats)
    overlap = low <= float_high and float_low <= high
    return overlap and high / 8 <= float_high <= high * 8


def _fit_ranges(
    examples: list[_ImageRanges], is_float: bool, match_8_bit: bool
) -> tuple[Range, ...]:
    """Return one range for all bands, or one per band if a non-colour band has low contrast."""
    if not examples:
        return ()
    signal_range = _merge_example_ranges(examples)
    common_range = _add_headroom(signal_range, is_float)
    if (
        match_8_bit
        and find_nominal_white(signal_range, is_float)
        and compute_image_range(signal_range, is_float) != signal_range
    ):
        common_range = compute_image_range(signal_range, is_float)
    band_counts = {len(example.bands) for example in examples}
    if len(band_counts) > 1 or band_counts == {1} or any(example.is_colour for example in examples):
        return (common_range,)
    span = common_range[1] - common_range[0]
    ranges = []
    for band in zip(*(example.bands for example in examples), strict=True):
        low, high = _merge_without_outliers(list(band))
        if high - low < _LOW_CONTRAST_FRACTION * span:
            ranges.append(_pad_range((low, max(high, low + span / _MAX_GAIN))))
        else:
            ranges.append(common_range)
    return tuple(ranges) if len(set(ranges)) > 1 else (ranges[0],)


def _merge_example_ranges(examples: list[_ImageRanges]) -> Range:
    return _merge_without_outliers([merge_ranges(example.bands) for example in examples])


def _merge_without_outliers(ranges: list[Range]) -> Range:
    """Merge `ranges`, excluding blank frames and outliers, which would reduce the contrast."""
    ranges = [(low, high) for low, high in ranges if high != 0 or low != 0] or ranges
    lows, highs = np.sort(np.array(ranges), axis=0).T
    trim_count = len(ranges) // 10
    tolerance = _OUTLIER_FACTOR * (highs[-1 - trim_count] - lows[trim_count])
    return (
        float(lows[lows >= lows[trim_count] - tolerance][0]),
        float(highs[highs <= highs[-1 - trim_count] + tolerance][-1]),
    )


def _add_headroom(signal_range: Range, is_float: bool) -> Range:
    """Return the nominal range if it is well used and unlikely to clip, else a padded range."""
    low, high = signal_range
    if low == high:
        return compute_image_range(signal_range, is_float)
    white = find_nominal_white(signal_range, is_float)
    if white and high - low > white / 3:
        is_saturated = high >= 0.99 * white
        has_headroom = high * (1 + _HEADROOM) <= white
        if is_saturated or has_headroom or white in _COMMON_WHITE_POINTS:
            return 0.0, white
    return _pad_range(signal_range)


def _pad_range(signal_range: Range) -> Range:
    low, high = signal_range
    headroom = _HEADROOM * (high - low)
    if 0 <= low <= headroom:
        return 0.0, high + headroom
    return low - headroom / 2, high + headroom / 2
