"""7-bit quantization of patch features, of which only the direction matters."""

from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from handful.core.arrays import PER_ROW, IndexArray, Tensor

# Patch features [patch_count, width].
type QuantizedPatches = NDArray[np.int8]

# Processors without VNNI add pairs of products in 16 bits, which 7 bits cannot overflow.
_MAX_LEVEL = 63


def round_to_levels(xp: ModuleType, vectors: Tensor) -> Tensor:
    """Scale each row to a largest magnitude of `_MAX_LEVEL`, and round it to whole numbers."""
    magnitudes = xp.amax(xp.abs(vectors), **PER_ROW).clip(min=1e-12)
    return xp.rint(vectors * (_MAX_LEVEL / magnitudes))


def quantize_patches(vectors: NDArray[np.floating]) -> QuantizedPatches:
    return round_to_levels(np, vectors).astype(np.int8)


def sample_rows(row_count: int, max_count: int) -> IndexArray:
    """Return at most `max_count` sorted indices. A stride would align with an image's columns."""
    return np.sort(np.random.RandomState(0).permutation(row_count)[:max_count])
