"""Small transformer specs and seeded random weights, so that tests need no torch or download."""

from dataclasses import replace

import numpy as np
from helpers import TILE_SIZE, TINY_ENCODER
from safetensors.numpy import save_file

from handful.anomaly.patches import PATCH_NETWORK
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.specs import BACKBONE_SPECS, BackboneSpec
from handful.onnx.architectures import Transformer

# Equivalent to timm's model of this name, so timm can load the same weights file.
TINY_SPEC = BackboneSpec(
    TINY_ENCODER,
    f"timm/{TINY_ENCODER}",
    Transformer(patch=16, width=64, depth=6, heads=2),
    Preprocessing(160, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), crop=0.95),
)
TINY_PATCH_SPEC = replace(
    BACKBONE_SPECS[PATCH_NETWORK],
    architecture=replace(BACKBONE_SPECS[PATCH_NETWORK].architecture, width=32, heads=2),
    preprocessing=replace(BACKBONE_SPECS[PATCH_NETWORK].preprocessing, size=TILE_SIZE),
)


def write_random_weights(directory, spec, *, grid_side, mlp_ratio=4, layer_scale=None, seed=0):
    """Write weights for the transformer `spec`, with timm's parameter names and initialization.

    Args:
        grid_side: The side of the position embedding grid, in patches.
        layer_scale: The value of all LayerScale parameters, or None if there are none.
    """
    generator = np.random.default_rng(seed)
    width = spec.architecture.width
    patch_size = spec.architecture.patch
    bound = (3 * patch_size**2) ** -0.5
    arrays = {
        "cls_token": generator.normal(0, 1e-6, (1, 1, width)),
        "pos_embed": generator.normal(0, 0.02, (1, 1 + grid_side**2, width)),
        "patch_embed.proj.weight": generator.uniform(
            -bound, bound, (width, 3, patch_size, patch_size)
        ),
        "patch_embed.proj.bias": generator.uniform(-bound, bound, width),
    }

    def add_linear(name, output_width, input_width):
        arrays[f"{name}.weight"] = generator.normal(0, 0.02, (output_width, input_width))
        arrays[f"{name}.bias"] = np.zeros(output_width)

    def add_norm(name):
        arrays[f"{name}.weight"] = np.ones(width)
        arrays[f"{name}.bias"] = np.zeros(width)

    for index in range(spec.architecture.depth):
        block = f"blocks.{index}"
        add_norm(f"{block}.norm1")
        add_linear(f"{block}.attn.qkv", 3 * width, width)
        add_linear(f"{block}.attn.proj", width, width)
        add_norm(f"{block}.norm2")
        add_linear(f"{block}.mlp.fc1", mlp_ratio * width, width)
        add_linear(f"{block}.mlp.fc2", width, mlp_ratio * width)
        if layer_scale is not None:
            arrays[f"{block}.ls1.gamma"] = np.full(width, layer_scale)
            arrays[f"{block}.ls2.gamma"] = np.full(width, layer_scale)
    add_norm("norm")
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{spec.timm_name}.safetensors"
    save_file({name: array.astype(np.float32) for name, array in arrays.items()}, path)
    return path
