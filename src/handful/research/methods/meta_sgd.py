"""Meta-SGD (Li, Zhou, Chen and Li, 2017; arXiv:1707.09835).

MAML with one inner step and a learned learning rate for every weight. A rate may become negative,
so the update direction is learned too. With real-valued targets, the task is regression.

Departures from the paper:
- Queries are normalised with the support statistics, unless `transductive` is set.
- The inner loss is class-balanced, which has no effect when class sizes are equal.
"""

import torch
from torch import nn

from handful.research.episodes.episode import Support
from handful.research.networks.gradient_based import ExtraLoss, GradientBasedLearner
from handful.research.networks.inner_loop import (
    TaskWeights,
    compute_task_gradients,
    expand_to_tasks,
)
from handful.utils.errors import require


class MetaSgd(GradientBasedLearner):
    """Learns initial weights and their `rates`. Positional arguments: see `GradientBasedLearner`.

    Args:
        rate: The initial inner learning rate of every weight.
        transductive: Normalise queries with their batch statistics.

    Example:
        >>> from handful import Mlp, Schedule, Sinusoids, train
        >>> model = MetaSgd(Mlp(1), (40,), ways=1, rate=0.01)
        >>> train(model, Sinusoids(), Schedule(steps=2)).finished
        True
    """

    def __init__(
        self,
        backbone: nn.Module,
        shape: tuple[int, ...] | None = None,
        ways: int = 5,
        *,
        rate: float = 0.1,
        transductive: bool = False,
    ) -> None:
        super().__init__(backbone, shape, ways, transductive)
        require(rate > 0, f"rate must be positive, got {rate}.")
        self.rate = rate
        weights = self.get_initial_weights()
        self.weight_names = list(weights)
        # Offsets from `rate`, so that weight decay does not shrink the learning rates to zero.
        self.rates = nn.ParameterList(torch.zeros_like(parameter) for parameter in weights.values())

    def adapt_weights(self, support: Support, extra_loss: ExtraLoss | None = None) -> TaskWeights:
        weights = expand_to_tasks(self.get_initial_weights(), len(support.x))
        gradients = compute_task_gradients(
            self.build_support_loss(support, extra_loss), weights, second_order=True
        )
        rates = dict(zip(self.weight_names, self.rates, strict=True))
        return {
            name: torch.addcmul(parameter, gradients[name], -self.rate - rates[name])
            for name, parameter in weights.items()
        }
