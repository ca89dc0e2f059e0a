"""A 2-D convolution with per-task weights and a fast second derivative.

Under vmap it is one grouped convolution. `torch.conv2d` selects a slow memory format there, and its
second derivative loops over the groups. Output, input and weights form a trilinear product, so
every derivative of any order is one of three standard convolution kernels.

Shapes: E tasks, n images, C channels, F filters.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from handful.research.networks.patch_convolution import convolve_patches

INPUT, WEIGHTS, OUTPUT = range(3)


class _ConvGeometry(NamedTuple):
    stride: Any
    padding: Any
    dilation: Any
    groups: int


def convolve_per_task(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Compute `torch.conv2d`, with the same arguments, efficiently under vmap."""
    if isinstance(padding, str) or x.ndim != 4:
        return torch.conv2d(x, weights, bias, stride, padding, dilation, groups)
    geometry = _ConvGeometry(_pair(stride), _pair(padding), _pair(dilation), groups)
    return _ConvolutionDerivative.apply(OUTPUT, geometry, bias, x, weights, None)


class _ConvolutionDerivative(torch.autograd.Function):
    """The derivative of <conv(input, weights), output> with respect to one of its three factors.

    `target` selects that factor, of which only the shape is used. `bias` applies only to `OUTPUT`.
    """

    @staticmethod
    def forward(target: int, geometry: _ConvGeometry, bias: Tensor | None, *factors: Any) -> Tensor:
        x, weights, output = (
            None if tensor is None else _to_channels_last(tensor) for tensor in factors
        )
        stride, padding, dilation, groups = geometry
        conv_arguments = (bias, stride, padding, dilation, False, (0, 0), groups)  # Not transposed.
        if target == OUTPUT:
            return torch.ops.aten.convolution(x, weights, *conv_arguments)
        output_mask = [target == INPUT, target == WEIGHTS, False]
        return torch.ops.aten.convolution_backward(
            output, x, weights, *conv_arguments, output_mask
        )[target]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.target, ctx.geometry, _, *factors = inputs
        ctx.save_for_backward(*factors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        factors = list(ctx.saved_tensors)
        factors[ctx.target] = gradient
        derivatives = (
            _ConvolutionDerivative.apply(index, ctx.geometry, None, *factors)
            if needed and index != ctx.target
            else None
            for index, needed in enumerate(ctx.needs_input_grad[3:])
        )
        d_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return None, None, d_bias, *derivatives

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        _, geometry, *operands, _ = arguments
        bias, x, weights = (
            _move_task_dim_first(tensor, dim, info.batch_size)
            for tensor, dim in zip(operands, dims[2:], strict=False)
        )
        if x.dtype != weights.dtype:  # `ConvBlock` passes bfloat16 inputs in mixed precision.
            return convolve_patches(x, weights, bias, geometry.stride[0], geometry.padding[0]), 0
        x = x.transpose(0, 1).flatten(1, 2)
        weights = weights.flatten(0, 1)
        bias = None if bias is None else bias.flatten()
        grouped = geometry._replace(groups=geometry.groups * info.batch_size)
        # Convert before `apply`, so that the tensors saved for backward are channels-last too.
        output = _ConvolutionDerivative.apply(
            OUTPUT, grouped, bias, _to_channels_last(x), _to_channels_last(weights), None
        )
        return output.unflatten(1, (info.batch_size, -1)), 1


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _move_task_dim_first(tensor: Tensor | None, dim: int | None, task_count: int) -> Any:
    if tensor is None:
        return None
    return tensor.expand(task_count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
