"""Array types and small array operations.

A function that takes `xp` runs on numpy, on torch, or on the values of an ONNX graph when `xp` is
`handful.onnx.recorder`.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
# An array, or a value of an ONNX graph.
type Tensor = Any
type ViewTensors = Mapping[str, Tensor]

# The keywords of a reduction over the last axis that keeps the axis.
PER_ROW: dict[str, Any] = {"axis": -1, "keepdims": True}

_ROWS_PER_BATCH = 512


def softmax(logits: Tensor, xp: ModuleType = np) -> Tensor:
    weights = xp.exp(logits - xp.amax(logits, **PER_ROW))
    return weights / weights.sum(**PER_ROW)


def log_softmax(logits: Tensor, xp: ModuleType = np) -> Tensor:
    shifted = logits - xp.amax(logits, **PER_ROW)
    return shifted - xp.log(xp.exp(shifted).sum(**PER_ROW))


def compute_norms(xp: ModuleType, rows: Tensor) -> Tensor:
    """Return each row's L2 norm [..., 1], clipped so that it is a safe divisor."""
    return xp.linalg.norm(rows, **PER_ROW).clip(min=1e-12)


def l2_normalize(xp: ModuleType, rows: Tensor) -> Tensor:
    return rows / compute_norms(xp, rows)


def normalize_features(features: NDArray[Any], dtype: DTypeLike = float) -> FloatArray:
    """Flatten `features` to [n, D], cast them to `dtype` and L2-normalize each row."""
    return l2_normalize(np, features.reshape(len(features), -1).astype(dtype, copy=False))


def encode_one_hot(indices: IndexArray, class_count: int, dtype: DTypeLike = float) -> FloatArray:
    return (indices[:, None] == np.arange(class_count)).astype(dtype)


def rank_within_class(class_indices: IndexArray) -> IndexArray:
    """Return each row's zero-based position among the rows of its class."""
    order = class_indices.argsort(kind="stable")
    sizes = np.bincount(class_indices)
    starts = sizes.cumsum() - sizes
    ranks = np.empty_like(class_indices)
    ranks[order] = np.arange(len(class_indices)) - starts[class_indices[order]]
    return ranks


def split_by_group(groups: IndexArray) -> list[IndexArray]:
    """Return the row indices of group 0, of group 1, and so on."""
    return np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])


def sum_by_group(rows: NDArray[Any], groups: IndexArray) -> FloatArray:
    return np.stack([rows[members].sum(0) for members in split_by_group(groups)])


def compute_class_quota(class_sizes: IndexArray, max_total: int) -> int:
    """Return the largest per-class row limit, at least 1, that keeps the sum within `max_total`."""
    sizes = np.sort(class_sizes)
    smaller_totals = sizes.cumsum() - sizes
    remaining_class_counts = np.arange(len(sizes), 0, -1)
    return max(1, int(((max_total - smaller_totals) // remaining_class_counts).max()))


def sample_per_class(class_indices: IndexArray, max_count: int) -> BoolArray:
    """Return a mask of at most `max_count` evenly spaced rows of each class."""
    sizes = np.bincount(class_indices)[class_indices]
    return rank_within_class(class_indices) * max_count % sizes < max_count


def split_into_batches(row_count: int, batch_size: int) -> list[slice]:
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]


def apply_in_batches(
    xp: ModuleType,
    function: Callable[[ViewTensors], tuple[Tensor, ...]],
    views: ViewTensors,
    dtype: DTypeLike = float,
) -> tuple[Tensor, ...]:
    """Call a row-wise `function` on `views`; on numpy, in batches that are cast to `dtype`."""
    if xp is not np:
        return function(views)
    row_count = len(next(iter(views.values())))
    results = [
        function({name: view[batch].astype(dtype) for name, view in views.items()})
        for batch in split_into_batches(row_count, _ROWS_PER_BATCH)
    ]
    return tuple(np.concatenate(column) for column in zip(*results, strict=True))
