"""TADAM's ResNet-12, whose twelve convolutions can each be modulated (FiLM)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.networks.modulated_norm import Film, apply_modulated_norm
from handful.utils.errors import require


def initialise_tadam_weights(
    network: nn.Module,
) -> None:
    """Initialise `network` as TADAM's reference code does.

    Weights have a tenth of He's variance by fan-out and biases are zero. Batch normalisation gets
    the reference code's `eps` and `momentum`.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out").detach().mul_(0.1**0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.eps = 1e-3
            layer.momentum = 0.05


class _Layer(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False
        )
        super().__init__(conv, nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor, film: Film | None = None) -> Tensor:
        conv, norm = self
        # With one channel the memory format is ambiguous, and torch would select the slower one.
        if x.shape[1] == 1:
            x = x[:, 0, ..., None].permute(0, 3, 1, 2)
        return apply_modulated_norm(conv(x), norm, film)


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        sizes = (in_channels, out_channels, out_channels)
        self.layers = nn.ModuleList(_Layer(size, out_channels, 3) for size in sizes)
        self.shortcut = _Layer(in_channels, out_channels, 1)

    def forward(self, x: Tensor, films: Sequence[Film | None]) -> Tensor:
        shortcut = self.shortcut(x)
        for layer, film in zip(self.layers, films, strict=True):
            x = layer(x, film)
            x = F.silu(x + shortcut if layer is self.layers[-1] else x)
        return x


class ResNet12(nn.Module):
    """Four residual blocks with swish, average-pooled into `8 * width` features.

    The later, 640-wide network of the same name is `WideResNet12`.

    Args:
        width: Number of filters in the first block; each later block doubles it.
        original: Use the weight initialisation and batch normalisation constants of TADAM's
            reference code.

    Example:
        >>> import torch
        >>> ResNet12(width=16)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 128])
    """

    def __init__(self, channels: int = 3, *, width: int = 64, original: bool = False) -> None:
        super().__init__()
        require(width > 0, f"width must be positive, got {width}.")
        widths = [width * 2**block for block in range(4)]
        self.blocks = nn.ModuleList(_Block(*sizes) for sizes in pairwise([channels, *widths]))
        self.film_widths = [size for size in widths for _ in range(3)]
        if original:
            initialise_tadam_weights(self)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, films: Sequence[Film] | None = None) -> Tensor:
        layers: Sequence[Film | None] = [None] * 12 if films is None else films
        x = images
        for index, block in enumerate(self.blocks):
            x = block(F.max_pool2d(x, 2) if index else x, layers[3 * index : 3 * index + 3])
        return x.mean((2, 3))
