"""Computing a built-in backbone's views in torch, from intermediate layers of its timm model."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor, nn

from handful.onnx.pooling import Activations, LayerOutput, View, ViewWidths, pool_views

# The pooled output [images, width], and each layer's feature maps [tiles, side, side, width].
type _ModelOutputs = tuple[Tensor, dict[LayerOutput, Tensor]]


class MultiViewModel(nn.Module):
    """Maps images [images, channels, tiles * size, size] to their concatenated views."""

    def __init__(self, model: Any, views: Sequence[View]) -> None:
        super().__init__()
        self.model: Any = model
        self._views = views
        self._layers = {view.layer for view in views if view.layer}

    def forward(self, images: Tensor) -> Tensor:
        return self._compute_views(images)[0]

    @torch.no_grad()
    def compute_view_widths(self, size: int) -> ViewWidths:
        """Return each view's name and width for images of `size` by `size` pixels."""
        return self._compute_views(next(self.parameters()).new_zeros(1, 3, size, size))[1]

    def _compute_views(self, images: Tensor) -> tuple[Tensor, ViewWidths]:
        size = images.shape[-1]
        tiles = images.unflatten(2, (-1, size)).movedim(2, 1).flatten(0, 1)
        if isinstance(self.model, VisionTransformer):
            output, feature_maps = self._run_transformer(tiles, len(images))
        else:
            output, feature_maps = self._run_mobilenet(tiles, len(images))
        activations: dict[LayerOutput | None, Activations] = {
            None: Activations(output, output.shape[1])
        }
        for layer, grid in feature_maps.items():
            _, side, _, width = grid.shape
            activations[layer] = Activations(grid.unflatten(0, (len(images), -1)), width, side)
        return pool_views(torch, self._views, activations)

    def _run_transformer(self, tiles: Tensor, image_count: int) -> _ModelOutputs:
        model = self.model
        # The last block is always included, because timm requires at least one index.
        depths = sorted({len(model.blocks), *(layer.depth for layer in self._layers)})
        tokens, intermediates = model.forward_intermediates(tiles, [depth - 1 for depth in depths])
        feature_maps = {}
        for layer in self._layers:
            grid = intermediates[depths.index(layer.depth)].movedim(1, -1)
            grid = F.layer_norm(grid, grid.shape[-1:], eps=model.norm.eps)
            if layer.final_norm:
                grid = grid * model.norm.weight + model.norm.bias
            feature_maps[layer] = grid
        tokens = tokens.unflatten(0, (image_count, -1))
        if model.attn_pool is None:
            return tokens[:, :, 0].mean(1), feature_maps
        return model.attn_pool(tokens.flatten(1, 2)), feature_maps

    def _run_mobilenet(self, tiles: Tensor, image_count: int) -> _ModelOutputs:
        model = self.model
        feature_maps: dict[LayerOutput, Tensor] = {}
        x = model.bn1(model.conv_stem(tiles))
        for depth, stage in enumerate(model.blocks, 1):
            x = stage(x)
            for layer in self._layers:
                if layer.depth == depth:
                    feature_maps[layer] = x.movedim(1, -1)
        output = model.forward_head(x, pre_logits=True)
        return output.unflatten(0, (image_count, -1)).mean(1), feature_maps
