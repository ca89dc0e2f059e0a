"""Kernel ridge regression under a Mahalanobis metric that discounts within-class variation.

With R the examples' residuals from their class means, the metric is (I + R^T R / t)^-1, where t is
the examples' total variance. It is stored in the low-rank form I - B^T B. The kernel is
exp(cosine) in that metric, so a class may have several modes.

`xp` is numpy or torch, and leading dimensions are batch dimensions.
Shapes: S examples, Q queries, N classes, D features.
"""

from types import ModuleType
from typing import NamedTuple

from handful.core.arrays import Tensor, l2_normalize
from handful.heads.solvers.ridge import compute_balancing_weights, create_identity

# Chosen in benchmarks/tune_defaults.py.
PENALTY = 0.06
SHARPNESS = 2.0
CENTERING = 0.5
SHRINKAGE = 1.0
SCALE = 14.0
# The origin is computed from the examples, so subtracting it hides a little of their noise.
_NOISE_MARGIN = 1.05


class LowRankMetric(NamedTuple):
    origin: Tensor  # [1, D]
    factor: Tensor  # B [min(S, D), D]


class KernelSolution(NamedTuple):
    origin: Tensor
    factor: Tensor
    keys: Tensor  # [S, D]; a dot product with one is the metric's cosine to that example
    coefficients: Tensor  # [S, N]
    bias: Tensor  # [1, N]
    baseline: Tensor  # [S, 1]; the coefficients that would give 1 on every example


def fit_metric(xp: ModuleType, examples: Tensor, one_hot: Tensor) -> LowRankMetric:
    examples = l2_normalize(xp, examples)
    weights = compute_balancing_weights(one_hot)
    example_count, width = examples.shape[-2:]
    mean = (examples * weights).mean(axis=-2, keepdims=True)
    variance = ((examples - mean) ** 2 * weights).sum(axis=(-2, -1), keepdims=True) / example_count
    class_means = one_hot.mT @ examples / one_hot.sum(axis=-2, keepdims=True).mT
    residuals = (examples - one_hot @ class_means) / (SHRINKAGE * variance + 1e-6) ** 0.5
    identity = create_identity(xp, min(example_count, width), residuals)
    if example_count > width:  # The Cholesky factor has the same R^T R, with fewer rows.
        residuals = xp.linalg.cholesky(residuals.mT @ residuals + 1e-3 * identity).mT
    whitening = xp.linalg.inv(xp.linalg.cholesky(identity + residuals @ residuals.mT))
    return LowRankMetric(CENTERING * mean, whitening @ residuals)


def fit_kernel(
    xp: ModuleType,
    metric: LowRankMetric,
    examples: Tensor,
    one_hot: Tensor,
    penalty: float = PENALTY,
) -> KernelSolution:
    normalized = _normalize_in_metric(xp, metric, examples)
    keys = normalized - normalized @ metric.factor.mT @ metric.factor
    gram = _apply_kernel(xp, normalized @ keys.mT)
    class_sizes = one_hot.sum(axis=-2, keepdims=True)
    if (class_sizes != class_sizes[..., :1]).any():
        centered = l2_normalize(xp, l2_normalize(xp, examples) - metric.origin)
        # The fitted metric understates these rows' noise, and the Euclidean one overstates it.
        mean_gram = (gram + _apply_kernel(xp, centered @ centered.mT)) / 2
        gram = gram + _NOISE_MARGIN * _compute_imbalance_correction(xp, mean_gram, one_hot, penalty)
    solved = xp.linalg.solve(gram + penalty * create_identity(xp, gram.shape[-1], gram), one_hot)
    baseline = solved.sum(axis=-1, keepdims=True)
    bias = baseline.mT @ one_hot / baseline.sum(axis=-2, keepdims=True)
    return KernelSolution(*metric, keys, solved - baseline * bias, bias, baseline)


def compute_similarities(xp: ModuleType, solution: KernelSolution, queries: Tensor) -> Tensor:
    """Return the kernel [Q, S] between `queries` [Q, D] and the examples."""
    metric = LowRankMetric(solution.origin, solution.factor)
    return _apply_kernel(xp, _normalize_in_metric(xp, metric, queries) @ solution.keys.mT)


def compute_kernel_logits(
    solution: KernelSolution, similarities: Tensor, scale: float = SCALE
) -> Tensor:
    return scale * (similarities @ solution.coefficients + solution.bias)


def remove_intercept(solution: KernelSolution, similarities: Tensor, scores: Tensor) -> Tensor:
    """Return unscaled `scores` [Q, N] without the intercept, so that they decay to 0 far away."""
    return scores + (similarities @ solution.baseline - 1) * solution.bias


def _compute_imbalance_correction(
    xp: ModuleType, gram: Tensor, one_hot: Tensor, penalty: float
) -> Tensor:
    """Return the term [S, S] that makes every class's mean as noisy as the smallest class's.

    The mean of n examples holds 1 / n of their noise, which no new image shares. Uncorrected, that
    lowers a small class's scores. The penalty acts as further noise.
    """
    class_sizes = one_hot.sum(axis=-2, keepdims=True)
    same_class = one_hot @ one_hot.mT
    example_count = gram.shape[-1]
    per_matrix = {"axis": (-2, -1), "keepdims": True}
    pair_count = (same_class.sum(**per_matrix) - example_count).clip(min=1)
    similarity = ((gram * same_class).sum(**per_matrix) - example_count) / pair_count
    noise_deficit = xp.amax(1 / class_sizes, **per_matrix) - 1 / class_sizes
    return (one_hot * ((1 - similarity).clip(min=0) + penalty) * noise_deficit) @ one_hot.mT


def _normalize_in_metric(xp: ModuleType, metric: LowRankMetric, rows: Tensor) -> Tensor:
    """Center `rows` on the metric's origin, and scale them to unit length under the metric."""
    rows = l2_normalize(xp, rows) - metric.origin
    squared_norms = (rows**2).sum(axis=-1, keepdims=True)
    discounts = ((rows @ metric.factor.mT) ** 2).sum(axis=-1, keepdims=True)
    return rows / (squared_norms - discounts).clip(min=1e-12) ** 0.5


def _apply_kernel(xp: ModuleType, cosines: Tensor) -> Tensor:
    return xp.exp(SHARPNESS * (cosines - 1))
