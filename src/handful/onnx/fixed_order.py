"""Float32 reductions with a fixed summation order, for computing a graph's constants.

int8 quantization amplifies a difference in the last bit of a constant: one activation rounds
differently, and within two blocks all quantization errors are decorrelated. That changes about one
label in fifty on a hard task, so a saved model needs bit-identical constants with any BLAS.
The orders are those of torch on an AMD x86-64 processor, which the oldest saved models depend on.
"""

from typing import Any

import numpy as np

from handful.onnx.layers import Float32Array

_CASCADE_GROUP_SIZE = 16
_SIMD_LANE_COUNT = 8
_UNROLL_FACTOR = 4


def multiply_matrix_vector(matrix: Float32Array, vector: Float32Array) -> Float32Array:
    """Return `matrix @ vector`, using four accumulators; the first takes the first four terms."""
    terms = np.ascontiguousarray((matrix * vector).T).reshape(-1, 4, len(matrix))
    terms[0, 0] = terms[0].sum(0)
    terms[0, 1:] = 0
    sums = terms.sum(0)
    return (sums[0] + sums[2]) + (sums[1] + sums[3])


def average_rows(matrix: Float32Array) -> Float32Array:
    return _sum_rows(matrix) / np.float32(len(matrix))


def average_vector(vector: Float32Array) -> np.float32:
    partial_sums = _sum_rows(_group_rows(vector, _UNROLL_FACTOR * _SIMD_LANE_COUNT))
    lane_sums = partial_sums.reshape(_UNROLL_FACTOR, _SIMD_LANE_COUNT).sum(0)
    return lane_sums.cumsum()[-1] / np.float32(len(vector))


def _sum_rows(rows: Float32Array) -> Float32Array:
    """Sum along the first axis by cascade summation."""
    while len(rows) > 1:
        rows = _group_rows(rows, _CASCADE_GROUP_SIZE).sum(1)
    return rows[0]


def _group_rows(rows: Float32Array, group_size: int) -> Float32Array:
    """Reshape to [groups, group_size, ...], padding the last group with zeros."""
    if padding := -len(rows) % group_size:
        rows = np.concatenate([rows, np.zeros((padding, *rows.shape[1:]), np.float32)])
    return rows.reshape(-1, group_size, *rows.shape[1:])


def resample_bicubic(rows: Float32Array, row_count: int) -> Float32Array:
    """Resample the first axis to `row_count`, with the antialiasing filter of torch and Pillow."""
    step = np.float32(len(rows) / row_count)
    filter_scale = max(step, np.float32(1))
    resampled = []
    for index in range(row_count):
        center = step * np.float32(index + 0.5)
        start = max(int(center - 2 * filter_scale + 0.5), 0)
        stop = min(int(center + 2 * filter_scale + 0.5), len(rows))
        offsets = np.arange(start, stop, dtype=np.float32) - center + 0.5
        weights = _evaluate_cubic_kernel(np.abs(offsets * (1 / filter_scale)))
        resampled.append(_sum_weighted_rows(weights / weights.cumsum()[-1], rows[start:stop]))
    return np.stack(resampled)


def _evaluate_cubic_kernel(x: Float32Array) -> Float32Array:
    """Evaluate the Keys cubic convolution kernel with a = -0.5."""
    inner = _multiply_add(_multiply_add(1.5, x, -2.5) * x, x, 1)
    outer = _multiply_add(_multiply_add(_multiply_add(-0.5, x, 2.5), x, -4), x, 2)
    return np.select([x < 1, x < 2], [inner, outer], np.float32(0))


def _sum_weighted_rows(weights: Float32Array, rows: Float32Array) -> Float32Array:
    """Return `weights @ rows`. Only the remainder of the unrolled loop uses fused multiply-add."""
    total = weights[0] * rows[0]
    remainder_start = len(rows) - (len(rows) - 1) % _UNROLL_FACTOR
    for index in range(1, len(rows)):
        if index < remainder_start:
            total = total + weights[index] * rows[index]
        else:
            total = _multiply_add(weights[index], rows[index], total)
    return total


def _multiply_add(a: Any, b: Any, c: Any) -> Float32Array:
    """Return `a * b + c` with a single rounding, as a fused multiply-add does."""
    return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32)
