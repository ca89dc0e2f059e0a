"""The inner loop: runs any network with per-task weights, and takes gradient steps on them.

Only the forward pass is vmapped; `autograd.grad` is called outside it. Differentiating through
`vmap(grad(...))` instead gives slightly wrong meta-gradients with normalisation layers.

Shapes: E tasks, n rows.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from handful.research.episodes.modes import disable_autocast
from handful.research.networks.shared_statistics import (
    compute_channel_statistics,
    normalise_with_statistics,
)
from handful.research.networks.task_convolution import convolve_per_task

# Parameter name to a tensor whose first dimension is the task.
type TaskWeights = dict[str, Tensor]
# The mean and variance [E, 2, channels] of each batch normalisation, in call order.
type Statistics = list[Tensor]

_task_mode: "ContextVar[TaskFunctionMode | None]" = ContextVar("task_mode", default=None)


def get_trainable_weights(
    network: nn.Module,
) -> dict[str, Tensor]:
    """Return the parameters of `network` that require gradients, by name."""
    return {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}


def expand_to_tasks(weights: Mapping[str, Tensor], task_count: int) -> TaskWeights:
    """Add a task dimension to `weights`. The results are views with per-task gradients."""
    return {name: tensor.expand(task_count, *tensor.shape) for name, tensor in weights.items()}


def flatten_weights(weights: Mapping[str, Tensor]) -> Tensor:
    """Concatenate `weights` into one vector [P]."""
    return torch.cat([tensor.flatten() for tensor in weights.values()])


def unflatten_weights(flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split `flat` [..., P] into weights [..., *shape] with the names and shapes of `like`."""
    segments = zip(like, flat.split([tensor.numel() for tensor in like.values()], -1), strict=True)
    return {name: tensor.reshape(flat.shape[:-1] + like[name].shape) for name, tensor in segments}


def run_tasks(
    network: nn.Module, weights: TaskWeights, x: Tensor, statistics: Statistics | None = None
) -> tuple[Tensor, Statistics]:
    """Run `network` on `x` [E, n, ...] with per-task `weights`; return outputs and statistics.

    Batch normalisation uses `statistics` if provided, and otherwise the batch statistics of each
    task. Running statistics are neither read nor written. Mixed precision applies only to
    `ConvBlock`, and only on a CPU.
    """

    def run_task(
        weights: TaskWeights, x: Tensor, fixed_statistics: Statistics
    ) -> tuple[Tensor, Statistics]:
        with TaskFunctionMode(fixed_statistics, use_bfloat16) as mode:
            token = _task_mode.set(mode)
            try:
                return torch.func.functional_call(network, weights, x), mode.used_statistics
            finally:
                _task_mode.reset(token)

    fixed_statistics = statistics or []
    use_bfloat16 = x.is_cpu and torch.is_autocast_enabled("cpu")
    # Fused attention and cuDNN's recurrent layers have no second derivative.
    with disable_autocast(x), sdpa_kernel(SDPBackend.MATH):
        try:
            return torch.vmap(run_task, randomness="different")(weights, x, fixed_statistics)
        except RuntimeError:  # vmap does not support some layers, such as nn.LSTM: loop over tasks.
            use_bfloat16 = False
        with torch.backends.cudnn.flags(enabled=False):
            results = []
            for index in range(len(x)):
                task_weights = {name: tensor[index] for name, tensor in weights.items()}
                results.append(
                    run_task(task_weights, x[index], [layer[index] for layer in fixed_statistics])
                )
    outputs, used_statistics = zip(*results, strict=True)
    return torch.stack(outputs), [
        torch.stack(layer) for layer in zip(*used_statistics, strict=True)
    ]


def compute_task_gradients(
    compute_losses: Callable[[TaskWeights], Tensor],
    weights: TaskWeights,
    *,
    second_order: bool = False,
) -> TaskWeights:
    """Return the per-task gradients of `compute_losses` [E] at `weights`, even under `no_grad`.

    With `second_order` the gradients are differentiable; otherwise they are constants.
    """
    second_order = second_order and torch.is_grad_enabled()
    inputs = weights
    if not second_order:
        inputs = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
    with torch.enable_grad():
        # Sum over tasks: a mean would divide each task's step by the task count.
        total = compute_losses(inputs).sum()
    with disable_autocast(total):
        gradients = torch.autograd.grad(
            total, list(inputs.values()), create_graph=second_order, materialize_grads=True
        )
    return dict(zip(inputs, gradients, strict=True))


def take_gradient_step(
    compute_losses: Callable[[TaskWeights], Tensor],
    weights: TaskWeights,
    rate: float,
    second_order: bool,
) -> TaskWeights:
    """Return `weights` after one gradient descent step of size `rate` on each task."""
    gradients = compute_task_gradients(compute_losses, weights, second_order=second_order)
    return {name: tensor.add(gradients[name], alpha=-rate) for name, tensor in weights.items()}


def compute_interpolation_loss(
    weights: Mapping[str, Tensor], targets: Mapping[str, Tensor]
) -> Tensor:
    """Return half the squared distance from `weights` to the constant `targets`.

    An SGD step on this loss with learning rate e interpolates a fraction e towards `targets`.
    """
    squares = [(tensor - targets[name].detach()).square().sum() for name, tensor in weights.items()]
    return torch.stack(squares).sum() / 2


def get_task_mode() -> "TaskFunctionMode | None":
    """Return the mode of the enclosing `run_tasks` call, or None. Layers use it for fast paths."""
    return _task_mode.get()


class TaskFunctionMode(TorchFunctionMode):
    """Overrides `conv2d` and `batch_norm` with per-task versions, leaving the network unmodified.

    Attributes:
        fixed_statistics: Statistics to use instead of the batch's; empty if there are none.
        used_statistics: The statistics of each batch normalisation run so far.
    """

    def __init__(self, fixed_statistics: Statistics, use_bfloat16: bool) -> None:
        super().__init__()
        self.fixed_statistics = fixed_statistics
        self.use_bfloat16 = use_bfloat16
        self.used_statistics: Statistics = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = {torch.conv2d: convolve_per_task, F.batch_norm: self._apply_batch_norm}.get(
            func, func
        )
        return func(*args, **(kwargs or {}))

    def resolve_statistics(self, compute_statistics: Callable[[], Tensor]) -> Tensor:
        """Record and return the next batch normalisation's statistics: fixed or computed."""
        if self.fixed_statistics:
            self.used_statistics.append(self.fixed_statistics[len(self.used_statistics)])
        else:
            self.used_statistics.append(compute_statistics())
        return self.used_statistics[-1]

    def _apply_batch_norm(self, x: Tensor, *_: Any, **settings: Any) -> Tensor:
        return normalise_with_statistics(
            x, self.resolve_statistics(lambda: compute_channel_statistics(x)), **settings
        )
