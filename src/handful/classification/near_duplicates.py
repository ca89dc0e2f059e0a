"""Groups near-duplicate examples, such as the frames of a burst or crops of one photo.

Distances are cosine distances. The threshold depends on the task: different blood cells are closer
to each other than two frames of one walking animal. It is therefore relative to the typical
within-class distance.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from handful.core.arrays import (
    FloatArray,
    IndexArray,
    compute_class_quota,
    normalize_features,
    sample_per_class,
    split_by_group,
    split_into_batches,
)
from handful.encoders.features import Features

# Two examples are near-duplicates below these fractions of the within-class distance: any two, and
# two files that a camera numbered consecutively. Chosen with benchmarks/calibration.py.
_DUPLICATE_FRACTION = 0.3
_CONSECUTIVE_DUPLICATE_FRACTION = 1.0
# A class may be a single burst, so its within-class distance is at least this fraction of its
# distance to the other classes.
_MIN_BETWEEN_CLASS_FRACTION = 0.4
_WITHIN_CLASS_QUANTILE = 0.75
_DISTANCE_SAMPLE_SIZE = 64
_MAX_FRAME_GAP = 2
_MIN_FRAME_DIGITS = 4
_BATCH_SIZE = 1024
_MIN_DUPLICATE_RATE_FOR_BURSTS = 0.1
_MAX_BURST_LENGTH = 12


def group_near_duplicates(
    features: Features, class_indices: IndexArray, paths: Sequence[str] | None
) -> IndexArray:
    """Return a group number for each example, which near-duplicates within a class share.

    Args:
        paths: None for the rows of a feature matrix, whose classes may be arbitrarily compact.
    """
    vectors = normalize_features(features, np.float32)
    groups = np.arange(len(class_indices))
    class_rows = split_by_group(class_indices)
    within = np.array([_compute_within_class_distance(vectors[rows]) for rows in class_rows])
    between = _compute_between_class_distances(vectors, class_indices)
    # Beside one atypical example, the rest of a small class would otherwise count as duplicates.
    within = np.fmin(within, between)
    is_compact = np.zeros(len(class_rows), bool)
    if paths is not None:
        min_distances = _MIN_BETWEEN_CLASS_FRACTION * between
        is_compact = within < min_distances
        within = np.fmax(within, min_distances)
    for rows, distance in zip(class_rows, within, strict=True):
        for batch in split_into_batches(len(rows), _BATCH_SIZE):
            is_near = vectors[rows[batch]] @ vectors[rows].T > 1 - _DUPLICATE_FRACTION * distance
            for index in np.flatnonzero(is_near.sum(1) > 1):
                _merge_groups(groups, rows, rows[is_near[index]])
    for first, second in _find_consecutive_frames(paths or [], class_indices):
        class_index = class_indices[first]
        max_distance = _CONSECUTIVE_DUPLICATE_FRACTION * within[class_index]
        if 1 - vectors[first] @ vectors[second] < max_distance:
            _merge_groups(groups, class_rows[class_index], np.array([first, second]))
    # The frames of a burst can differ by more than the threshold. If near-duplicates are common
    # and most classes are compact, each small, compact class is therefore treated as one burst.
    duplicate_rate = 1 - len(np.unique(groups)) / len(groups)
    if duplicate_rate >= _MIN_DUPLICATE_RATE_FOR_BURSTS and is_compact.mean() > 0.5:
        is_small = np.bincount(class_indices) <= _MAX_BURST_LENGTH
        for class_index in np.flatnonzero(is_compact & is_small):
            _merge_groups(groups, class_rows[class_index], class_rows[class_index])
    return groups


def _compute_within_class_distance(vectors: FloatArray) -> float:
    """Return the upper quartile of the pairwise distances, which is robust to bursts."""
    sample = vectors[:: 1 + len(vectors) // _DISTANCE_SAMPLE_SIZE]
    distances = np.sort(1 - (sample @ sample.T)[np.triu_indices(len(sample), 1)])
    return float(distances[int(_WITHIN_CLASS_QUANTILE * len(distances))]) if len(distances) else 0.0


def _compute_between_class_distances(vectors: FloatArray, class_indices: IndexArray) -> FloatArray:
    """Return each class's median distance to the other classes' examples; NaN if there are none."""
    quota = compute_class_quota(np.bincount(class_indices), _DISTANCE_SAMPLE_SIZE)
    balanced = np.flatnonzero(sample_per_class(class_indices, quota))
    sample = balanced[:: 1 + len(balanced) // (2 * _DISTANCE_SAMPLE_SIZE)]
    distances = 1 - vectors @ vectors[sample].T
    blocks = (
        distances[rows][:, class_indices[sample] != index]
        for index, rows in enumerate(split_by_group(class_indices))
    )
    return np.array([np.median(block) if block.size else np.nan for block in blocks])


def _merge_groups(groups: IndexArray, class_rows: IndexArray, rows: IndexArray) -> None:
    """Merge the groups of `rows`, a subset of `class_rows`, in place."""
    merged = groups[rows]
    if merged.min() != merged.max():
        groups[class_rows[np.isin(groups[class_rows], merged)]] = merged.min()


def _find_consecutive_frames(
    paths: Sequence[str], class_indices: IndexArray
) -> list[tuple[int, int]]:
    """Return the pairs of rows of one class with file names such as IMG_0412 and IMG_0413.

    A camera uses each number once. A series with repeated numbers was numbered per class by hand,
    and is ignored.
    """
    series: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for row, path in enumerate(paths):
        if match := re.fullmatch(rf"(.*?)(\d{{{_MIN_FRAME_DIGITS},18}})\D*", PurePath(path).stem):
            series[match[1]].append((int(match[2]), row))
    pairs = []
    for frames in map(sorted, series.values()):
        if len({number for number, _ in frames}) == len(frames):
            pairs += [
                (row, next_row)
                for (number, row), (next_number, next_row) in itertools.pairwise(frames)
                if next_number - number <= _MAX_FRAME_GAP
                and class_indices[row] == class_indices[next_row]
            ]
    return pairs
