"""The acquisition function of active learning, shared by `handful suggest` and the page.

The cold start selects a core set by greedy facility location. After it, margin sampling with a
diversity penalty selects most images, and a few explore the least covered regions.
"""

import numpy as np

from handful.core.arrays import FloatArray, IndexArray, normalize_features
from handful.core.predictions import PredictionBatch
from handful.encoders.features import Features

# The next three constants were tuned on the tuning data sets of benchmarks/active_learning.py.
# With fewer labelled images than this, the model's uncertainty is uninformative.
COLD_START_COUNT = 24
# One selection in this many comes from the least covered images, to discover new classes.
_EXPLORATION_INTERVAL = 12
# A candidate's score is multiplied by 1 - cosine ** exponent, for its nearest selected image.
_SIMILARITY_EXPONENT = 4

# Limits on the number of candidates. The cost is quadratic in them.
_MAX_COLD_START_CANDIDATES = 1200
_MAX_EXPLORATION_CANDIDATES = 150
_MAX_UNCERTAIN_CANDIDATES = 200
# Above this cosine, an image is a near-duplicate, and is selected only if no other remains.
_DUPLICATE_COSINE = 0.97
_DUPLICATE_WEIGHT = 1e-9
# The composition of the shortlist. Its fixed size makes selection time independent of pool size.
_UNCERTAIN_COUNT = 300
_NOVEL_COUNT = 150
_RANDOM_COUNT = 100


def sort_by_uncertainty(scores: PredictionBatch, rows: IndexArray) -> IndexArray:
    """Return `rows` in descending order of margin uncertainty."""
    return rows[(-compute_margin_uncertainty(scores.probabilities[rows])).argsort(kind="stable")]


def build_shortlist(
    scores: PredictionBatch, rows: IndexArray, count: int, *, has_negatives: bool
) -> IndexArray:
    """Return the most uncertain of `rows`, the most novel and a random sample: at least `count`.

    With `has_negatives`, unknown rows do not count as uncertain: their class does not matter.
    """
    uncertain_rows = sort_by_uncertainty(scores, rows)
    if has_negatives:
        uncertain_rows = uncertain_rows[scores.unknown[uncertain_rows].argsort(kind="stable")]
    subsets = [
        uncertain_rows[: max(_UNCERTAIN_COUNT, 4 * count)],
        rows[(-scores.novelty[rows]).argsort(kind="stable")][:_NOVEL_COUNT],
        np.random.default_rng(len(rows)).permutation(rows)[:_RANDOM_COUNT],
    ]
    return np.unique(np.concatenate(subsets))


def select_images(
    candidates: Features, labelled: Features, count: int, probabilities: FloatArray | None = None
) -> IndexArray:
    """Return the indices of up to `count` candidates, the most informative first.

    Args:
        candidates: Features [candidate_count, feature_count] of the selectable images.
        labelled: Features [labelled_count, feature_count] of the examples and the negatives.
        probabilities: Class probabilities [candidate_count, class_count]; None without a model.
    """
    count = min(count, len(candidates))
    if not count:
        return np.empty(0, np.intp)
    vectors, labelled_vectors = _center_and_normalize(candidates, labelled)
    coverage = (vectors @ labelled_vectors.T).max(axis=1, initial=-1)
    if probabilities is None or probabilities.shape[1] < 2 or len(labelled) < COLD_START_COUNT:
        sample_size = max(_MAX_COLD_START_CANDIDATES, count)
        sample = np.random.default_rng(0).permutation(len(vectors))[:sample_size]
        return sample[_select_core_set(vectors[sample], coverage[sample], count)]

    uncovered = coverage.argsort(kind="stable")[: max(_MAX_EXPLORATION_CANDIDATES, count)]
    exploration_count = round(count / _EXPLORATION_INTERVAL)
    core_set = _select_core_set(vectors[uncovered], coverage[uncovered], exploration_count)
    scores = compute_margin_uncertainty(probabilities)
    scores = scores * np.where(coverage > _DUPLICATE_COSINE, _DUPLICATE_WEIGHT, 1)
    scores[uncovered[core_set]] = np.inf
    shortlist = (-scores).argsort(kind="stable")[: max(_MAX_UNCERTAIN_CANDIDATES, 4 * count)]
    selected = shortlist[_select_diverse_batch(vectors[shortlist], scores[shortlist], count)]
    return np.roll(selected, -len(core_set))  # Moves the exploratory images to the end.


def compute_margin_uncertainty(probabilities: FloatArray) -> FloatArray:
    """Return each row's top-2 probability divided by its top-1: 1 for a tie, 0 for certainty."""
    ascending = np.sort(probabilities, axis=1)
    return ascending[:, :-1].max(axis=1, initial=0) / ascending[:, -1]


def _center_and_normalize(
    candidates: Features, labelled: Features
) -> tuple[FloatArray, FloatArray]:
    """Subtract the joint mean, so that cosines are comparable across pools of any diversity."""
    vectors = normalize_features(np.concatenate([candidates, labelled]), np.float32)
    vectors = normalize_features(vectors - vectors.mean(axis=0), np.float32)
    return vectors[: len(candidates)], vectors[len(candidates) :]


def _select_core_set(vectors: FloatArray, coverage: FloatArray, count: int) -> IndexArray:
    """Select `count` rows by greedy facility location, minimizing the sum of nearest distances.

    `coverage` is each row's cosine to the nearest labelled image. Cosine distances are squared,
    so that a small, distant cluster outweighs the boundary of a large one.
    """
    distances = (1 - vectors @ vectors.T) ** 2
    nearest_distances = (1 - coverage) ** 2
    selected: list[int] = []
    for _ in range(count):
        costs = np.minimum(distances, nearest_distances).sum(axis=1)
        costs[selected] = np.inf
        selected.append(int(costs.argmin()))
        nearest_distances = np.minimum(nearest_distances, distances[selected[-1]])
    return np.array(selected, np.intp)


def _select_diverse_batch(vectors: FloatArray, scores: FloatArray, count: int) -> IndexArray:
    """Select `count` rows greedily by `scores`, discounted by similarity to earlier selections."""
    discounts = np.ones(len(vectors))
    selected: list[int] = []
    for _ in range(count):
        discounted_scores = scores * discounts
        discounted_scores[selected] = -1
        selected.append(int(discounted_scores.argmax()))
        cosines = (vectors @ vectors[selected[-1]]).clip(0, 1).astype(float)
        weights = np.where(
            cosines > _DUPLICATE_COSINE, _DUPLICATE_WEIGHT, 1 - cosines**_SIMILARITY_EXPONENT
        )
        discounts = np.minimum(discounts, weights)
    return np.array(selected, np.intp)
