"""Reptile (Nichol, Achiam and Schulman, 2018; arXiv:1803.02999).

Train on a task for a few steps, and move the initial weights towards the result. The loss is half
the squared distance to the mean adapted weights, so SGD on it is the paper's update. Training uses
no queries.

Departures from the paper:
- The tasks of a step run in parallel from one Adam state, and their states are then averaged. The
  reference code passes the state sequentially from task to task.
- Inductive queries are normalised with the support statistics, not batched with the supports.
- The inner loss is class-balanced, which has no effect when class sizes are equal.
"""

from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.networks.gradient_based import ExtraLoss, GradientBasedLearner
from handful.research.networks.inner_loop import (
    TaskWeights,
    compute_interpolation_loss,
    compute_task_gradients,
    expand_to_tasks,
    take_gradient_step,
)
from handful.utils.errors import require

_BETA2 = 0.999
_EPSILON = 1e-8


class Reptile(GradientBasedLearner):
    """First-order meta-learning. Positional arguments: see `GradientBasedLearner`.

    Args:
        rate: The inner learning rate.
        optimiser: Adam without momentum, whose state persists throughout training; or SGD.
        steps, batch: Number of inner steps, and their mini-batch size, in training.
        test_steps, test_batch: Number of inner steps, and their mini-batch size, in evaluation.
        transductive: Normalise queries with their batch statistics.

    Example:
        >>> from handful import Mlp, Schedule, Sinusoids, train
        >>> model = Reptile(Mlp(1), (40,), ways=1, optimiser="sgd")
        >>> train(model, Sinusoids(), Schedule(steps=2)).finished
        True
    """

    updates: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        shape: tuple[int, ...] | None = None,
        ways: int = 5,
        *,
        rate: float = 1e-3,
        optimiser: Literal["adam", "sgd"] = "adam",
        steps: int = 5,
        batch: int = 10,
        test_steps: int = 50,
        test_batch: int = 5,
        transductive: bool = False,
    ) -> None:
        super().__init__(backbone, shape, ways, transductive)
        require(rate > 0, f"rate must be positive, got {rate}.")
        require(steps > 0, f"steps must be positive, got {steps}.")
        require(batch > 0, f"batch must be positive, got {batch}.")
        require(test_batch > 0, f"test_batch must be positive, got {test_batch}.")
        require(test_steps >= 0, f"test_steps must not be negative, got {test_steps}.")
        self.rate = rate
        self.optimiser = optimiser
        self.train_schedule = (steps, batch)
        self.test_schedule = (test_steps, test_batch)
        self.register_buffer("updates", torch.tensor(0.0))
        self.squares = nn.Module()  # Adam's running mean of each squared gradient.
        for name, tensor in self.get_initial_weights().items():
            self.squares.register_buffer(_to_buffer_name(name), torch.zeros_like(tensor))

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        self.update_running_statistics(episode.support)
        results = self.adapt_weights(episode.support)
        means = {name: tensor.mean(0) for name, tensor in results.items()}
        return {"main": compute_interpolation_loss(self.get_initial_weights(), means)}

    @torch.no_grad()
    def adapt_weights(self, support: Support, extra_loss: ExtraLoss | None = None) -> TaskWeights:
        steps, batch_size = self.train_schedule if self.training else self.test_schedule
        task_count, row_count = support.y.shape[:2]
        weights = expand_to_tasks(self.get_initial_weights(), task_count)
        second_moments = {name: self.squares.get_buffer(_to_buffer_name(name)) for name in weights}
        batches = build_mini_batches(row_count, min(batch_size, row_count), steps, support.x.device)
        for step, rows in enumerate(batches):
            compute_losses = self.build_support_loss(support, extra_loss, rows)
            if self.optimiser == "sgd":
                weights = take_gradient_step(compute_losses, weights, self.rate, second_order=False)
                continue
            # Adam's bias correction for the second moment.
            correction = (1 - _BETA2 ** (self.updates + step + 1)).sqrt()
            rate = -self.rate * correction
            epsilon = _EPSILON * correction
            for name, gradient in compute_task_gradients(compute_losses, weights).items():
                second_moments[name] = torch.lerp(gradient.square(), second_moments[name], _BETA2)
                direction = gradient / second_moments[name].sqrt().add_(epsilon)
                weights[name] = direction.mul_(rate).add_(weights[name])
        if self.training and self.optimiser == "adam":
            self.updates += steps
            for name, tensor in second_moments.items():
                self.squares.get_buffer(_to_buffer_name(name)).copy_(tensor.mean(0))
        return weights


@lru_cache(maxsize=32)
def build_mini_batches(row_count: int, batch_size: int, steps: int, device: torch.device) -> Tensor:
    """Return row indices [steps, batch_size], shuffled deterministically in each epoch."""
    generator = torch.Generator().manual_seed(0)
    epochs = [
        torch.randperm(row_count, generator=generator)
        for _ in range(steps * batch_size // row_count + 1)
    ]
    return torch.cat(epochs)[: steps * batch_size].view(steps, batch_size).to(device)


def _to_buffer_name(name: str) -> str:
    """Return the parameter `name` without dots, which buffer names cannot contain."""
    return name.replace(".", "/")
