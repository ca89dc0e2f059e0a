"""Pooling of intermediate feature maps into views: named, L2-normalized feature vectors.

All views come from one forward pass, and are pooled over all tiles of an image. The functions take
an array namespace `xp`, so the same code runs on torch tensors and records an ONNX graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

# The name and width of each view in a concatenated feature vector, in order.
type ViewWidths = tuple[tuple[str, int], ...]

_SPATIAL_AXES = (1, 2, 3)  # Tile, row and column.


@dataclass(frozen=True)
class LayerOutput:
    """The feature map after `depth` transformer blocks or MobileNet stages.

    Attributes:
        final_norm: Apply the transformer's final layer normalization to the tokens. If False,
            apply one without gain and bias.
    """

    depth: int
    final_norm: bool = True


@dataclass(frozen=True)
class View:
    """A feature vector pooled from a layer's output, or the network's output if `layer` is None.

    Attributes:
        pooling: `middle` is the mean of the central 3/7 of each side, `spread` the standard
            deviation, and `extremes` the maximum concatenated with the minimum. `none` keeps all
            patches of a single-tile image, in row-major order.
    """

    name: str
    layer: LayerOutput | None = None
    pooling: Literal["mean", "middle", "spread", "extremes", "none"] = "mean"


DEFAULT_VIEWS = (View("features"),)


@dataclass(frozen=True)
class Activations:
    """The output of a network or of an intermediate layer.

    Attributes:
        values: [images, width] for the network's output; [images, tiles, side, side, width] for
            an intermediate layer.
    """

    values: Any
    width: int
    side: int = 1


def pool_views(
    xp: Any, views: Sequence[View], activations: Mapping[LayerOutput | None, Activations]
) -> tuple[Any, ViewWidths]:
    """Return the concatenated, L2-normalized views [images, total width] and their widths."""
    vectors = []
    widths = []
    for view in views:
        output = activations[view.layer]
        pooled = _pool_feature_map(xp, output, view.pooling) if view.layer else output.values
        vectors.append(pooled / xp.linalg.norm(pooled, axis=1, keepdims=True).clip(min=1e-12))
        vector_count = {"extremes": 2, "none": output.side**2}.get(view.pooling, 1)
        widths.append((view.name, output.width * vector_count))
    return xp.concatenate(vectors, axis=1), tuple(widths)


def _pool_feature_map(xp: Any, activations: Activations, pooling: str) -> Any:
    maps = activations.values
    side = activations.side
    if pooling == "none":
        return maps.reshape(-1, side * side * activations.width)
    if pooling == "extremes":
        extremes = [xp.amax(maps, axis=_SPATIAL_AXES), xp.amin(maps, axis=_SPATIAL_AXES)]
        return xp.concatenate(extremes, axis=1)
    if pooling == "spread":
        deviations = maps - maps.mean(axis=_SPATIAL_AXES, keepdims=True)
        return xp.sqrt((deviations * deviations).mean(axis=_SPATIAL_AXES))
    if pooling == "middle":
        margin = 2 * side // 7
        maps = maps[:, :, margin : side - margin, margin : side - margin]
    return maps.mean(axis=_SPATIAL_AXES)
