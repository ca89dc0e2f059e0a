"""The 640-wide ResNet-12 of MetaOptNet (Lee et al., 2019), which most later papers use.

Pooling comes before a block's last activation, which saves time and changes no output.
"""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.modes import promote_to_float32
from handful.research.networks.conv4 import initialise_he_normal
from handful.utils.errors import require

_NEGATIVE_SLOPE = 0.1
# DropBlock's rate increases linearly to its final value over this many batches.
_RAMP_BATCHES = 40_000


def drop_blocks(maps: Tensor, drop_rate: Tensor, block_size: int) -> Tensor:
    """Apply DropBlock (Ghiasi et al., 2018): zero about `drop_rate` of `maps` [n, C, H, W].

    The zeroed regions are squares of side `block_size`.
    """
    image_count, channels, height, width = maps.shape
    block_size = min(block_size, height, width)
    rows = height - block_size + 1
    columns = width - block_size + 1
    probability = drop_rate * (height * width) / (block_size**2 * rows * columns)
    corners = torch.rand(image_count, channels, rows, columns, device=maps.device) < probability
    mask = 1 - F.max_pool2d(F.pad(corners.float(), [block_size - 1] * 4), block_size, stride=1)
    return maps * (mask / mask.mean().clamp_min(1e-6)).to(maps.dtype)


def _build_conv_norm(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, 1, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


class _Block(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, pool: bool, drop: float, block_size: int
    ) -> None:
        """Build a residual block. A `block_size` of 0 selects dropout instead of DropBlock."""
        super().__init__()
        self.layers = nn.Sequential(
            *_build_conv_norm(in_channels, out_channels, 3),
            nn.LeakyReLU(_NEGATIVE_SLOPE),
            *_build_conv_norm(out_channels, out_channels, 3),
            nn.LeakyReLU(_NEGATIVE_SLOPE),
            *_build_conv_norm(out_channels, out_channels, 3),
        )
        self.shortcut = nn.Sequential(*_build_conv_norm(in_channels, out_channels, 1))
        self.pool = pool
        self.drop = drop
        self.block_size = block_size

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers(x) + self.shortcut(x)
        x = F.leaky_relu(F.max_pool2d(x, 2) if self.pool else x, _NEGATIVE_SLOPE)
        if not (self.training and self.drop):
            return x
        if not self.block_size:
            return F.dropout(x, self.drop)
        # This counter is on the device and in the checkpoint, so it is correct in CUDA graph
        # replays and resumed runs.
        batch_count = self.shortcut.get_buffer("1.num_batches_tracked")
        return drop_blocks(
            x, self.drop * (batch_count / _RAMP_BATCHES).clamp_max(1), self.block_size
        )


class WideResNet12(nn.Module):
    """Four residual blocks with leaky ReLU, of 64, 160, 320 and 640 filters by default.

    Args:
        width: Number of filters in the first block; the others have 2.5, 5 and 10 times as many.
        output: `mean` averages the last feature map, `flat` flattens it as in MetaOptNet, and
            `maps` returns it unchanged.
        pools: Number of blocks with max pooling. DeepBDC uses 3.
        drop: The drop rate after each block in training: dropout after the first two, DropBlock
            after the last two.
        block_size: The side of DropBlock's squares. The papers use 2 for CIFAR.

    Example:
        >>> WideResNet12()(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 640])
        >>> WideResNet12(width=8, output="maps")(torch.rand(2, 3, 84, 84)).shape
        torch.Size([2, 80, 5, 5])
    """

    def __init__(
        self,
        channels: int = 3,
        *,
        width: int = 64,
        output: Literal["mean", "flat", "maps"] = "mean",
        pools: int = 4,
        drop: float = 0.1,
        block_size: int = 5,
    ) -> None:
        super().__init__()
        require(width > 0, f"width must be positive, got {width}.")
        require(block_size > 0, f"block_size must be positive, got {block_size}.")
        require(0 <= pools <= 4, f"pools must be from 0 to 4, got {pools}.")
        require(0 <= drop < 1, f"drop must be from 0 to below 1, got {drop}.")
        widths = pairwise([channels, width, width * 5 // 2, 5 * width, 10 * width])
        self.blocks = nn.Sequential(
            *(
                _Block(*sizes, index < pools, drop, block_size if index >= 2 else 0)
                for index, sizes in enumerate(widths)
            )
        )
        self.output = output
        initialise_he_normal(self)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        maps = promote_to_float32(self.blocks(images))
        if self.output == "maps":
            return maps
        return maps.mean((2, 3)) if self.output == "mean" else maps.flatten(1)
