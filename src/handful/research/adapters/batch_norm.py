"""Re-estimating batch normalization statistics on the support examples.

A learned comparison module, such as Relation Net's, works only on activations distributed like its
training data. The examples' statistics restore that distribution in any image domain and, unlike
query statistics, keep each prediction independent of the other queries.
"""

from collections.abc import Callable

import safetensors.torch
import torch
from torch import nn


def find_batch_norm_layers(module: nn.Module) -> list[nn.BatchNorm2d]:
    """Return the batch normalization layers of `module` that track running statistics."""
    return [
        layer
        for layer in module.modules()
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats
    ]


@torch.no_grad()
def estimate_batch_norm_statistics(module: nn.Module, run_forward: Callable[[], object]) -> None:
    """Set the running statistics of `module` to those of the batch that `run_forward` passes."""
    layers = find_batch_norm_layers(module)
    for layer in layers:
        layer.momentum = 1.0
        layer.training = True
    run_forward()
    for layer in layers:
        layer.training = False


def serialize_batch_norm_statistics(module: nn.Module) -> bytes:
    """Return the running means and variances of `module` in safetensors format."""
    statistics = {
        name: buffer
        for name, buffer in module.named_buffers()
        if name.endswith(("running_mean", "running_var"))
    }
    return safetensors.torch.save(statistics)


def load_batch_norm_statistics(module: nn.Module, statistics: bytes) -> None:
    """Load the output of `serialize_batch_norm_statistics` into `module`."""
    module.load_state_dict(safetensors.torch.load(statistics), strict=False)
