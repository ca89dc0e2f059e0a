"""Hyperparameters of the architectures that have an ONNX graph builder."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Transformer:
    """A vision transformer with timm's layout.

    Attributes:
        patch: Patch size, in pixels.
        attention_pool: The output is attention-pooled, and there is no class token.
        gelu_approximation: The `approximate` attribute of GELU, in both ONNX and torch.
        smoothed: The int8 graph uses SmoothQuant and per-token scales after each GELU, which is
            faster and more accurate. Saved models depend on the quantization error, so the value
            never changes for a backbone name.
        float_blocks: Number of initial blocks whose matrix products after the attention operator
            stay in float32.
    """

    patch: int
    width: int
    depth: int
    heads: int
    attention_pool: bool = False
    gelu_approximation: Literal["none", "tanh"] = "none"
    smoothed: bool = False
    float_blocks: int = 0


@dataclass(frozen=True)
class MobileNet:
    """MobileNetV3-Small."""


type Architecture = Transformer | MobileNet
