"""Batch normalisation followed by a per-task gain and shift (FiLM).

In CPU training, these passes over the feature map take as long as the convolution before them. The
fused kernel folds the modulation into the normalisation's gain and shift, so it needs no separate
pass, forward or backward. It also packs several positions into one row, because torch's kernels are
slow on short rows. Outputs, gradients and running statistics equal those of the two layers.

Shapes: T tasks, C channels, R rows for each task, of L positions each.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from handful.research.networks.fused_stem import update_batch_norm_buffers
from handful.research.networks.inner_loop import get_task_mode
from handful.research.networks.shared_statistics import get_shared_statistics

# A layer's gamma and beta, each [T, C]. A task's images are consecutive.
type Film = tuple[Tensor, Tensor]

_VALUES_PER_ROW = 128
# Minimum element counts for the fused kernel. Below them, its additional small operations cost more
# than the passes that it saves.
MIN_VALUES = 600_000
MIN_MODULATED_VALUES = 200_000


def apply_modulated_norm(x: Tensor, norm: Any, film: Film | None = None) -> Tensor:
    """Apply the batch normalisation `norm` to `x` [n, C, H, W], then `film` if provided."""
    if not _supports_fused_kernel(x, norm, MIN_MODULATED_VALUES if film else MIN_VALUES):
        return _modulate(norm(x), film) if film else norm(x)
    weight = norm.weight[None]
    bias = norm.bias[None]
    if film:
        weight = weight * film[0]
        bias = torch.addcmul(film[1], bias, film[0])
    return _TaskNorm.apply(x, weight, bias, norm)


def _supports_fused_kernel(x: Tensor, norm: nn.Module, min_numel: int) -> bool:
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.track_running_stats
        and x.is_cpu
        and not (get_task_mode() or get_shared_statistics())
        and x.numel() >= min_numel
    )


def _modulate(x: Tensor, film: Film) -> Tensor:
    gamma, beta = (tensor.to(x.dtype)[:, None] for tensor in film)
    # As [tasks, positions, channels], the broadcast runs along contiguous memory.
    positions = x.permute(0, 2, 3, 1)
    modulated = torch.addcmul(beta, positions.reshape(len(gamma), -1, x.shape[1]), gamma)
    return modulated.view(positions.shape).permute(0, 3, 1, 2)


class _TaskNorm(torch.autograd.Function):
    """Batch normalisation with statistics over all tasks and a per-task weight and bias [T, C]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        task_count, channels = weight.shape
        sample_count = x.numel() // channels
        positions_per_row = math.gcd(
            sample_count // task_count, max(_VALUES_PER_ROW // channels, 1)
        )
        rows = x.permute(0, 2, 3, 1).reshape(task_count, -1, positions_per_row * channels)
        # Never read; it only sets the dtype of the results.
        placeholder = weight.new_zeros(positions_per_row * channels)
        mean, variance = torch.batch_norm_update_stats(
            rows.flatten(0, 1), placeholder, placeholder, 0
        )
        if positions_per_row > 1:
            between_variance, mean = torch.var_mean(
                mean.view(positions_per_row, -1), 0, correction=0
            )
            variance = between_variance.add_(
                variance.view(positions_per_row, -1).sum(0), alpha=1 / positions_per_row
            )
        update_batch_norm_buffers(norm, mean, variance, sample_count)
        inverse_std = (variance + norm.eps).rsqrt_()
        gain = weight * inverse_std
        ctx.save_for_backward(rows, gain, mean, inverse_std)
        shift = torch.addcmul(bias, gain, mean, value=-1)
        return _reshape_to_maps(_apply_affine(rows, gain, shift), x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, gain, mean, inverse_std = ctx.saved_tensors
        d_output = gradient.permute(0, 2, 3, 1).reshape(rows.shape)
        means = _tile_channels(rows, mean)
        inverse_stds = _tile_channels(rows, inverse_std)
        sums = [
            torch.ops.aten.native_batch_norm_backward.default(
                *task, inverse_stds, None, None, means, inverse_stds, True, 0, [False, True, True]
            )[1:]
            for task in zip(d_output, rows, strict=True)
        ]
        task_count, channels = gain.shape
        d_affine = torch.stack([tensor for pair in sums for tensor in pair])
        d_affine = d_affine.view(task_count, 2, -1, channels).sum(2)
        # The gradient terms that flow to all tasks through the variance and through the mean.
        slope, intercept = (d_affine * gain[:, None]).sum(0).div_(-rows.numel() / channels)
        slope = slope * inverse_std
        shift = torch.addcmul(intercept, slope, mean, value=-1)
        d_input = _apply_affine(rows.view(1, -1, rows.shape[2]), slope[None], shift[None]).view_as(
            rows
        )
        d_input.addcmul_(d_output, _tile_channels(rows, gain).to(rows.dtype)[:, None])
        return _reshape_to_maps(d_input, gradient), d_affine[:, 0], d_affine[:, 1], None


def _apply_affine(rows: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Apply `gain` and `shift` [T, C] to `rows` [T, R, L * C] at the precision of `gain`.

    `addcmul` would first round them to the dtype of `rows`.
    """
    result = torch.empty_like(rows)
    zeros = gain.new_zeros(rows.shape[2])
    placeholder = gain.new_empty(0)
    for x, task_gain, task_shift, out in zip(
        rows, _tile_channels(rows, gain), _tile_channels(rows, shift), result, strict=True
    ):
        torch.native_batch_norm(
            x, task_gain, task_shift, zeros, zeros, False, 0, 1, out=(out, placeholder, placeholder)
        )
    return result


def _tile_channels(rows: Tensor, by_channel: Tensor) -> Tensor:
    """Repeat `by_channel` [..., C] to the row length L * C."""
    return torch.cat([by_channel] * (rows.shape[2] // by_channel.shape[-1]), -1)


def _reshape_to_maps(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)
