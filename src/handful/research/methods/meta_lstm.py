"""Meta-Learner LSTM (Ravi and Larochelle, ICLR 2017).

The network's weights are the cell state of an LSTM: each step scales them by a forget gate and
subtracts the gradient times an input gate. The gates are learned with the initial weights. All
weights share the gate parameters, but each has a separate recurrent state.

Departures from the paper:
- Queries are normalised with the support statistics under the final weights. The reference code
  accumulates the statistics over all steps.
- The inner loss is class-balanced, which has no effect when class sizes are equal.

Shapes: E episodes, P weights of the network.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.networks.coordinate_lstm import CoordinateLstm
from handful.research.networks.gradient_based import (
    ExtraLoss,
    GradientBasedLearner,
    compute_row_losses,
    compute_support_weights,
)
from handful.research.networks.grouped_conv4 import run_grouped_conv4, supports_grouped_conv4
from handful.research.networks.inner_loop import (
    TaskWeights,
    compute_task_gradients,
    flatten_weights,
    unflatten_weights,
)
from handful.utils.errors import require

_LOG_MAGNITUDE_RANGE = 10


def encode_magnitude_and_sign(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-magnitude and the sign of `x`, both clipped (Andrychowicz et al., 2016)."""
    return x.abs().clamp_min(math.exp(-_LOG_MAGNITUDE_RANGE)).log() / _LOG_MAGNITUDE_RANGE, (
        x * math.exp(_LOG_MAGNITUDE_RANGE)
    ).clamp(-1, 1)


class MetaLstm(GradientBasedLearner):
    """Learns an update rule and initial weights. Positional arguments: see `GradientBasedLearner`.

    Args:
        steps: Number of inner steps, each on the full support set.
        hidden: Number of units in the LSTM that reads the gradient and the loss.
        transductive: Normalise queries with their batch statistics.

    Example:
        >>> from handful import Mlp, Schedule, Sinusoids, train
        >>> model = MetaLstm(Mlp(1), (40,), ways=1, steps=3)
        >>> train(model, Sinusoids(), Schedule(steps=2)).finished
        True
    """

    def __init__(
        self,
        backbone: nn.Module,
        shape: tuple[int, ...] | None = None,
        ways: int = 5,
        *,
        steps: int = 12,
        hidden: int = 20,
        transductive: bool = False,
    ) -> None:
        super().__init__(backbone, shape, ways, transductive)
        require(steps > 0, f"steps must be positive, got {steps}.")
        require(hidden > 0, f"hidden must be positive, got {hidden}.")
        self.steps = steps
        self.reader = nn.Linear(4 + hidden, 4 * hidden)
        # The forget and input gates, from the reader's state, the weight and their previous values.
        self.gates = nn.Linear(hidden + 1, 2)
        self.feedback = nn.Parameter(torch.empty(2, 1))
        with torch.no_grad():
            for parameter in (*self.reader.parameters(), self.gates.weight, self.feedback):
                parameter.uniform_(-0.01, 0.01)
            self.gates.bias.uniform_(4, 5)[1].neg_()  # Forget gate near 1, input gate near 0.

    def adapt_weights(self, support: Support, extra_loss: ExtraLoss | None = None) -> TaskWeights:
        initial = self.get_initial_weights()
        compute_losses = self._build_inner_loss(support, extra_loss)
        weights = flatten_weights(initial).expand(len(support.x), -1)
        reader = CoordinateLstm(self.reader, self.gates.weight[:, :-1], weights.numel())
        gates = weights.new_zeros(2, weights.numel())

        recorded_losses = []

        def record_losses(task_weights: TaskWeights) -> Tensor:
            recorded_losses.append(compute_losses(task_weights))
            return recorded_losses[-1]

        for _ in range(self.steps):
            gradients = compute_task_gradients(
                record_losses, unflatten_weights(weights.detach(), initial)
            )
            gradient = torch.cat(
                [tensor.reshape(len(weights), -1) for tensor in gradients.values()], 1
            )
            loss = (
                tensor[:, None].expand_as(gradient)
                for tensor in encode_magnitude_and_sign(recorded_losses.pop().detach())
            )
            readout = reader.step(
                torch.stack([*encode_magnitude_and_sign(gradient), *loss]).flatten(1)
            )
            gates = self._compute_gates(readout, weights.reshape(1, -1), gates)
            forget_gate, input_gate = gates.view(2, *weights.shape)
            weights = forget_gate * weights - input_gate * gradient
        return unflatten_weights(weights, initial)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        if not supports_grouped_conv4(self):
            return super().loss(episode)
        support = episode.support
        self.update_running_statistics(support)
        reference = None if self.traits.transductive else support.x
        outputs = run_grouped_conv4(self, self.adapt_weights(support), episode.queries, reference)
        return {"main": compute_row_losses(outputs, episode.targets).mean()}

    def _build_inner_loss(
        self, support: Support, extra_loss: ExtraLoss | None
    ) -> Callable[[TaskWeights], Tensor]:
        """Return the function of `build_support_loss`, using the grouped Conv4 where supported."""
        if extra_loss or not supports_grouped_conv4(self):
            return self.build_support_loss(support, extra_loss)
        if not support.y.is_floating_point():
            self.require_ways(support.ways)
        x = support.x
        y = support.y
        support_weights = compute_support_weights(support) * support.labelled
        return lambda weights: (
            compute_row_losses(run_grouped_conv4(self, weights, x), y) * support_weights
        ).mean(1)

    def _compute_gates(self, readout: Tensor, weights: Tensor, previous_gates: Tensor) -> Tensor:
        """Return the gates [2, E * P], summed at full precision: the forget gate is near 1."""
        preactivations = readout + self.gates.bias[:, None]
        return (
            preactivations + self.gates.weight[:, -1:] * weights + self.feedback * previous_gates
        ).sigmoid()
