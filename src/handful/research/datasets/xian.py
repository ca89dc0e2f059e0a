"""Readers for the zero-shot benchmark files of Xian et al.: `att_splits.mat` and `res101.mat`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from numpy.typing import NDArray

from handful.data.tabular.attributes import AttributeTable
from handful.utils.errors import InputError

_INDEX_ARRAY_NAMES = ("trainval", "val", "test_seen", "test_unseen")


@dataclass(frozen=True)
class XianSplits:
    """The raw attribute table, and the zero-based image indices of four disjoint splits.

    The keys of `rows` are `train`, `val`, `test_seen` and `test_unseen`. The union of the first two
    is the file's `trainval`.
    """

    table: AttributeTable
    rows: dict[str, NDArray[np.int64]]


def read_xian_splits(path: Path) -> XianSplits:
    arrays = _read_mat_arrays(
        path, ["allclasses_names", "original_att", *(f"{name}_loc" for name in _INDEX_ARRAY_NAMES)]
    )
    names = tuple(str(np.ravel(name)[0]) for name in arrays["allclasses_names"].ravel())
    values = arrays["original_att"].T.astype(np.float32)
    if len(values) != len(names):
        raise InputError(f"{path} names {len(names)} classes but describes {len(values)}.")
    rows = {
        split_name: arrays[f"{split_name}_loc"].ravel().astype(np.int64) - 1
        for split_name in _INDEX_ARRAY_NAMES
    }
    # The files' `val_loc` includes images of `test_seen`, which must not leak into validation.
    trainval = rows.pop("trainval")
    rows["train"] = np.setdiff1d(trainval, rows["val"])
    rows["val"] = np.intersect1d(trainval, rows["val"])
    return XianSplits(AttributeTable(path, names, (), values), rows)


def read_xian_features(
    path: Path, splits: XianSplits
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Read the features [n, d], and each image's class index in the attribute table [n]."""
    arrays = _read_mat_arrays(path, ["features", "labels"])
    features = np.ascontiguousarray(arrays["features"].T, np.float32)
    labels = arrays["labels"].ravel().astype(np.int64) - 1
    rows = np.concatenate(list(splits.rows.values()))
    indices_in_range = len(features) == len(labels) > rows.max() and rows.min() >= 0
    if not (indices_in_range and 0 <= labels.min() <= labels.max() < len(splits.table.classes)):
        raise InputError(f"{path} and {splits.table.source} are not of the same data set.")
    return features, labels


def _read_mat_arrays(path: Path, names: list[str]) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            arrays = scipy.io.loadmat(stream, variable_names=names)
    except Exception as error:  # `loadmat` raises many exception types on corrupt files.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}.") from error
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{path} has no array named '{missing[0]}'.")
    return arrays
