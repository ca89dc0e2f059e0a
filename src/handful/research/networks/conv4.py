"""Conv4 (Vinyals et al., 2016): four blocks of convolution, normalisation, ReLU and pooling.

Two optimisations leave the output unchanged: pooling precedes ReLU, and the convolutions have no
bias, because batch normalisation would cancel it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.modes import promote_to_float32
from handful.research.networks.fused_stem import (
    MAX_STEM_CHANNELS,
    run_fused_stem,
    supports_fused_stem,
)
from handful.research.networks.inner_loop import get_task_mode
from handful.research.networks.pair_blocks import (
    convolve_dense,
    is_training_on_cpu,
    supports_dense_convolution,
)
from handful.research.networks.shared_statistics import (
    compute_convolution_statistics,
    compute_gain_and_shift,
    get_shared_statistics,
)
from handful.utils.errors import require


class ConvBlock(nn.Module):
    """A 3x3 convolution, batch normalisation, ReLU and optional 2x2 max pooling."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        padding: int = 1,
        pool: bool = True,
        stride: int = 1,
    ) -> None:
        super().__init__()
        require(out_channels > 0, f"width must be positive, got {out_channels}.")
        self.conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.pool = pool
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        shared = get_shared_statistics()
        if self.pool and not (shared and shared.frozen) and supports_fused_stem(x, self.norm):
            return run_fused_stem(x, self.conv, self.norm)
        filters = self.conv.weight
        shift = None
        statistics = self._get_precomputed_statistics(x)
        # Folding the normalisation into the filters saves several passes over the feature map.
        if statistics is not None:
            norm = self.norm
            gain, shift = compute_gain_and_shift(
                statistics, weight=norm.weight, bias=norm.bias, eps=norm.eps
            )
            filters = filters * gain[:, None, None, None]
        if (task_mode := get_task_mode()) and task_mode.use_bfloat16:
            x = x.bfloat16()
        if (
            not task_mode
            and is_training_on_cpu(x, self.norm)
            and supports_dense_convolution(x, self.conv)
        ):
            x = convolve_dense(x, filters, shift)
        elif shift is None:
            x = self.conv(x)
        else:
            x = F.conv2d(x, filters, shift, self.conv.stride, self.conv.padding)
        return self.activate(self.norm(x) if shift is None else x)

    def _get_precomputed_statistics(self, x: Tensor) -> Any:
        """Return the normalisation's mean and variance, or None if they need the feature map."""
        norm = self.norm
        task_mode = get_task_mode()
        if type(norm) is not nn.BatchNorm2d:
            return None
        if (shared := get_shared_statistics()) and shared.frozen:
            return shared.getters[id(norm.weight)]()
        if task_mode is None:
            if shared or norm.training or norm.running_mean is None:
                return None
            return norm.running_mean, norm.running_var
        if task_mode.fixed_statistics or x.shape[1] <= MAX_STEM_CHANNELS:
            return task_mode.resolve_statistics(
                lambda: compute_convolution_statistics(x, self.conv)
            )
        return None

    def activate(self, x: Tensor) -> Tensor:
        """Apply max pooling, if enabled, and ReLU."""
        # In the inner loop `x` is a view, and an in-place update of a view costs several copies.
        return F.relu(F.max_pool2d(x, 2) if self.pool else x, inplace=not get_task_mode())


def initialise_he_normal(network: nn.Module) -> None:
    """Apply He (Kaiming) normal initialisation, by fan-out, to every convolution of `network`."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")


class Conv4(nn.Module):
    """Maps images [n, channels, H, W] to 64 features at 28 px, 256 at 32 px and 1,600 at 84 px.

    Args:
        width: Number of filters in each block.
        grid: Average-pool the last feature map to `grid` x `grid`; 0 disables this. TEAM uses 2.

    Example:
        >>> import torch
        >>> Conv4(channels=1)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 64])
    """

    def __init__(self, channels: int = 3, *, width: int = 64, grid: int = 0) -> None:
        super().__init__()
        require(grid >= 0, f"grid must not be negative, got {grid}.")
        self.blocks = nn.Sequential(
            *(ConvBlock(in_channels, width) for in_channels in (channels, width, width, width))
        )
        self.grid = grid

    def forward(self, images: Tensor) -> Tensor:
        maps = self.blocks(images)
        if 0 < self.grid < maps.shape[-1]:
            maps = F.adaptive_avg_pool2d(maps, self.grid)
        return promote_to_float32(maps.flatten(1))


class StridedConv4(nn.Sequential):
    """MAML's Omniglot network: strided convolutions, followed by global average pooling.

    Args:
        width: Number of filters in each block.
        flatten: Flatten the last feature map instead of averaging it, as Reptile does. This gives
            256 features at 28 px.

    Example:
        >>> import torch
        >>> StridedConv4(channels=1, width=32)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 32])
    """

    def __init__(self, channels: int = 3, *, width: int = 64, flatten: bool = False) -> None:
        block_inputs = (channels, width, width, width)
        super().__init__(
            *(ConvBlock(in_channels, width, pool=False, stride=2) for in_channels in block_inputs)
        )
        self.flatten = flatten

    def forward(self, images: Tensor) -> Tensor:
        for block in self:
            images = block(images)
        return (
            promote_to_float32(images).flatten(1)
            if self.flatten
            else promote_to_float32(images).mean((2, 3))
        )


class Conv4Maps(nn.Sequential):
    """Relation Net's Conv4, which pools twice: feature maps of 5 x 5 at 28 px, 19 x 19 at 84 px.

    Args:
        width: Number of filters in each block.

    Example:
        >>> import torch
        >>> Conv4Maps(channels=1)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 64, 5, 5])
    """

    def __init__(self, channels: int = 3, *, width: int = 64) -> None:
        super().__init__(
            ConvBlock(channels, width, padding=0),
            ConvBlock(width, width, padding=0),
            ConvBlock(width, width, pool=False),
            ConvBlock(width, width, pool=False),
        )
        initialise_he_normal(self)


class Conv4Spatial(nn.Sequential):
    """Conv4 that returns its last feature map: 3 x 3 at 28 px and 4 x 4 at 32 px.

    Args:
        width: Number of filters in each block.
        pools: Number of blocks with max pooling. With 4, the feature map is 5 x 5 at 84 px.

    Example:
        >>> import torch
        >>> Conv4Spatial(channels=1)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 64, 3, 3])
    """

    def __init__(self, channels: int = 3, *, width: int = 64, pools: int = 3) -> None:
        require(0 <= pools <= 4, f"pools must be from 0 to 4, got {pools}.")
        block_inputs = enumerate((channels, width, width, width))
        super().__init__(
            *(
                ConvBlock(in_channels, width, pool=index < pools)
                for index, in_channels in block_inputs
            )
        )
