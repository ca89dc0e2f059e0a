"""The black and white points that map a task's high-bit-depth images to 8 bits."""

from dataclasses import dataclass

from handful.data.images.intensity import IntensityStatistics, Range, merge_ranges
from handful.data.images.samples import Samples

SENSOR_BITS = (8, 10, 12, 14, 16)
_16_BIT_WHITE = 2**16 - 1

# Resampling and noise push samples beyond their nominal range by up to this fraction.
_OVERSHOOT = 0.05
# An image that spans a smaller fraction of a range would keep too few grey levels.
_MIN_RANGE_FRACTION = 1 / 16
# A range is widened if it would clip more than this fraction of an image at one end.
_MAX_CLIPPED_FRACTION = 0.25


@dataclass(frozen=True)
class DepthScale:
    """The mapping of high-bit-depth samples to 8 bits; estimated per image if no field is set.

    The field names are stored in models and runs.

    Attributes:
        integers: The black and white points of integer images: one pair for all bands, or one pair
            per band.
        floats: The same for floating-point images.
        sensor_bits: Scale each image by the smallest sensor bit depth that holds its maximum.
            Models and runs that were saved without a scale were fitted this way.
    """

    integers: tuple[tuple[float, float], ...] = ()
    floats: tuple[tuple[float, float], ...] = ()
    sensor_bits: bool = False

    def __post_init__(self) -> None:
        # Convert JSON lists to tuples, so that equal scales have equal hashes and representations.
        for field in ("integers", "floats"):
            ranges = tuple((float(black), float(white)) for black, white in getattr(self, field))
            if not all(black < white for black, white in ranges):
                raise ValueError(
                    f"{field}: each black point must be below its white point: {ranges}"
                )
            object.__setattr__(self, field, ranges)

    @property
    def is_fitted(self) -> bool:
        """False until a high-bit-depth example has determined the scale."""
        return bool(self.integers or self.floats or self.sensor_bits)

    def compute_band_ranges(self, samples: Samples) -> list[Range]:
        """Return the black and white points for each band of `samples`."""
        statistics = IntensityStatistics(samples)
        band_count = samples.values.shape[2]
        if statistics.is_empty:
            return [(0.0, 1.0)] * band_count
        ranges = list(self.floats if samples.is_float else self.integers)
        ranges = ranges or self._infer_ranges(
            merge_ranges(statistics.compute_signal_ranges()), samples.is_float
        )
        trimmed_ranges = statistics.compute_trimmed_ranges(_MAX_CLIPPED_FRACTION)
        if len(ranges) == band_count > 1:
            if all(map(_contains_range, ranges, trimmed_ranges)):
                return ranges
            return list(
                map(_widen_range, ranges, trimmed_ranges, statistics.compute_signal_ranges())
            )
        common_range = merge_ranges(ranges)
        if not _contains_range(common_range, merge_ranges(trimmed_ranges)):
            common_range = _widen_range(
                common_range,
                merge_ranges(trimmed_ranges),
                merge_ranges(statistics.compute_signal_ranges()),
            )
        return [common_range] * band_count

    def _infer_ranges(self, signal_range: Range, is_float: bool) -> list[Range]:
        """Return ranges for a sample type that no example had, from the other type if possible.

        Programs convert integers to floats either unchanged or divided by 65,535.
        """
        other_ranges = self.integers if is_float else self.floats
        if not other_ranges:
            return [compute_image_range(signal_range, is_float)]
        for factor in (1, 1 / _16_BIT_WHITE if is_float else _16_BIT_WHITE):
            ranges = [(black * factor, white * factor) for black, white in other_ranges]
            black, white = merge_ranges(ranges)
            if _MIN_RANGE_FRACTION < (signal_range[1] - black) / (white - black) <= 1 + _OVERSHOOT:
                return ranges
        return [compute_image_range(signal_range, is_float)]


SENSOR_BITS_SCALE = DepthScale(sensor_bits=True)


def find_nominal_white(signal_range: Range, is_float: bool) -> float | None:
    """Return 1 for normalised floats, or else the maximum of the smallest sufficient bit depth.

    Return None if no nominal range contains `signal_range`.
    """
    low, high = signal_range
    white_points = [2.0**bits - 1 for bits in SENSOR_BITS]
    if is_float:
        white_points.insert(0, 1.0)
    white = next((white for white in white_points if high <= white * (1 + _OVERSHOOT)), None)
    return white if white and low >= -_OVERSHOOT * white else None


def compute_image_range(signal_range: Range, is_float: bool) -> Range:
    """Return the nominal range, which matches an 8-bit copy, unless its contrast is too low."""
    low, high = signal_range
    if white := find_nominal_white(signal_range, is_float):
        # Floats slightly above 1 are measurements, not dark 8-bit levels.
        is_plausible = white == 1 or high > white / 4
        if low == high or (is_plausible and high - low >= _MIN_RANGE_FRACTION * white):
            return 0.0, white
    return (low, high) if low < high else (low - abs(low), high + abs(high))


def _contains_range(scale: Range, trimmed_range: Range) -> bool:
    return scale[0] <= trimmed_range[0] and trimmed_range[1] <= scale[1]


def _widen_range(scale: Range, trimmed_range: Range, signal_range: Range) -> Range:
    """Extend `scale` to `signal_range` at each end that `trimmed_range` exceeds.

    An image far outside the examples' range then keeps its detail and its extreme brightness.
    """
    return (
        signal_range[0] if trimmed_range[0] < scale[0] else scale[0],
        signal_range[1] if trimmed_range[1] > scale[1] else scale[1],
    )
