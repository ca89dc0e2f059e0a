"""L2-regularised multinomial logistic regression on L2-normalised features.

The loss's curvature is at most 1/2 (Boehning, 1992), so every step solves the same ridge
regression, onto the current logits plus twice their residuals. Nesterov momentum accelerates
convergence. The loss is class-balanced, as with scikit-learn's `class_weight="balanced"`.

Shapes: E episodes, S support rows, N classes, D features.
"""

import torch
from torch import Tensor

from handful.core.arrays import l2_normalize
from handful.heads.solvers.ridge import (
    RidgeSolution,
    compute_balancing_weights,
    compute_influence_matrix,
    compute_ridge_logits,
)
from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner
from handful.research.episodes.ops import encode_one_hot
from handful.utils.errors import require


class Logistic(Learner[RidgeSolution]):
    """A linear classifier with an intercept that is not penalised.

    Args:
        penalty: The weight of half the coefficients' squared norm: scikit-learn's 1 / C.
        steps: Number of solver iterations. Smaller penalties need more.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(Logistic(penalty=0.1), EpisodeSampler(data, ways=2, shots=5), 10).accuracy
        1.0
    """

    replayable = False  # The solver synchronises with the device.

    def __init__(self, *, penalty: float = 0.01, steps: int = 60) -> None:
        super().__init__()
        require(penalty > 0, f"penalty must be positive, got {penalty}.")
        require(steps > 0, f"steps must be positive, got {steps}.")
        self.penalty = penalty
        self.steps = steps

    def adapt(self, support: Support, /) -> RidgeSolution:
        labels = encode_one_hot(support.y, support.ways, support.x)
        examples = l2_normalize(torch, support.x)
        support_weights = compute_balancing_weights(labels)
        mean = (examples * support_weights).mean(1, True)
        x = examples - mean
        # Logits are laid out [E, N, S], so the softmax vectorises over contiguous rows.
        to_weights = (
            compute_influence_matrix(torch, x * support_weights.sqrt(), 2 * self.penalty)
            * support_weights.sqrt()
        )
        to_bias = support_weights / support_weights.shape[1]
        labels = labels.mT.contiguous()
        hat_matrix_factors = [to_weights @ x.mT] if x.shape[1] < x.shape[2] else [to_weights, x.mT]
        logits = lookahead = torch.zeros_like(labels)
        for step in range(self.steps):
            fitted = targets = lookahead + 2 * (labels - lookahead.softmax(1))
            for factor in hat_matrix_factors:
                fitted = fitted @ factor
            logits, previous_logits = fitted + targets @ to_bias, logits
            lookahead = previous_logits.lerp(logits, 1 + step / (step + 3))
        weights = (targets @ to_weights).mT
        return RidgeSolution(weights, (targets @ to_bias).mT - mean @ weights)

    def predict(self, fitted: RidgeSolution, queries: Tensor, /) -> Tensor:
        return compute_ridge_logits(torch, fitted, queries, scale=1)
