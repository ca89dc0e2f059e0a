"""R2-D2 (Bertinetto, Henriques, Torr and Vedaldi, ICLR 2019; arXiv:1805.08136).

Ridge regression onto one-hot labels has a closed form, so the backbone can be trained through it.
The penalty and a logit scale are learned too. Unlike `Ridge`, it does not normalise the features,
and its intercept is the weight of a constant feature.

Departures from the paper:
- The offset added to every score is omitted, because softmax is invariant to it.
- The penalty and the scale are parameterised by their logarithms.
- The fit is class-balanced, which has no effect when class sizes are equal.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.heads.solvers.ridge import (
    RidgeSolution,
    compute_balancing_weights,
    compute_influence_matrix,
)
from handful.research.episodes.episode import Support
from handful.research.episodes.inverse import invert_positive_definite
from handful.research.episodes.learner import Learner
from handful.research.episodes.ops import encode_one_hot
from handful.research.networks.learned_scale import LearnedScale

# The array namespace for the ridge solver, with an inverse that a CUDA graph can capture.
_ARRAY_NAMESPACE: Any = SimpleNamespace(
    eye=torch.eye, linalg=SimpleNamespace(inv=invert_positive_definite)
)


class R2D2(Learner[RidgeSolution]):
    """Differentiable ridge regression, solved in the primal or the dual, whichever is smaller.

    Args:
        penalty: Initial value of the learned L2 penalty on the coefficients.
        scale: Initial value of the learned logit scale.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(R2D2(penalty=0.1), EpisodeSampler(data, ways=2, shots=2), 10).accuracy
        1.0
    """

    def __init__(self, *, penalty: float = 50.0, scale: float = 10.0) -> None:
        super().__init__()
        self.penalty = LearnedScale("penalty", penalty)
        self.scale = LearnedScale("scale", scale)

    def adapt(self, support: Support, /) -> RidgeSolution:
        labels = encode_one_hot(support.y, support.ways, support.x)
        sqrt_weights = compute_balancing_weights(labels).sqrt()
        x = F.pad(support.x, (0, 1), value=1.0) * sqrt_weights
        weights = (
            compute_influence_matrix(_ARRAY_NAMESPACE, x, self.penalty()).mT
            @ (labels * sqrt_weights)
            * self.scale()
        )
        return RidgeSolution(weights[:, :-1], weights[:, -1:])

    def predict(self, fitted: RidgeSolution, queries: Tensor, /) -> Tensor:
        return queries @ fitted.weights + fitted.bias
