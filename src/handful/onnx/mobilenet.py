"""ONNX graph builder for MobileNetV3-Small, with batch normalization folded into convolutions."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from handful.data.images.preprocessing import Preprocessing
from handful.onnx.layers import Float32Array, WeightStore, normalize_tiles
from handful.onnx.pooling import Activations, LayerOutput
from handful.onnx.recorder import Value


class _ResidualStage(NamedTuple):
    block_count: int
    first_stride: int
    activation: str
    width: int


_RESIDUAL_STAGES = {
    1: _ResidualStage(2, 2, "Relu", 24),
    2: _ResidualStage(3, 2, "HardSwish", 40),
    3: _ResidualStage(2, 1, "HardSwish", 48),
    4: _ResidualStage(3, 2, "HardSwish", 96),
}
_LAST_STAGE_INDEX = 5
_LAST_STAGE_WIDTH = 576
_HEAD_WIDTH = 1024
_EPSILON = 1e-5


def build_mobilenet(
    pixels: Value,
    weights: WeightStore,
    preprocessing: Preprocessing,
    layers: Collection[LayerOutput | None],
) -> dict[LayerOutput | None, Activations]:
    """Add the network to the graph of `pixels`, and return the activations of `layers`.

    The key None is the pre-logits output. An intermediate layer must have a depth of at least 2.
    """
    outputs: dict[LayerOutput | None, Activations] = {}

    def collect_output(stage_index: int, x: Value, width: int, side: int) -> None:
        if (layer := LayerOutput(stage_index + 1)) in layers:
            maps = x.transpose(0, 2, 3, 1).reshape(1, -1, side, side, width)
            outputs[layer] = Activations(maps, width, side)

    tiles = normalize_tiles(pixels, preprocessing)
    x = _apply_conv_norm(tiles, weights, "conv_stem", "bn1", stride=2).apply("HardSwish")
    x = _apply_separable_block(x, weights.get_submodule("blocks.0.0"))
    side = math.ceil(preprocessing.size / 4)
    for stage_index, stage in _RESIDUAL_STAGES.items():
        blocks = weights.get_submodule(f"blocks.{stage_index}")
        x = _apply_inverted_bottleneck(
            x, blocks.get_submodule("0"), stage.first_stride, stage.activation
        )
        for block_index in range(1, stage.block_count):
            block = blocks.get_submodule(str(block_index))
            x += _apply_inverted_bottleneck(x, block, 1, stage.activation)
        side = math.ceil(side / stage.first_stride)
        collect_output(stage_index, x, stage.width, side)
    last_block = weights.get_submodule(f"blocks.{_LAST_STAGE_INDEX}.0")
    x = _apply_conv_norm(x, last_block, "conv", "bn1").apply("HardSwish")
    collect_output(_LAST_STAGE_INDEX, x, _LAST_STAGE_WIDTH, side)
    head = weights.pop_layer("conv_head")
    if None in layers:
        x = _apply_conv(x.apply("GlobalAveragePool"), *head).apply("HardSwish").apply("Flatten")
        outputs[None] = Activations(x.mean(axis=0, keepdims=True), _HEAD_WIDTH)
    return outputs


def _apply_separable_block(x: Value, block: WeightStore) -> Value:
    x = _apply_conv_norm(x, block, "conv_dw", "bn1", stride=2).apply("Relu")
    x = _apply_squeeze_excitation(x, block.get_submodule("se"))
    return _apply_conv_norm(x, block, "conv_pw", "bn2")


def _apply_inverted_bottleneck(x: Value, block: WeightStore, stride: int, activation: str) -> Value:
    x = _apply_conv_norm(x, block, "conv_pw", "bn1").apply(activation)
    x = _apply_conv_norm(x, block, "conv_dw", "bn2", stride).apply(activation)
    if "se.conv_reduce.weight" in block:
        x = _apply_squeeze_excitation(x, block.get_submodule("se"))
    return _apply_conv_norm(x, block, "conv_pwl", "bn3")


def _apply_squeeze_excitation(x: Value, block: WeightStore) -> Value:
    means = x.apply("GlobalAveragePool")
    hidden = _apply_conv(means, *block.pop_layer("conv_reduce")).apply("Relu")
    gate = _apply_conv(hidden, *block.pop_layer("conv_expand")).apply("HardSigmoid", alpha=1 / 6)
    return x * gate


def _apply_conv_norm(
    x: Value, block: WeightStore, conv_name: str, norm_name: str, stride: int = 1
) -> Value:
    gain, shift = block.pop_layer(norm_name)
    gain = gain / np.sqrt(block.pop_array(f"{norm_name}.running_var") + _EPSILON)
    weight = block.pop_array(f"{conv_name}.weight") * gain[:, None, None, None]
    bias = shift - block.pop_array(f"{norm_name}.running_mean") * gain
    return _apply_conv(x, weight, bias, stride)


def _apply_conv(x: Value, weight: Float32Array, bias: Float32Array, stride: int = 1) -> Value:
    output_channels, input_channels, kernel_size, _ = weight.shape
    is_depthwise = input_channels == 1
    return x.apply(
        "Conv",
        weight,
        bias,
        group=output_channels if is_depthwise else 1,
        pads=[kernel_size // 2] * 4,
        strides=[stride] * 2,
    )
