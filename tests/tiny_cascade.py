"""A two-stage encoder of small backbones with seeded random weights, which needs no torch."""

from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file
from tiny_backbones import write_random_weights

from handful.encoders import presets
from handful.encoders.specs import BACKBONE_SPECS

CASCADE_ENCODER = "default.v2"
FIRST_BACKBONE = "dinov2-views@56"
SECOND_BACKBONE = "mobilenet-views"
# The input size of the exported graph, in pixels.
CASCADE_IMAGE_SIZE = (224, 224)

_DINOV2_SPEC = BACKBONE_SPECS["dinov2-views"]
_TINY_DINOV2_SPEC = replace(
    _DINOV2_SPEC, architecture=replace(_DINOV2_SPEC.architecture, width=32, heads=2)
)
# The block count and the output width of each of MobileNetV3-Small's residual stages.
_MOBILENET_STAGES = {1: (2, 24), 2: (3, 40), 3: (2, 48), 4: (3, 96)}
_HIDDEN_WIDTH = 32


def patch_cascade_preset(monkeypatch):
    """Redefine `CASCADE_ENCODER` as `FIRST_BACKBONE`, followed by `SECOND_BACKBONE`."""
    stages = (
        presets._create_stage((FIRST_BACKBONE,), "dino"),
        presets._create_stage((SECOND_BACKBONE,), "dino", "mobile"),
    )
    monkeypatch.setitem(BACKBONE_SPECS, "dinov2-views", _TINY_DINOV2_SPEC)
    monkeypatch.setitem(presets.PRESET_STAGES, CASCADE_ENCODER, stages)


def write_cascade_weights(directory):
    write_random_weights(directory, _TINY_DINOV2_SPEC, grid_side=37, layer_scale=0.5)
    _write_mobilenet_weights(directory / f"{BACKBONE_SPECS[SECOND_BACKBONE].timm_name}.safetensors")


def _write_mobilenet_weights(path):
    """Write MobileNetV3-Small with narrow hidden layers, under timm's parameter names."""
    generator = np.random.default_rng(0)
    arrays = {}

    def add_conv(name, output_width, input_width, kernel_size=1, *, has_bias=False):
        std = (input_width * kernel_size**2) ** -0.5
        shape = (output_width, input_width, kernel_size, kernel_size)
        arrays[f"{name}.weight"] = generator.normal(0, std, shape)
        if has_bias:
            arrays[f"{name}.bias"] = np.zeros(output_width)

    def add_norm(name, width):
        # The gain offsets the activation functions, so that the signal does not vanish with depth.
        for key, value in {"weight": 1.25, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            arrays[f"{name}.{key}"] = np.full(width, value)

    def add_block(name, *layers):
        for index, (conv_name, *sizes) in enumerate(layers, start=1):
            add_conv(f"{name}{conv_name}", *sizes)
            add_norm(f"{name}bn{index}", sizes[0])

    width = 16
    add_block("", ("conv_stem", width, 3, 3))
    add_block("blocks.0.0.", ("conv_dw", width, 1, 3), ("conv_pw", width, width))
    add_conv("blocks.0.0.se.conv_reduce", 8, width, has_bias=True)
    add_conv("blocks.0.0.se.conv_expand", width, 8, has_bias=True)
    for stage_index, (block_count, output_width) in _MOBILENET_STAGES.items():
        for block_index in range(block_count):
            add_block(
                f"blocks.{stage_index}.{block_index}.",
                ("conv_pw", _HIDDEN_WIDTH, width),
                ("conv_dw", _HIDDEN_WIDTH, 1, 3),
                ("conv_pwl", output_width, _HIDDEN_WIDTH),
            )
            width = output_width
    add_block("blocks.5.0.", ("conv", 576, width))
    add_conv("conv_head", 1024, 576, has_bias=True)
    save_file({name: array.astype(np.float32) for name, array in arrays.items()}, path)
