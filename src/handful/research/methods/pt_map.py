"""PT-MAP (Hu, Gripon and Pateux, 2021; arXiv:2006.03806).

A power transform makes the features more Gaussian. The method then alternates between assigning
queries equally to the classes by optimal transport, and updating the class means towards them.

Departures from the paper:
- The transform preserves the sign, so it also supports signed features.
- Sinkhorn scaling runs a fixed number of iterations, warm-started from its previous result.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import (
    compute_class_means,
    compute_class_sums,
    compute_squared_norms,
    encode_one_hot,
)
from handful.utils.errors import require

_EPSILON = 1e-30


class PtMap(Learner[Support]):
    """Transductive inference by optimal transport. Assumes approximately class-balanced queries.

    Args:
        power: The exponent of the power transform.
        centre: After the transform, normalise, centre the supports and the queries separately, and
            normalise again, as the paper does. easyfsl does not.
        sharpness: The paper's lambda, which multiplies the squared distances.
        steps, rate: The number and the step size of the updates to the class means.
        sinkhorn_steps: Number of Sinkhorn iterations per update.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(PtMap(steps=5), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    traits = Traits(transductive=True)

    def __init__(
        self,
        *,
        power: float = 0.5,
        centre: bool = True,
        sharpness: float = 10.0,
        steps: int = 10,
        rate: float = 0.2,
        sinkhorn_steps: int = 10,
    ) -> None:
        super().__init__()
        require(power > 0, f"power must be positive, got {power}.")
        require(sharpness > 0, f"sharpness must be positive, got {sharpness}.")
        require(sinkhorn_steps > 0, f"sinkhorn_steps must be positive, got {sinkhorn_steps}.")
        require(steps >= 0, f"steps must not be negative, got {steps}.")
        require(0 <= rate <= 1, f"rate must be from 0 to 1, got {rate}.")
        self.power = power
        self.centre = centre
        self.sharpness = sharpness
        self.steps = steps
        self.rate = rate
        self.sinkhorn_steps = sinkhorn_steps

    def adapt(self, support: Support, /) -> Support:
        x = self._apply_power_transform(support.x)
        if self.centre:
            x = F.normalize(
                x - compute_class_means(x, support.y, support.ways).mean(1, True), dim=2
            )
        return Support(x, support.y, support.ways)

    def predict(self, support: Support, queries: Tensor, /) -> Tensor:
        queries = self._apply_power_transform(queries)
        if self.centre:
            queries = F.normalize(queries - queries.mean(1, True), dim=2)
        sums = compute_class_sums(support.x, support.y, support.ways)
        sizes = encode_one_hot(support.y, support.ways, sums).sum(1).unsqueeze(2)
        means = sums / sizes
        log_scalings = torch.zeros_like(sizes)
        for step in range(self.steps + 1):
            norms = compute_squared_norms(means).unsqueeze(2)
            logits = self.sharpness * torch.baddbmm(norms, means, queries.mT, beta=-1, alpha=2)
            log_scalings = log_scalings + self._run_sinkhorn((logits + log_scalings).softmax(1))
            if step < self.steps:
                plan = (logits + log_scalings).softmax(1)
                target_means = torch.baddbmm(sums, plan, queries) / (sizes + plan.sum(2, True))
                means = means.lerp(target_means, self.rate)
        return (logits + log_scalings).mT

    def _apply_power_transform(self, x: Tensor) -> Tensor:
        x = x.sign() * (x.abs() + 1e-6) ** self.power
        return F.normalize(x, dim=2) if self.centre else x

    def _run_sinkhorn(self, probabilities: Tensor) -> Tensor:
        """Return logit offsets [E, N, 1] that equalise the class totals of `probabilities`."""
        scalings = torch.ones_like(probabilities[..., :1])
        probabilities = probabilities + _EPSILON**0.5
        for _ in range(self.sinkhorn_steps):
            class_mass = (probabilities / (probabilities * scalings).sum(1, True)).mean(2, True)
            scalings = class_mass.reciprocal() / scalings.shape[1]
        return scalings.log()
