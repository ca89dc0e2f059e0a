"""Per-task 2-D convolution as one batched matrix product of image patches and filters (im2col).

On a CPU this is two to five times as fast as a grouped convolution in bfloat16; in float32 the
grouped convolution is faster.

Shapes: E tasks, n images, maps of H x W with C channels, and h x w positions of F filters of k x k.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Window(NamedTuple):
    size: int
    stride: int
    padding: int
    height: int
    width: int


def convolve_patches(
    x: Tensor, weights: Tensor, bias: Tensor | None, stride: int, padding: int
) -> Tensor:
    """Convolve `x` [E, n, C, H, W] with `weights` [E, F, C, k, k].

    Returns feature maps [E, n, F, h, w] in the dtype of `x`.
    """
    window = _Window(weights.shape[-1], stride, padding, *x.shape[3:])
    patches = _Patches.apply(x.movedim(2, 4).flatten(0, 1), window, False)
    filters = weights.movedim(2, 4).flatten(2).to(x.dtype)
    rows = patches.view(len(x), -1, filters.shape[2])
    maps = _Product.apply(rows, filters.mT, None if bias is None else bias.to(x.dtype)[:, None])
    return maps.view(*x.shape[:2], *patches.shape[1:3], -1).movedim(4, 2)


def _extract_patches(maps: Tensor, window: _Window) -> Tensor:
    """Unfold `maps` [n, H, W, C] into patches [n, h, w, k, k, C]."""
    padded = F.pad(maps, (0, 0, *[window.padding] * 4))
    for dim in (1, 2):
        padded = padded.unfold(dim, window.size, window.stride)
    return padded.permute(0, 1, 2, 4, 5, 3).contiguous()


@lru_cache(maxsize=32)
def _index_patches_by_pixel(image_count: int, window: _Window) -> tuple[Tensor, Tensor]:
    """Return the `embedding_bag` indices and offsets that group the patch entries by pixel."""
    pixel_count = image_count * window.height * window.width
    pixel_ids = torch.arange(1, pixel_count + 1).view(image_count, window.height, window.width, 1)
    pixels, indices = _extract_patches(pixel_ids, window).flatten().sort(stable=True)
    offsets = torch.searchsorted(pixels, pixel_ids.flatten())
    return indices[offsets[0] :], offsets - offsets[0]  # Skip the padding, whose pixel id is 0.


class _Patches(torch.autograd.Function):
    """Patch extraction (im2col), or its transpose (col2im). Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, window: _Window, transposed: bool) -> Tensor:
        ctx.window = window
        ctx.transposed = transposed
        if not transposed:
            return _extract_patches(x, window)
        indices, offsets = _index_patches_by_pixel(len(x), window)
        sums = F.embedding_bag(indices, x.detach().reshape(-1, x.shape[-1]), offsets, mode="sum")
        return sums.view(len(x), window.height, window.width, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Patches.apply(gradient, ctx.window, not ctx.transposed), None, None


class _Product(torch.autograd.Function):
    """Computes `a @ b + bias`; gradients of any order have the memory layout of their operand.

    torch's gradients are transposed, which makes subsequent operations on them 10 times slower.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b)
        return a.bmm(b) if bias is None else a.bmm(b).add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b) = ctx.saved_tensors
        (needs_a, needs_b, needs_bias) = ctx.needs_input_grad
        return (
            _multiply_in_layout(a, gradient, b.mT) if needs_a else None,
            _multiply_in_layout(b, a.mT, gradient) if needs_b else None,
            gradient.sum(1, keepdim=True) if needs_bias else None,
        )


def _multiply_in_layout(factor: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` in the memory layout of `factor`."""
    if factor.stride(2) == 1:
        return _Product.apply(left, right, None)
    return _Product.apply(right.mT, left.mT, None).mT
