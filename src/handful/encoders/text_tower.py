"""SigLIP 2's text tower in numpy, which maps token IDs into the image embedding space.

A task has too few texts to justify building an ONNX graph. The weights are read one layer at a
time. Of the embedding table, which is two thirds of the weights, only the required rows are read.
"""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from handful.encoders.checkpoints import read_arrays, read_table_rows
from handful.encoders.features import Features
from handful.encoders.towers import SIGLIP2_IMAGE_TOWER, Tower
from handful.onnx.layers import WeightStore

type TokenIds = NDArray[np.int64]

SIGLIP2_TEXT_TOWER = Tower(
    "SigLIP 2's text tower",
    SIGLIP2_IMAGE_TOWER.repository,
    SIGLIP2_IMAGE_TOWER.revision,
    prefixes=("text_model.",),
    size=1_129_238_536,
    sha256="8bb18bd978aeeb720086e2e7fcf66269bd45a442fbbf51940efb5ccc1370bb0b",
)
WIDTH = 768
DEPTH = 12
_HEAD_WIDTH = 64
_EPSILON = 1e-6


def run_text_tower(weights_path: Path, tokens: TokenIds, depth: int = DEPTH) -> Features:
    """Return L2-normalized embeddings [texts, width] of padded `tokens` [texts, positions].

    A text's embedding is the output at the last position.
    """

    def read_module(name: str) -> WeightStore:
        return WeightStore(read_arrays(weights_path, f"text_model.{name}."))

    x = read_table_rows(weights_path, "text_model.embeddings.token_embedding.weight", tokens)
    x += read_module("embeddings.position_embedding").pop_array("weight")
    for index in range(depth):
        positions = slice(-1, None) if index == depth - 1 else slice(None)
        x = _apply_block(read_module(f"encoder.layers.{index}"), x, positions)
    norm = read_module("final_layer_norm")
    x = _apply_layer_norm(x[:, -1], norm.pop_array("weight"), norm.pop_array("bias"))
    head = read_module("head")
    x = _apply_linear(x, head.pop_array("weight"), head.pop_array("bias"))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def _apply_block(block: WeightStore, x: Features, positions: slice) -> Features:
    """Return the output of a transformer block at `positions` only."""
    normalized = _apply_layer_norm(x, *block.pop_layer("layer_norm1"))
    attention = block.get_submodule("self_attn")
    x = x[:, positions] + _apply_attention(attention, normalized[:, positions], normalized)
    normalized = _apply_layer_norm(x, *block.pop_layer("layer_norm2"))
    hidden = _apply_gelu(_apply_linear(normalized, *block.pop_layer("mlp.fc1")))
    return x + _apply_linear(hidden, *block.pop_layer("mlp.fc2"))


def _apply_attention(layers: WeightStore, queries: Features, x: Features) -> Features:
    """Apply multi-head attention without a mask: the tower was trained to attend to padding."""

    def project_heads(rows: Features, layer_name: str) -> Features:
        projected = _apply_linear(rows, *layers.pop_layer(layer_name))
        return projected.reshape(*rows.shape[:2], -1, _HEAD_WIDTH).transpose(0, 2, 1, 3)

    keys = project_heads(x, "k_proj")
    logits = project_heads(queries, "q_proj") @ keys.mT / math.sqrt(_HEAD_WIDTH)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    attended = weights @ project_heads(x, "v_proj") / weights.sum(-1, keepdims=True)
    merged = attended.transpose(0, 2, 1, 3).reshape(queries.shape)
    return _apply_linear(merged, *layers.pop_layer("out_proj"))


def _apply_linear(x: Features, weight: Features, bias: Features) -> Features:
    """Apply a linear layer as one 2-D product, which is much faster than one product per text."""
    product = x.reshape(-1, x.shape[-1]) @ weight.T
    product += bias
    return product.reshape(*x.shape[:-1], -1)


def _apply_layer_norm(x: Features, weight: Features, bias: Features) -> Features:
    centered = x - x.mean(-1, keepdims=True)
    variance = np.square(centered).mean(-1, keepdims=True)
    return centered / np.sqrt(variance + _EPSILON) * weight + bias


def _apply_gelu(x: Features) -> Features:
    """Apply the tanh approximation of GELU, with which the tower was trained."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
