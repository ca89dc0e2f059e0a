"""Conv4 and its classifier with per-task weights, run as one network of grouped convolutions.

The tasks are concatenated along the channel dimension, so standard batch normalisation already
treats them independently. With few rows per task this is several times as fast as vmap. Its second
derivative is slow.

Shapes: E tasks, n rows, N classes.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.modes import disable_autocast, promote_to_float32
from handful.research.networks.conv4 import Conv4, ConvBlock
from handful.research.networks.gradient_based import GradientBasedLearner
from handful.research.networks.lstm import get_matmul_dtype
from handful.research.networks.shared_statistics import (
    compute_channel_statistics,
    compute_gain_and_shift,
)

_EXPECTED_LAYER_TYPES = [
    Conv4,
    nn.Sequential,
    *[ConvBlock, nn.Conv2d, nn.BatchNorm2d] * 4,
    nn.Linear,
]


def supports_grouped_conv4(
    learner: GradientBasedLearner,
) -> bool:
    """Return whether the network is a standard Conv4 with no replaced, hooked or frozen layer."""
    layers = [*learner.backbone.modules(), learner.classifier]
    return (
        [type(layer) for layer in layers] == _EXPECTED_LAYER_TYPES
        and not learner.backbone.grid
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
        and all(
            parameter.requires_grad for layer in layers for parameter in layer.parameters(False)
        )
    )


def run_grouped_conv4(
    learner: Any, weights: Mapping[str, Tensor], x: Tensor, reference: Tensor | None = None
) -> Tensor:
    """Return logits [E, n, N] for `x` [E, n, ...] under the per-task `weights`.

    Batch normalisation uses the statistics of `reference`, or those of `x` if it is None.
    """
    task_count = len(x)
    x = _merge_tasks_into_channels(x)
    if reference is not None:
        reference = _merge_tasks_into_channels(reference)
    # Half precision is faster only for large batches (the queries), and after the first block.
    matmul_dtype = get_matmul_dtype(x)
    with disable_autocast(x):
        for index, block in enumerate(learner.backbone.blocks):
            filters, weight, bias = (
                weights[f"backbone.blocks.{index}.{name}"].flatten(0, 1)
                for name in ("conv.weight", "norm.weight", "norm.bias")
            )
            filters = filters.contiguous(memory_format=torch.channels_last)
            geometry = (block.conv.stride, block.conv.padding, block.conv.dilation, task_count)
            affine = {"weight": weight, "bias": bias, "eps": block.norm.eps}
            if reference is None:
                x = F.conv2d(x, filters, None, *geometry)
                x = F.batch_norm(x, None, None, training=True, **affine)
            else:
                reference = F.conv2d(reference, filters, None, *geometry)
                gain, shift = compute_gain_and_shift(
                    compute_channel_statistics(reference), **affine
                )
                x = x.to(matmul_dtype) if index else x
                scaled = (filters * gain[:, None, None, None]).to(x.dtype)
                x = F.conv2d(x, scaled, shift.to(x.dtype), *geometry)
                reference = block.activate(reference * gain[:, None, None] + shift[:, None, None])
            x = block.activate(x)
        features = promote_to_float32(x).unflatten(1, (task_count, -1)).flatten(2).transpose(0, 1)
        bias = weights["classifier.bias"]
        weight = weights["classifier.weight"]
        return torch.baddbmm(bias.unsqueeze(1), features, weight.mT)


def _merge_tasks_into_channels(x: Tensor) -> Tensor:
    """Reshape [E, n, C, H, W] to [n, E * C, H, W], in channels-last format even for one channel."""
    pixels = x.permute(1, 3, 4, 0, 2).flatten(3).clone(memory_format=torch.contiguous_format)
    return pixels.permute(0, 3, 1, 2)
