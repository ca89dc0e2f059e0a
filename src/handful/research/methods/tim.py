"""Transductive Information Maximisation (Boudiaf et al., NeurIPS 2020; arXiv:2008.11297).

A linear head, initialised to the prototypes, minimises the support cross-entropy and the queries'
conditional entropy, and maximises the queries' marginal entropy.

Shapes: E episodes, S support rows, Q queries, N classes, D features. Scores are laid out [E, N,
rows], so that a softmax vectorises over contiguous rows.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.heads.solvers.ridge import compute_balancing_weights
from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import compute_class_means, encode_one_hot
from handful.utils.errors import require

_EPSILON = 1e-12


class Tim(Learner[Support]):
    """A linear head fitted to each task's supports and queries. The support loss is class-balanced.

    Args:
        solver: `alternating` is the paper's closed-form updates. `adam` runs Adam on cosine logits,
            as easyfsl does.
        steps: Number of solver iterations.
        rate: Adam's learning rate.
        temperature: Multiplies the similarities.
        supervision, confidence: The weights of the support cross-entropy and of the conditional
            entropy, relative to 1 for the marginal entropy.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(Tim(steps=10), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    traits = Traits(transductive=True)
    switches = dict.fromkeys(["rate"], ("solver", "adam"))

    def __init__(
        self,
        *,
        solver: Literal["alternating", "adam"] = "alternating",
        steps: int = 30,
        rate: float = 1e-4,
        temperature: float = 15.0,
        supervision: float = 0.1,
        confidence: float = 0.1,
    ) -> None:
        super().__init__()
        require(rate > 0, f"rate must be positive, got {rate}.")
        require(temperature > 0, f"temperature must be positive, got {temperature}.")
        require(supervision > 0, f"supervision must be positive, got {supervision}.")
        require(steps >= 0, f"steps must not be negative, got {steps}.")
        require(confidence >= 0, f"confidence must not be negative, got {confidence}.")
        self.solver = solver
        self.steps = steps
        self.rate = rate
        self.temperature = temperature
        self.supervision = supervision
        self.confidence = confidence

    def adapt(self, support: Support, /) -> Support:
        return support.map_inputs(lambda x: F.normalize(x, dim=2))

    def predict(self, support: Support, queries: Tensor, /) -> Tensor:
        rows = torch.cat([support.x, F.normalize(queries, dim=2)], 1)
        labels = encode_one_hot(support.y, support.ways, rows)
        # Each support's weight in the loss [E, 1, S].
        support_weights = self.supervision * compute_balancing_weights(labels).mT / labels.shape[1]
        if self.solver == "adam":
            weights = compute_class_means(support.x, support.y, support.ways)
            logits = self._solve_with_adam(weights, rows, labels.mT, support_weights)
        else:
            logits = self._solve_alternating(rows, labels.mT, support_weights)
        return logits[..., labels.shape[1] :].mT

    def _solve_alternating(self, rows: Tensor, labels: Tensor, support_weights: Tensor) -> Tensor:
        """Run the alternating solver and return the logits [E, N, S + Q].

        The weights remain linear combinations of `rows`, so only their coefficients are stored.
        """
        support_count = labels.shape[2]
        query_count = rows.shape[1] - labels.shape[2]
        factors = [rows @ rows.mT] if rows.shape[1] < 2 * rows.shape[2] else [rows, rows.mT]

        def compute_logits(coefficients: Tensor) -> Tensor:
            products = coefficients
            for factor in factors:
                products = products @ factor
            return self.temperature * (products - (products * coefficients).sum(2, True) / 2)

        coefficients = F.pad(labels / labels.sum(2, True), (0, query_count))
        loss_weights = torch.cat(
            [
                support_weights / (1 + self.confidence),
                support_weights.new_full((len(rows), 1, query_count), 1 / query_count),
            ],
            2,
        )
        for _ in range(self.steps):
            predicted = compute_logits(coefficients).softmax(1)
            assignments = (predicted[..., support_count:] + _EPSILON) ** (1 + self.confidence)
            assignments = assignments * assignments.sum(2, True).rsqrt()
            targets = torch.cat([labels, assignments / assignments.sum(1, True)], 2) * loss_weights
            predicted = predicted * loss_weights
            numerator = torch.addcmul(targets - predicted, coefficients, predicted.sum(2, True))
            coefficients = numerator / targets.sum(2, True)
        return compute_logits(coefficients)

    def _solve_with_adam(
        self, weights: Tensor, rows: Tensor, labels: Tensor, support_weights: Tensor
    ) -> Tensor:
        """Run Adam and return logits [E, N, S + Q]. Closed-form gradients make batching cheap."""
        support_count = labels.shape[2]
        query_count = rows.shape[1] - labels.shape[2]
        first_moment = second_moment = torch.zeros_like(weights)
        for step in range(1, self.steps + 1):
            norms = torch.linalg.vector_norm(weights, dim=2, keepdim=True).clamp_min(_EPSILON)
            directions = weights / norms
            similarities = directions @ rows.mT
            probabilities = (self.temperature * similarities).softmax(1)
            support_probabilities, query_probabilities = probabilities.tensor_split(
                [support_count], 2
            )
            # The loss's gradients: first for the queries' probabilities, then for all the logits.
            log_marginal = (query_probabilities.mean(2, True) + _EPSILON).log()
            d_entropy = log_marginal - self.confidence * (query_probabilities + _EPSILON).log()
            d_entropy = (
                query_probabilities
                * (d_entropy - (query_probabilities * d_entropy).sum(1, True))
                / query_count
            )
            d_cross_entropy = support_weights * (support_probabilities - labels)
            gradients = torch.cat([d_cross_entropy, d_entropy], 2) * (self.temperature / norms)
            gradient = torch.baddbmm(
                directions * (gradients * similarities).sum(2, True), gradients, rows, beta=-1
            )
            first_moment = first_moment.lerp(gradient, 0.1)
            second_moment = second_moment.lerp(gradient.square(), 0.001)
            denominator = (second_moment / (1 - 0.999**step) + 1e-30).sqrt() + 1e-8
            weights = torch.addcdiv(
                weights, first_moment, denominator, value=-self.rate / (1 - 0.9**step)
            )
        return self.temperature * F.normalize(weights, dim=2) @ rows.mT
