"""Networks without convolutions."""

from itertools import pairwise

from torch import nn

from handful.utils.errors import require


class Mlp(nn.Sequential):
    """Maps vectors [n, inputs] to `width` features through `depth` linear layers with ReLU.

    Example:
        >>> import torch
        >>> Mlp(1, width=40)(torch.rand(10, 1)).shape
        torch.Size([10, 40])
    """

    def __init__(self, inputs: int, *, width: int = 40, depth: int = 2) -> None:
        require(width > 0, f"width must be positive, got {width}.")
        require(depth > 0, f"depth must be positive, got {depth}.")
        sizes = pairwise([inputs, *[width] * depth])
        super().__init__(*(layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())))


class Pixels(nn.Flatten):
    """Flattens an image and uses its pixels as features, as in the MANN paper."""

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
