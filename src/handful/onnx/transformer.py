"""ONNX graph builder for vision transformers, equivalent to timm's model with less computation.

- Attention is one operator, with separate query, key and value projections, so nothing is split.
- LayerScale is folded into the preceding linear layer.
- The residual stream has zero mean, so layer normalization reduces to RMS normalization.
- The last block computes only the class token, unless a view reads the patch tokens.
- Attention pooling has one constant query, so per-token keys and values are not computed.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from handful.data.images.preprocessing import Preprocessing
from handful.onnx import fixed_order
from handful.onnx.architectures import Transformer
from handful.onnx.layers import Float32Array, WeightStore, normalize_tiles
from handful.onnx.pooling import Activations, LayerOutput
from handful.onnx.recorder import Value

# Without SmoothQuant, saved models depend on the quantization of these blocks' uncentered inputs.
_UNCENTERED_BLOCK_COUNT = 3
_EPSILON = 1e-6


@dataclass(frozen=True)
class _Linear:
    weight: Float32Array  # [outputs, inputs], as in torch.
    bias: Float32Array

    def __call__(self, x: Value) -> Value:
        return x @ np.ascontiguousarray(self.weight.T) + self.bias

    def split_outputs(self, count: int) -> list["_Linear"]:
        return list(map(_Linear, np.split(self.weight, count), np.split(self.bias, count)))

    def fold_input_shift(self, shift: Float32Array) -> "_Linear":
        """Return the layer that computes `self(x + shift)`."""
        bias = fixed_order.multiply_matrix_vector(self.weight, shift) + self.bias
        return _Linear(self.weight, bias)

    def scale_outputs(self, scale: Float32Array) -> "_Linear":
        return _Linear(self.weight * scale[:, None], self.bias * scale)

    def center_outputs(self) -> "_Linear":
        """Return the layer whose output has its mean over channels subtracted."""
        weight = self.weight - fixed_order.average_rows(self.weight)
        return _Linear(weight, self.bias - fixed_order.average_vector(self.bias))


def build_transformer(
    pixels: Value,
    weights: WeightStore,
    preprocessing: Preprocessing,
    architecture: Transformer,
    layers: Collection[LayerOutput | None],
) -> dict[LayerOutput | None, Activations]:
    """Add the network to the graph of `pixels`, and return the activations of `layers`.

    The key None is the network's output: the mean class token of the tiles, or the attention pool
    of all their tokens.
    """
    width = architecture.width
    side = preprocessing.size // architecture.patch
    uncentered_block_count = 0 if architecture.smoothed else _UNCENTERED_BLOCK_COUNT
    final_affine = weights.pop_layer("norm")
    identity_affine = np.ones(width, np.float32), np.zeros(width, np.float32)
    outputs: dict[LayerOutput | None, Activations] = {}

    def normalize_tokens(tokens: Value, use_final_affine: bool = True) -> Value:
        gain, shift = final_affine if use_final_affine else identity_affine
        if architecture.smoothed:  # ONNX Runtime would fuse LayerNormalization into a slow kernel.
            return tokens.apply("RMSNormalization", gain, epsilon=_EPSILON) + shift
        return _apply_layer_norm(tokens, gain, shift)

    tokens = _embed_patches(normalize_tiles(pixels, preprocessing), weights, architecture, side)
    for index in range(architecture.depth):
        if index == uncentered_block_count:
            tokens -= tokens.mean(axis=2, keepdims=True)
        block = _Block(
            weights.get_submodule(f"blocks.{index}"),
            architecture,
            is_centered=index >= uncentered_block_count,
            skips_quantization=index < architecture.float_blocks,
        )
        block_layers = [layer for layer in layers if layer and layer.depth == index + 1]
        is_last = index == architecture.depth - 1
        class_token_only = is_last and not (block_layers or architecture.attention_pool)
        tokens = block.apply_mlp(block.apply_attention(tokens, class_token_only))
        for layer in block_layers:
            patches = normalize_tokens(tokens[:, -side * side :], layer.final_norm)
            outputs[layer] = Activations(patches.reshape(1, -1, side, side, width), width, side)
        if len(outputs) == len(set(layers)):  # No view reads the remaining blocks or the output.
            weights.arrays.clear()
            return outputs
    if architecture.attention_pool:
        tokens = normalize_tokens(tokens).reshape(1, -1, width)
        pooled = _apply_attention_pool(tokens, weights.get_submodule("attn_pool"), architecture)
        output = pooled.reshape(1, width)
    else:
        output = normalize_tokens(tokens[:, :1]).mean(axis=0)
    return outputs | {None: Activations(output, width)}


def _embed_patches(
    tiles: Value, weights: WeightStore, architecture: Transformer, side: int
) -> Value:
    """Return the class and register tokens, if any, followed by the patches in row-major order."""
    patch_size = architecture.patch
    width = architecture.width
    weight, bias = weights.pop_layer("patch_embed.proj")
    kernel = weight.reshape(width, 3, patch_size, patch_size)
    patches = tiles.apply("Conv", kernel, bias, strides=[patch_size] * 2)
    patches = patches.reshape(-1, width, side * side).transpose(0, 2, 1)
    positions = weights.pop_array("pos_embed")
    prefix = [weights.pop_array(name) for name in ("cls_token", "reg_token") if name in weights]
    if len(prefix) == 1:  # The class token has a position embedding only without registers.
        prefix = [prefix[0] + positions[:, :1]]
        positions = positions[:, 1:]
    embeddings = np.concatenate([*prefix, _resample_positions(positions, side)], axis=1)
    if prefix:
        patches = patches.apply("Pad", [0, embeddings.shape[1] - side * side, 0, 0, 0, 0])
    return patches + embeddings


def _resample_positions(positions: Float32Array, side: int) -> Float32Array:
    """Resample a square grid of position embeddings to `side` x `side`, as timm does."""
    old_side = math.isqrt(positions.shape[1])
    columns = positions.reshape(old_side, old_side, -1).swapaxes(0, 1)
    rows = fixed_order.resample_bicubic(columns, side).swapaxes(0, 1)
    return fixed_order.resample_bicubic(rows, side).reshape(1, side * side, -1)


@dataclass(frozen=True)
class _Block:
    """A pre-norm transformer block.

    Attributes:
        is_centered: The input tokens have zero mean, and the block preserves that.
        skips_quantization: The matrix products after the attention operator stay in float32.
    """

    weights: WeightStore
    architecture: Transformer
    is_centered: bool = False
    skips_quantization: bool = False

    def apply_attention(self, tokens: Value, class_token_only: bool) -> Value:
        normalized, qkv = self._normalize_input(tokens, "norm1", "attn.qkv")
        query_input = normalized
        if class_token_only:
            tokens = tokens[:, :1]
            query_input = normalized[:, :1]
        query, key, value = qkv.split_outputs(3)
        heads = self.architecture.heads
        attended = query(query_input).apply(
            "Attention", key(normalized), value(normalized), q_num_heads=heads, kv_num_heads=heads
        )
        projection = self._build_output_layer("attn.proj", "ls1.gamma")
        return tokens + projection(self._mark_precision(attended))

    def apply_mlp(self, tokens: Value, norm_name: str = "norm2") -> Value:
        normalized, expansion = self._normalize_input(tokens, norm_name, "mlp.fc1")
        expanded = expansion(self._mark_precision(normalized))
        hidden = expanded.apply("Gelu", approximate=self.architecture.gelu_approximation)
        projection = self._build_output_layer("mlp.fc2", "ls2.gamma")
        return tokens + projection(self._mark_precision(hidden))

    def _mark_precision(self, x: Value) -> Value:
        if self.skips_quantization:
            x.graph.float_tensors.add(x.name)
        return x

    def _normalize_input(
        self, tokens: Value, norm_name: str, linear_name: str
    ) -> tuple[Value, _Linear]:
        """Return the normalized tokens and the linear layer that consumes them."""
        gain, shift = self.weights.pop_layer(norm_name)
        linear = _Linear(*self.weights.pop_layer(linear_name))
        if self.is_centered:
            normalized = tokens.apply("RMSNormalization", gain, epsilon=_EPSILON)
            return normalized, linear.fold_input_shift(shift)
        return _apply_layer_norm(tokens, gain, shift), linear

    def _build_output_layer(self, linear_name: str, layer_scale_name: str) -> _Linear:
        linear = _Linear(*self.weights.pop_layer(linear_name))
        if layer_scale_name in self.weights:
            linear = linear.scale_outputs(self.weights.pop_array(layer_scale_name))
        return linear.center_outputs() if self.is_centered else linear


def _apply_attention_pool(tokens: Value, weights: WeightStore, architecture: Transformer) -> Value:
    """Pool `tokens` [1, count, width] to [1, 1, width] by attention with a constant query.

    The query is folded into the key weights, and the value projection is applied to each head's
    weighted mean token. The key bias is equal for all tokens, so it cancels in the softmax.
    """
    heads = architecture.heads
    width = architecture.width
    query_weight, query_bias = weights.pop_layer("q")
    latent = weights.pop_array("latent").ravel()
    query = (query_weight @ latent + query_bias) / math.sqrt(width / heads)
    key, value = _Linear(*weights.pop_layer("kv")).split_outputs(2)
    directions = (query[:, None] * key.weight).reshape(1, heads, -1, width).sum(2)
    attention = (tokens @ directions.transpose(0, 2, 1)).transpose(0, 2, 1).apply("Softmax")
    means = (attention @ tokens).reshape(heads, 1, width)
    attended = means @ value.weight.reshape(heads, -1, width).transpose(0, 2, 1)
    pooled = _Linear(*weights.pop_layer("proj"))(attended.reshape(1, 1, width) + value.bias)
    return _Block(weights, architecture).apply_mlp(pooled, "norm")


def _apply_layer_norm(tokens: Value, gain: Float32Array, shift: Float32Array) -> Value:
    return tokens.apply("LayerNormalization", gain, shift, epsilon=_EPSILON)
