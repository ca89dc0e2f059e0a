"""Faster CPU training kernels for Relation Net's two blocks, which run on all class-query pairs.

Outputs, gradients and running statistics equal those of the standard layers.

Shapes: E episodes, Q queries, N classes, and maps [H, W, C].
"""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.modes import promote_to_float32
from handful.research.networks.fused_stem import update_batch_norm_buffers
from handful.research.networks.shared_statistics import (
    compute_gain_and_shift,
    get_shared_statistics,
)


def is_training_on_cpu(x: Tensor, norm: nn.Module) -> bool:
    """Return whether `norm` is a standard `BatchNorm2d` in training mode and `x` is on the CPU."""
    return type(norm) is nn.BatchNorm2d and norm.training and norm.track_running_stats and x.is_cpu


def sum_pairs(classes: Tensor, queries: Tensor) -> Tensor:
    """Add all pairs of `classes` [E, N, H, W, C] and `queries` [E, Q, H, W, C].

    Returns feature maps [E * Q * N, C, H, W].
    """
    return (classes.unsqueeze(1) + queries.unsqueeze(2)).flatten(0, 2).permute(0, 3, 1, 2)


def normalise_pairs(classes: Tensor, queries: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Compute `norm(sum_pairs(classes, queries))`, possibly without an odd last row or column.

    Pooling discards that row or column anyway. The statistics of the sums follow from those of
    their terms, so the N + Q terms are normalised instead of the N * Q sums.
    """
    if not is_training_on_cpu(classes, norm):
        return norm(sum_pairs(classes, queries))
    dtype = classes.dtype
    shared = get_shared_statistics()
    classes = promote_to_float32(classes)
    queries = promote_to_float32(queries)
    if shared and shared.frozen:
        statistics = shared.getters[id(norm.weight)]()
    else:
        statistics = _compute_pair_statistics(classes, queries)
        mean, variance = statistics.detach()
        update_batch_norm_buffers(norm, mean, variance, classes[..., 0].numel() * queries.shape[1])
        if shared:
            shared.getters[id(norm.weight)] = lambda: statistics
    gain, shift = compute_gain_and_shift(
        statistics, weight=norm.weight, bias=norm.bias, eps=norm.eps
    )
    height, width = (side - side % 2 for side in classes.shape[2:4])
    classes, queries = (term[:, :, :height, :width] * gain for term in (classes, queries))
    return sum_pairs((classes + shift).to(dtype), queries.to(dtype))


def _compute_pair_statistics(classes: Tensor, queries: Tensor) -> Tensor:
    """Return the mean and variance [2, C] of all pairwise sums.

    The variance is the sum of the variances within `classes`, within `queries`, and between the
    episodes and spatial positions.
    """
    dims = (0, 1, 2, 3)
    centres = [term.mean(1, True) for term in (classes, queries)]
    summed_centres = centres[0] + centres[1]
    mean = summed_centres.mean(dims)
    deviations = (classes - centres[0], queries - centres[1], summed_centres - mean)
    return torch.stack(
        [mean, torch.stack([term.square().mean(dims) for term in deviations]).sum(0)]
    )


def supports_dense_convolution(x: Tensor, conv: nn.Conv2d) -> bool:
    """Return whether `x` is 2x2 and `conv` has a padding and a stride of 1."""
    return x.shape[2:] == (2, 2) and conv.padding == conv.stride == (1, 1)


def convolve_dense(x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a padded 3x3 convolution of 2x2 maps as a matrix product, skipping padding taps.

    At each position, 5 of the 9 taps would fall on padding.
    """
    filters = filters.permute(0, 2, 3, 1)
    corners = [filters[:, 1 - i : 3 - i, 1 - j : 3 - j] for i, j in product(range(2), repeat=2)]
    rows = x.permute(0, 2, 3, 1).flatten(1)
    outputs = F.linear(
        rows, torch.cat(corners).flatten(1), None if bias is None else bias.repeat(4)
    )
    return outputs.unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2)
