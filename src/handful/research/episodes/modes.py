"""Context managers for a network's evaluation mode, batch statistics and precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def use_evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Enable evaluation mode and disable gradients. Restore each layer's mode on exit."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def use_batch_statistics(module: nn.Module) -> Iterator[None]:
    """Make batch norm layers in evaluation mode use batch statistics, without tracking them."""
    eval_mode_layers = [
        layer
        for layer in module.modules()
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
        and layer.track_running_stats
        and not layer.training
    ]
    for layer in eval_mode_layers:
        layer.training = True
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in eval_mode_layers:
            layer.training = False
            layer.track_running_stats = True


def promote_to_float32(x: Tensor) -> Tensor:
    """Cast a half-precision tensor to float32. Return float32 and float64 tensors unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def disable_autocast(reference: Tensor) -> torch.autocast:
    """Disable mixed precision, which is too coarse for distances, on the device of `reference`."""
    return torch.autocast(reference.device.type, enabled=False)
