"""Class-balanced ridge regression onto one-hot labels.

`xp` is numpy or torch, and leading dimensions are batch dimensions.
Shapes: S examples, Q queries, N classes, D features.
"""

import math
from types import ModuleType
from typing import NamedTuple

from handful.core.arrays import Tensor, compute_norms, l2_normalize
from handful.utils.errors import require

PENALTY = 0.1
# Converts regression scores to logits.
SCALE = 14.0


class RidgeSolution(NamedTuple):
    weights: Tensor  # [D, N]
    bias: Tensor  # [1, N]


def check_ridge_options(penalty: float, scale: float) -> None:
    require(0 < penalty < math.inf, f"penalty must be positive, got {penalty}.")
    require(0 < scale < math.inf, f"scale must be positive, got {scale}.")


def create_identity(xp: ModuleType, size: int, template: Tensor) -> Tensor:
    """Return an identity matrix with the dtype and device of `template`."""
    return xp.eye(size, dtype=template.dtype, device=template.device)


def compute_class_sizes(one_hot: Tensor) -> Tensor:
    """Return the size of each row's class [S, 1]."""
    return one_hot @ one_hot.sum(axis=-2, keepdims=True).mT


def compute_balancing_weights(one_hot: Tensor) -> Tensor:
    """Return sample weights [S, 1] under which classes count equally; all 1 if they already do."""
    example_count, ways = one_hot.shape[-2:]
    return example_count / ways / compute_class_sizes(one_hot)


def compute_influence_matrix(xp: ModuleType, inputs: Tensor, penalty: float) -> Tensor:
    """Return the matrix [S, D] whose transpose maps targets to the ridge weights for `inputs`."""
    example_count, width = inputs.shape[-2:]
    ridge = penalty * create_identity(xp, min(example_count, width), inputs)
    if example_count < width:
        return xp.linalg.inv(inputs @ inputs.mT + ridge) @ inputs
    return inputs @ xp.linalg.inv(inputs.mT @ inputs + ridge)


def fit_ridge(
    xp: ModuleType, examples: Tensor, one_hot: Tensor, penalty: float = PENALTY
) -> RidgeSolution:
    """Fit `examples` [S, D] to the labels `one_hot` [S, N], with classes weighted equally."""
    example_count, ways = one_hot.shape[-2:]
    class_sizes = compute_class_sizes(one_hot)
    row_weights = compute_balancing_weights(one_hot)
    examples = l2_normalize(xp, examples)
    mean = (examples * row_weights).mean(axis=-2, keepdims=True)
    inputs = (examples - mean) * row_weights**0.5
    targets = (one_hot - 1 / ways) * row_weights**0.5
    influence = compute_influence_matrix(xp, inputs, penalty)
    weights = influence.mT @ targets
    bias = -mean @ weights
    if (class_sizes * ways != example_count).any():
        leverages = (influence * inputs).sum(axis=-1, keepdims=True) + row_weights / example_count
        residuals = targets - inputs @ weights
        bias = bias + _compute_bias_correction(residuals, leverages, row_weights, class_sizes)
    return RidgeSolution(weights, bias)


def _compute_bias_correction(
    residuals: Tensor, leverages: Tensor, row_weights: Tensor, class_sizes: Tensor
) -> Tensor:
    """Return the offset [1, N] that removes the bias against small classes on new images.

    The intercept makes the scores average zero on the examples. But the fit has also learned
    each example's noise, a small class's most of all, so on new images small classes score low.
    By Stein's lemma an example's score exceeds that of a new image by its residual times a common
    factor, which leave-one-out leverages estimate.
    """
    example_count = residuals.shape[-2]
    leave_one_out = leverages / (1 - leverages).clip(min=1e-6) / row_weights
    # Each class's mean takes one degree of freedom.
    degrees_of_freedom = 1 - 1 / class_sizes
    factor = (leave_one_out * degrees_of_freedom).sum(axis=-2, keepdims=True)
    factor = factor / (class_sizes > 1).sum(axis=-2, keepdims=True).clip(min=1)
    excess = residuals * row_weights**0.5 * factor
    return (excess * row_weights).sum(axis=-2, keepdims=True) / example_count


def compute_ridge_logits(
    xp: ModuleType, solution: RidgeSolution, queries: Tensor, scale: float = SCALE
) -> Tensor:
    """Return logits [Q, N] for `queries` [Q, D]."""
    return scale * (queries @ solution.weights / compute_norms(xp, queries) + solution.bias)
