"""MetaOptNet-SVM (Lee, Maji, Ravichandran and Soatto, CVPR 2019; arXiv:1904.03758).

A Crammer-Singer multi-class SVM is fitted to each task, and the backbone is trained through its
solution. The dual has a coefficient a[s, n] for each example and class:

    minimise  tr(a' K a) / 2 - <a, y>   where   a <= cost * y,   and each row of a sums to 0.

K is the examples' Gram matrix, and y their one-hot labels.

Departures from the paper:
- The solver is ADMM, which inverts one S x S matrix. The paper's interior-point method factorises
  an SN x SN matrix in every step.
- Gradients are backpropagated through the solver's steps. As it converges, they approach the
  paper's implicit gradients.
- Each class has the same total cost, and a class's margin is proportional to 1 / sqrt(its size).
  Otherwise a class with one example is rarely predicted. This has no effect on equal class sizes.
- The scale is parameterised by its logarithm.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.heads.solvers.ridge import compute_balancing_weights
from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.inverse import add_identity, invert_positive_definite
from handful.research.episodes.learner import Learner
from handful.research.episodes.ops import encode_one_hot
from handful.research.networks.learned_scale import LearnedScale
from handful.utils.errors import require

_OVER_RELAXATION = 1.7


def solve_svm(gram: Tensor, labels: Tensor, cost: float, steps: int) -> Tensor:
    """Return dual coefficients [E, S, N] for `gram` [E, S, S] and one-hot `labels` [E, S, N]."""
    support_weights = compute_balancing_weights(labels)
    costs = cost * support_weights
    margins = support_weights.sqrt() * (labels - 1 / labels.shape[2])
    # ADMM converges fastest with a step near the curvature of the centred Gram matrix.
    variance = gram.diagonal(dim1=1, dim2=2).mean(1) - gram.mean((1, 2))
    step = (variance + 1e-3 * gram.mean((1, 2))).detach().clamp_min(1e-12)[:, None, None]
    inverse = invert_positive_definite(add_identity(gram, step))
    start = inverse @ margins
    proximal_matrix = step * inverse
    limits = costs * labels
    counts = torch.ones_like(labels[0, 0]).cumsum(0)

    def project_to_feasible(point: Tensor) -> Tensor:
        """Project `point` onto the feasible set, where each row's slack lies on a simplex."""
        slack = limits - point
        threshold = ((slack.sort(2, descending=True).values.cumsum(2) - costs) / counts).amax(
            2, True
        )
        return limits - (slack - threshold).relu()

    point = start
    for _ in range(steps):
        projected = project_to_feasible(point)
        minimiser = torch.baddbmm(start, proximal_matrix, point.lerp(projected, 2))
        point = point.add(minimiser - projected, alpha=_OVER_RELAXATION)
    return project_to_feasible(point)


class MetaOptNet(Learner[Tensor]):
    """A differentiable linear SVM without an intercept.

    Args:
        cost: The SVM's C: the weight of margin violations.
        ridge: Added to the Gram matrix's diagonal, as in the reference code. The paper has 0.
        scale: Initial value of the learned logit scale.
        steps: Number of ADMM iterations.
        smoothing: Label smoothing in the training loss.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(MetaOptNet(), EpisodeSampler(data, ways=2, shots=2), 10).accuracy
        1.0
    """

    def __init__(
        self,
        *,
        cost: float = 0.1,
        ridge: float = 1.0,
        scale: float = 1.0,
        steps: int = 15,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        require(cost > 0, f"cost must be positive, got {cost}.")
        require(steps > 0, f"steps must be positive, got {steps}.")
        require(ridge >= 0, f"ridge must not be negative, got {ridge}.")
        require(0 <= smoothing < 1, f"smoothing must be from 0 to below 1, got {smoothing}.")
        self.cost = cost
        self.ridge = ridge
        self.steps = steps
        self.smoothing = smoothing
        self.scale = LearnedScale("scale", scale)

    def adapt(self, support: Support, /) -> Tensor:
        """Return the SVM weights [E, D, N]."""
        labels = encode_one_hot(support.y, support.ways, support.x)
        gram = add_identity(support.x @ support.x.mT, self.ridge)
        coefficients = solve_svm(gram, labels, self.cost, self.steps)
        return support.x.mT @ coefficients * self.scale()

    def predict(self, weights: Tensor, queries: Tensor, /) -> Tensor:
        return queries @ weights

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        logits = self.predict(self.adapt(episode.support), episode.queries).flatten(0, 1)
        # The paper distributes `smoothing` over the incorrect classes; torch, over all classes.
        label_smoothing = self.smoothing * episode.support.ways / (episode.support.ways - 1)
        targets = episode.targets.flatten()
        return {"main": F.cross_entropy(logits, targets, label_smoothing=min(label_smoothing, 1))}
