"""Batch normalisation with the statistics of another batch, differentiable in both batches."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from handful.research.episodes.modes import disable_autocast, promote_to_float32

_active_mode: "ContextVar[SharedStatistics | None]" = ContextVar("shared_statistics", default=None)


def compute_channel_statistics(x: Tensor) -> Tensor:
    """Return the per-channel mean and variance [2, C] of `x` [n, C, ...]."""
    x = promote_to_float32(x).movedim(1, -1)
    dims = tuple(range(x.ndim - 1))
    mean = x.mean(dims)
    return torch.stack([mean, (x - mean).square().mean(dims)])


def compute_convolution_statistics(x: Tensor, conv: Any) -> Tensor:
    """Return `compute_channel_statistics(conv(x))`, from the covariance of the input patches."""
    patches = F.pad(promote_to_float32(x), [conv.padding[1]] * 2 + [conv.padding[0]] * 2)
    for dim, size, stride in zip((2, 3), conv.kernel_size, conv.stride, strict=True):
        patches = patches.unfold(dim, size, stride)
    filters = conv.weight.flatten(1)
    patches = patches.permute(1, 4, 5, 0, 2, 3).reshape(filters.shape[1], -1)
    mean = patches.mean(1, keepdim=True)
    centred = patches - mean
    with disable_autocast(x):
        covariance = centred @ centred.T / patches.shape[1]
        variance = (filters @ covariance * filters).sum(1).clamp_min(0)
        return torch.stack([(filters @ mean)[:, 0], variance])


def compute_gain_and_shift(
    statistics: Any, *, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
) -> tuple[Tensor, Tensor]:
    """Return batch normalisation as a per-channel affine map. Accepts `F.batch_norm`'s keywords."""
    mean, variance = statistics
    gain = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    return gain, (0 if bias is None else bias) - mean * gain


def normalise_with_statistics(x: Tensor, statistics: Tensor, **settings: Any) -> Tensor:
    """Apply batch normalisation with `statistics` [2, C] and `F.batch_norm`'s keywords."""
    return _apply_affine(x, *compute_gain_and_shift(statistics, **settings))


def _apply_affine(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    gain, shift = (tensor.to(x.dtype).view(-1, *[1] * (x.ndim - 2)) for tensor in (gain, shift))
    return (x * gain).add_(shift)


def get_shared_statistics() -> "SharedStatistics | None":
    """Return the active `SharedStatistics` mode, or None."""
    return _active_mode.get()


class SharedStatistics(TorchFunctionMode):
    """Records each layer's batch statistics until `freeze`, then reuses them for later batches.

    Attributes:
        getters: Maps the `id` of a layer's weight to a function that returns the statistics of its
            last recorded batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.frozen = False
        self.getters: dict[int, Callable[[], Tensor]] = {}

    def __enter__(self) -> Self:
        self._token = _active_mode.set(self)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception_info: Any) -> None:
        _active_mode.reset(self._token)
        super().__exit__(*exception_info)  # type: ignore[no-untyped-call]

    def freeze(self) -> None:
        """Normalise all later batches with the statistics recorded so far."""
        self.frozen = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        layer = id(kwargs["weight"])
        if self.frozen:
            return normalise_with_statistics(args[0], self.getters[layer](), **kwargs)
        if kwargs["training"]:
            outputs, self.getters[layer] = normalise_batch(*args, **kwargs)
            return outputs
        # A layer in evaluation mode uses its running statistics.
        self.getters[layer] = partial(torch.stack, args[1:])
        return func(*args, **kwargs)


def normalise_batch(
    x: Tensor, *running: Tensor | None, **settings: Any
) -> tuple[Tensor, Callable[[], Tensor]]:
    """Run `F.batch_norm` in training mode; return its output and a getter of the statistics.

    The getter's result is differentiable in `x`, and needs no second pass over `x`.
    """
    weight, bias, momentum, eps = (settings[key] for key in ("weight", "bias", "momentum", "eps"))
    running_mean, running_var = running
    outputs, mean, inverse_std = torch.native_batch_norm(
        x, weight, bias, running_mean, running_var, True, momentum, eps
    )
    statistics = torch.stack([mean, inverse_std.pow(-2) - eps]).detach()
    return outputs, partial(_PrecomputedStatistics.apply, x, statistics)


class _PrecomputedStatistics(torch.autograd.Function):
    """Gives precomputed `statistics` the gradient of `compute_channel_statistics(x)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, statistics: Tensor) -> Tensor:
        ctx.save_for_backward(x, statistics)
        return statistics.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, (mean, _) = ctx.saved_tensors
        d_mean, d_variance = gradient * (x.shape[1] / x.numel())
        slope = 2 * d_variance
        return _apply_affine(x, slope, d_mean - slope * mean), None
