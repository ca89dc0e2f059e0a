"""The first block's 3x3 convolution, batch normalisation, ReLU and pooling, fused for training.

On a CPU, memory traffic for the first feature map dominates a training step, so this kernel never
materialises that map. The convolution is linear in the 4x4 pixels under a pooling window. The map's
mean and variance therefore follow from the covariance of those pixels, and the normalisation folds
into the weights. The product and the pooling then run in chunks that fit the CPU cache. Outputs,
gradients and running statistics equal those of the four separate layers.

Shapes: 4 corners of a pooling window, M windows, K pixel values under a window, F filters.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.modes import disable_autocast
from handful.research.networks.inner_loop import get_task_mode
from handful.research.networks.shared_statistics import get_shared_statistics

# Up to this many input channels, a filter covers fewer values than there are filters.
MAX_STEM_CHANNELS = 3
_WINDOWS_PER_CHUNK = 4096


def supports_fused_stem(images: Tensor, norm: nn.Module) -> bool:
    """Return whether `run_fused_stem` applies to `images` and `norm`."""
    _, channels, height, width = images.shape
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.track_running_stats
        and images.is_cpu
        and not get_task_mode()
        and not images.requires_grad
        and channels <= MAX_STEM_CHANNELS
        and height % 2 == width % 2 == 0
    )


def run_fused_stem(images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """Compute `max_pool2d(relu(norm(conv(images))), 2)` for a `conv` without bias."""
    padded = F.pad(images.contiguous(), [int(conv.padding[0])] * 4)
    image_count = len(images)
    height = padded.shape[2] - 2
    width = padded.shape[3] - 2
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
    with disable_autocast(images):
        windows = _extract_windows(padded)
        filters = _build_corner_filters(conv.weight)
        moments = windows @ windows.T / windows.shape[1]
        window_mean = moments[-1, :-1]
        covariance = moments[:-1, :-1] - window_mean.outer(window_mean)
        between_corner_variance, mean = torch.var_mean(filters @ window_mean, 0, correction=0)
        variance = (
            (filters @ covariance * filters).sum(2).mean(0) + between_corner_variance
        ).clamp_min(0)
        update_batch_norm_buffers(norm, mean, variance, image_count * height * width)
        if shared := get_shared_statistics():
            shared.getters[id(norm.weight)] = lambda: torch.stack([mean, variance])
        gain = norm.weight * torch.rsqrt(variance + norm.eps)
        bias = (norm.bias - mean * gain).repeat(1, 4)
        folded = torch.cat([(filters * gain[:, None]).flatten(0, 1).T, bias])
        pooled = _PooledProduct.apply(windows.to(dtype), folded.to(dtype))
    return pooled.view(image_count, height // 2, width // 2, -1).permute(0, 3, 1, 2)


def _extract_windows(padded: Tensor) -> Tensor:
    """Return the pixels under each pooling window [K + 1, M], with a row of ones for the bias."""
    image_count, channels, height, width = padded.shape
    windows = padded.new_ones(16 * channels + 1, image_count, height // 2 - 1, width // 2 - 1)
    taps = windows[:-1].unflatten(0, (channels, 4, 4))
    for row, column in product(range(4), repeat=2):
        tap = padded[..., row : row + height - 3 : 2, column : column + width - 3 : 2]
        taps[:, row, column] = tap.transpose(0, 1)
    return windows.flatten(1)


def _build_corner_filters(weight: Tensor) -> Tensor:
    """Zero-pad the 3x3 filters into each corner of a 4x4 window: [4, F, K]."""
    corners = product(range(2), repeat=2)
    padded = [F.pad(weight, (left, 1 - left, top, 1 - top)) for top, left in corners]
    return torch.stack(padded).flatten(2)


@torch.no_grad()
def update_batch_norm_buffers(norm: Any, mean: Tensor, variance: Tensor, sample_count: int) -> None:
    """Update the running statistics of `norm` from a batch of `sample_count` values per channel."""
    norm.num_batches_tracked += 1
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    # Write through `.data`, bypassing autograd as `nn.BatchNorm2d` does: an earlier forward pass
    # may have saved these tensors.
    norm.running_mean.data.lerp_(mean, momentum)
    norm.running_var.data.lerp_(variance * sample_count / (sample_count - 1), momentum)


class _PooledProduct(torch.autograd.Function):
    """Multiplies windows [K, M] by weights [K, 4 * F], then applies max pooling and ReLU: [M, F].

    The backward pass recomputes the products instead of storing them. Where all four corners are
    negative, the output is zero and no corner receives a gradient.
    """

    @staticmethod
    def forward(ctx: Any, windows: Tensor, weights: Tensor) -> Tensor:
        pooled = windows.new_empty(windows.shape[1], weights.shape[1] // 4)
        for chunk, output in zip(
            windows.split(_WINDOWS_PER_CHUNK, 1), pooled.split(_WINDOWS_PER_CHUNK), strict=True
        ):
            pairs = torch.maximum(*(chunk.contiguous().T @ weights).chunk(2, 1))
            torch.maximum(*pairs.chunk(2, 1), out=output).relu_()
        ctx.save_for_backward(windows, weights, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        windows, weights, pooled = ctx.saved_tensors
        d_weights = weights.new_zeros((), dtype=torch.promote_types(weights.dtype, torch.float32))
        chunks = (tensor.split(_WINDOWS_PER_CHUNK) for tensor in (windows.T, pooled, gradient))
        for chunk, maxima, d_pooled in zip(*chunks, strict=True):
            chunk = chunk.T.contiguous()
            is_maximum = (chunk.T @ weights.detach()).unflatten(1, (4, -1)).ge_(maxima.unsqueeze(1))
            # Corners tie where the image is constant; the gradient is divided equally among them.
            tie_counts = torch.add(
                *torch.add(*is_maximum.flatten(1).chunk(2, 1)).chunk(2, 1)
            ).clamp_min_(1)
            d_products = is_maximum.mul_((d_pooled / tie_counts).unsqueeze(1))
            d_weights = d_weights + (chunk @ d_products.flatten(1)).to(d_weights.dtype)
        return None, d_weights.to(weights.dtype)
