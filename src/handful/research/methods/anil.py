"""ANIL: Almost No Inner Loop (Raghu, Raghu, Bengio and Vinyals, ICLR 2020; arXiv:1909.09157).

MAML in which only the last linear layer adapts to a task. The backbone is trained through the inner
steps but is the same for every task, so ANIL is implemented as a head on features.

Departures from the paper:
- The backbone uses running statistics in evaluation, so the method is inductive.
- The layer is initialised to zero. Random weights would bias classes by their index.
- The inner loss is class-balanced, which has no effect when class sizes are equal.

Shapes: E episodes, n rows, Q queries, N classes, D features.
"""

import torch
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.networks.gradient_based import compute_row_losses, compute_support_weights
from handful.research.networks.inner_loop import TaskWeights, expand_to_tasks, take_gradient_step
from handful.utils.errors import require


class Anil(Learner[TaskWeights]):
    """A linear layer from features of `shape` (D,) to `ways` outputs, adapted by gradient descent.

    Args:
        rate: The inner learning rate.
        steps: Number of inner steps in training.
        test_steps: Number of inner steps in evaluation.

    Example:
        >>> from handful import Embedded, Mlp, Schedule, Sinusoids, train
        >>> model = Embedded(Mlp(1), Anil((40,), ways=1, rate=0.01))
        >>> train(model, Sinusoids(), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True, fixed_ways=True)

    def __init__(
        self,
        shape: tuple[int, ...],
        ways: int = 5,
        *,
        rate: float = 0.1,
        steps: int = 5,
        test_steps: int = 10,
    ) -> None:
        super().__init__()
        require(rate > 0, f"rate must be positive, got {rate}.")
        require(steps > 0, f"steps must be positive, got {steps}.")
        require(test_steps >= 0, f"test_steps must not be negative, got {test_steps}.")
        self.ways = ways
        self.rate = rate
        self.steps = steps
        self.test_steps = test_steps
        self.weight = nn.Parameter(torch.zeros(shape[0], ways))
        self.bias = nn.Parameter(torch.zeros(1, ways))

    def adapt(self, support: Support, /) -> TaskWeights:
        if not support.y.is_floating_point():
            self.require_ways(support.ways)
        support_weights = compute_support_weights(support)

        def compute_losses(weights: TaskWeights) -> Tensor:
            return (
                compute_row_losses(self.predict(weights, support.x), support.y) * support_weights
            ).mean(1)

        initial = {  # A frozen layer still needs its gradients in the inner loop.
            name: parameter if parameter.requires_grad else parameter.detach().requires_grad_()
            for name, parameter in self.named_parameters()
        }
        weights = expand_to_tasks(initial, len(support.x))
        for _ in range(self.steps if self.training else self.test_steps):
            weights = take_gradient_step(compute_losses, weights, self.rate, second_order=True)
        return weights

    def predict(self, weights: TaskWeights, queries: Tensor, /) -> Tensor:
        return queries @ weights["weight"] + weights["bias"]

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        outputs = self.predict(self.adapt(episode.support), episode.queries)
        return {"main": compute_row_losses(outputs, episode.targets).mean()}
