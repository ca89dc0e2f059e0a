"""Vectorised random draws in which item i depends only on the seed and on i."""

import zlib

import numpy as np
from numpy.typing import NDArray


def draw_uniforms(seed: int, stream_name: str, indices: range, count: int) -> NDArray[np.float64]:
    """Draw `count` values in [0, 1) for each of the consecutive `indices`: [len(indices), count].

    Streams with different `stream_name` values are independent.
    """
    stream = np.random.PCG64([seed, zlib.crc32(stream_name.encode())])
    stream.advance(indices.start * count)  # Each value advances the state by exactly one.
    return np.random.Generator(stream).random((len(indices), count))


def draw_distinct(
    random_values: NDArray[np.float64], population: int | NDArray[np.int64]
) -> NDArray[np.int32]:
    """Sample m integers from range(population) without replacement, from `random_values` [..., m].

    Draw j is a rank among the items that remain after the earlier draws, so the cost does not
    depend on `population`. Draws at indices of `population` and above are undefined.
    """
    count = random_values.shape[-1]
    remaining_counts = np.asarray(population)[..., None] - np.arange(count)
    draws = np.ascontiguousarray(
        np.moveaxis((random_values * remaining_counts).astype(np.int32), -1, 0)
    )
    for draw_index in range(count - 2, -1, -1):
        later_draws = draws[draw_index + 1 :]
        later_draws += later_draws >= draws[draw_index]
    return np.moveaxis(draws, 0, -1)
