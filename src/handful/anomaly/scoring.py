"""The two anomaly scores, by patches and by global features, and their cross-validation."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from handful.anomaly.gaussian import PatchGaussian, PatchMoments
from handful.anomaly.memory_bank import MemoryBank
from handful.anomaly.patch_store import PatchStore
from handful.anomaly.threshold import MIN_HELD_OUT_COUNT
from handful.classification.near_duplicates import group_near_duplicates
from handful.core.arrays import PER_ROW, IndexArray, Tensor, normalize_features, split_by_group
from handful.encoders.features import Features

# An image's patch score is the mean of this many highest distances: 1% of a tile. A fraction of
# the whole image would hide a small defect in a large one.
TOP_PATCH_COUNT = 10
_MAX_FOLD_COUNT = 10
# Patch scores fall with about this power of the number of examples.
_SCORE_EXPONENT = 0.13
# Bounds on the examples' variation: their held-out patch distance, midway between its mean and its
# top. Up to the first, only patches count; from the second, only global features.
_LOW_VARIATION = 0.245
_HIGH_VARIATION = 0.29


class HeldOutAnomalyScores(NamedTuple):
    """The scores of one example from each group of near-duplicates, against the other folds."""

    combined: list[float]
    patch_scores: list[float]
    rows: list[int]  # Indices among the complete examples


def average_top_distances(distances: Features) -> float:
    return float(np.sort(distances, axis=None)[-TOP_PATCH_COUNT:].mean())


def compute_global_distance(xp: ModuleType, queries: Tensor, examples: Features) -> Tensor:
    """Return [n, 1], midway between the cosine distance to the nearest example and the mean one."""
    cosines = queries @ examples.T
    return 1 - (xp.amax(cosines, **PER_ROW) + cosines.mean(**PER_ROW)) / 2


def cross_validate_detector(
    store: PatchStore, bank_rows: IndexArray, global_features: Features
) -> tuple[float, HeldOutAnomalyScores, PatchGaussian | None]:
    """Cross-validate the complete examples, with near-duplicates in one fold.

    Returns:
        The weight of the global distance, the held-out scores, and the Gaussian of all the
        examples if they are enough to fit one.
    """
    groups = group_near_duplicates(global_features, np.zeros(len(global_features), np.intp), None)
    _, distinct_rows, groups = np.unique(groups, return_index=True, return_inverse=True)
    if len(distinct_rows) < 2:
        return 0.5, HeldOutAnomalyScores([], [], []), None
    complete = list(store.complete.values())
    bank_patches = store.concatenate_patches()[bank_rows]
    bank_examples = store.compute_example_indices()[bank_rows]
    folds = groups % _MAX_FOLD_COUNT
    fold_rows = split_by_group(folds)
    moments = []
    if len(distinct_rows) >= MIN_HELD_OUT_COUNT:
        fold_patches = (np.concatenate([complete[row] for row in rows]) for rows in fold_rows)
        moments = [PatchMoments.from_patches(patches) for patches in fold_patches]

    # Each fold lacks some of the examples, which raises its patch scores.
    correction = (1 - 1 / len(fold_rows)) ** _SCORE_EXPONENT
    rows, patch_scores, global_scores, variations = [], [], [], []
    for fold, held_out_rows in enumerate(fold_rows):
        bank = MemoryBank(bank_patches[~np.isin(bank_examples, held_out_rows)])
        gaussian = PatchGaussian.fit(moments[:fold] + moments[fold + 1 :]) if moments else None
        training_features = global_features[folds != fold]
        for row in distinct_rows[folds[distinct_rows] == fold].tolist():
            distances = bank.compute_distances(complete[row])
            variations.append((average_top_distances(distances) + distances.mean()) / 2)
            if gaussian:
                vectors = normalize_features(complete[row], np.float32)
                distances = gaussian.reweight_distances(distances, vectors)
            rows.append(row)
            patch_scores.append(average_top_distances(distances) * correction)
            global_scores.append(
                compute_global_distance(np, global_features[[row]], training_features).item()
            )
    # Rescaled to five examples, for which the two bounds were measured.
    variation = np.mean(variations) * ((len(distinct_rows) - 1) / 4) ** _SCORE_EXPONENT
    weight = float(np.clip((variation - _LOW_VARIATION) / (_HIGH_VARIATION - _LOW_VARIATION), 0, 1))
    combined = (1 - weight) * np.array(patch_scores) + weight * np.array(global_scores, float)
    scores = HeldOutAnomalyScores(combined.tolist(), patch_scores, rows)
    return weight, scores, PatchGaussian.fit(moments) if moments else None
