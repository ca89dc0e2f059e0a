"""Kernel ridge regression on one view of the examples.

Shapes: n images, S kernel rows, N classes, D features.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from handful.core.arrays import (
    FloatArray,
    IndexArray,
    Tensor,
    compute_class_quota,
    encode_one_hot,
    l2_normalize,
    normalize_features,
    rank_within_class,
    sample_per_class,
    sum_by_group,
)
from handful.core.head import TrainingSet
from handful.heads.solvers import kernel

# Above this many examples, those of a large class are averaged in groups.
MAX_KERNEL_ROWS = 1500
_MAX_METRIC_ROWS = 6000


class ViewScores(NamedTuple):
    """The intermediate results of scoring one view."""

    normalized: Tensor  # The L2-normalized features [n, D]
    similarities: Tensor  # The kernel between the images and the examples [n, S]
    scores: Tensor  # [n, N]; about 1 for an example's own class and 0 for the others


@dataclass(frozen=True)
class ViewRegressor:
    """Scores one view of images against the same view of the examples.

    Attributes:
        prototypes: The L2-normalized mean of each class [N, D].
        mean_similarity: The mean cosine between two examples; near 1 if all classes look alike.
    """

    solution: kernel.KernelSolution
    prototypes: FloatArray
    mean_similarity: float

    @classmethod
    def fit(cls, training_set: TrainingSet, view: str, penalty: float, dtype: DTypeLike) -> Self:
        class_indices, ways = training_set.class_indices, training_set.ways
        class_sizes = np.bincount(class_indices)
        vectors = normalize_features(training_set.features.views[view], dtype)
        quota = max(2, compute_class_quota(class_sizes, _MAX_METRIC_ROWS))
        sample = sample_per_class(class_indices, quota)
        sample_targets = encode_one_hot(class_indices[sample], ways, dtype)
        metric = kernel.fit_metric(np, vectors[sample], sample_targets)

        row_counts = count_kernel_rows(class_indices)
        first_rows = row_counts.cumsum() - row_counts
        ranks = rank_within_class(class_indices)
        offsets = ranks * row_counts[class_indices] // class_sizes[class_indices]
        kernel_rows = sum_by_group(vectors, first_rows[class_indices] + offsets)
        targets = encode_one_hot(np.arange(ways).repeat(row_counts), ways, dtype)
        solution = kernel.fit_kernel(np, metric, kernel_rows, targets, penalty)

        means = sum_by_group(vectors, class_indices) / class_sizes[:, None].astype(dtype)
        similarity = _compute_mean_cosine(means, training_set.shots)
        return cls(solution, l2_normalize(np, means), similarity)

    def compute_scores(self, xp: ModuleType, vectors: Tensor) -> ViewScores:
        normalized = l2_normalize(xp, vectors.reshape(-1, self.prototypes.shape[1]))
        similarities = kernel.compute_similarities(xp, self.solution, normalized)
        scores = kernel.compute_kernel_logits(self.solution, similarities, 1)
        return ViewScores(normalized, similarities, scores)


def count_kernel_rows(class_indices: IndexArray) -> IndexArray:
    """Return the number of kernel rows that represent each class."""
    class_sizes = np.bincount(class_indices)
    return np.minimum(class_sizes, compute_class_quota(class_sizes, MAX_KERNEL_ROWS))


def _compute_mean_cosine(class_means: FloatArray, shots: IndexArray) -> float:
    """Return the mean cosine over pairs of distinct examples, with classes weighted equally."""
    self_pairs = (1 / shots).sum() / len(shots) ** 2
    all_pairs = np.square(class_means.mean(0)).sum()
    return float(np.clip((all_pairs - self_pairs) / max(1 - self_pairs, 1e-9), 0, 1))
