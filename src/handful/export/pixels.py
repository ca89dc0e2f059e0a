"""Records the preprocessing and the encoding of one image in an exported graph."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from handful.data.images.preprocessing import MAX_TILES, Preprocessing
from handful.encoders.backends.onnx import OnnxBackend
from handful.encoders.encoding import LoadedBackbone
from handful.encoders.features import DEFAULT_VIEW, ViewWeights
from handful.onnx.assembly import get_element_type, inline_model
from handful.onnx.recorder import Value, amin, concatenate
from handful.utils.errors import require

type ImageSize = tuple[int, int]  # Height and width

# Pillow's weights for grey, in 16-bit fixed point.
_LUMA = np.array([[19595], [38470], [7471]], np.float32) / 2**16
# Pillow's filters that ONNX has too.
_FILTERS: dict[str, dict[str, Any]] = {
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5},
    "bilinear": {"mode": "linear"},
}


def record_squares(pixels: Value, size: ImageSize | None, preprocessing: Preprocessing) -> Value:
    """Preprocess uint8 `pixels` [1, height, width, 3], already cropped if `size` is set."""
    if size is None:
        return _record_tiling(_record_crop(pixels, preprocessing), preprocessing)
    square = (preprocessing.size, preprocessing.size)
    return pixels if size == square else record_resize(pixels, list(square), preprocessing)


def record_network_views(
    pixels: Value, side: int, backbone: LoadedBackbone, requested_views: ViewWeights
) -> Mapping[str, Value]:
    """Encode a column of square tiles [1, tiles * side, side, 3]."""
    network, preprocessing = cast(OnnxBackend, backbone.backend), backbone.preprocessing
    if side != preprocessing.size:
        tiles = record_resize(
            pixels.reshape(-1, side, side, 3),
            [preprocessing.size, preprocessing.size],
            preprocessing,
        )
        pixels = tiles.reshape(1, -1, preprocessing.size, 3)
    if preprocessing.shape[2] == 1:
        pixels = _round_to_bytes(pixels.to_float() @ _LUMA)
    features = inline_model(network.read_graph(), {"pixels": pixels}, "features")
    if DEFAULT_VIEW in requested_views:
        return {DEFAULT_VIEW: features}
    views, start = {}, 0
    for name, width in network.views:
        views[name] = features[:, start : start + width]
        start += width
    return views


def check_resizable(preprocessing: Preprocessing) -> None:
    require(
        preprocessing.interpolation in _FILTERS
        and preprocessing.crop_mode != "border"
        and preprocessing.crop <= 1,
        "ONNX cannot resize images as this model's encoder does. Omit `any_size`.",
    )


def record_resize(pixels: Value, size: Value | list[int], preprocessing: Preprocessing) -> Value:
    """Resize to a height and a width. On channels-first bytes, ONNX Runtime rounds like Pillow."""
    planes, omitted_input = pixels.transpose(0, 3, 1, 2), Value(pixels.graph, "")
    shape = concatenate([planes.apply("Shape", end=2), size], axis=0)
    attributes = _FILTERS.get(preprocessing.interpolation, _FILTERS["bicubic"])
    planes = planes.apply(
        "Resize", omitted_input, omitted_input, shape, antialias=1, exclude_outside=1, **attributes
    )
    return planes.transpose(0, 2, 3, 1)


def _record_side_lengths(pixels: Value) -> Value:
    """Record the height and the width, as floats."""
    return pixels.apply("Shape", start=1, end=3).to_float()


def _round_to_integers(values: Value) -> Value:
    return values.apply("Round").apply("Cast", to=get_element_type(np.int64))


def _record_crop(pixels: Value, preprocessing: Preprocessing) -> Value:
    """Crop as `preprocessing` does, to the nearest pixel."""
    if not preprocessing.crop or (preprocessing.crop_mode == "squash" and preprocessing.crop == 1):
        return pixels
    sides = _record_side_lengths(pixels)
    crop_size = (
        sides if preprocessing.crop_mode == "squash" else amin(sides, axis=0, keepdims=True)
    ) * preprocessing.crop
    return pixels.apply(
        "Slice",
        _round_to_integers((sides - crop_size) / 2),
        _round_to_integers((sides + crop_size) / 2),
        [1, 2],
    )


def _record_tiling(pixels: Value, preprocessing: Preprocessing) -> Value:
    """Resize like `Preprocessing.resize`, to a square or to a column of square tiles."""
    if not preprocessing.tile_aspect:
        return record_resize(pixels, [preprocessing.size, preprocessing.size], preprocessing)
    sides = _record_side_lengths(pixels)
    aspects = sides / amin(sides, axis=0, keepdims=True)
    counts = (aspects / preprocessing.tile_aspect).apply("Ceil").apply("Min", float(MAX_TILES))
    grid = record_resize(pixels, _round_to_integers(counts * preprocessing.size), preprocessing)
    # A row of tiles becomes a column, and a column stays as it is.
    columns = _round_to_integers(counts.apply("Gather", [1]))
    shape = concatenate([[-1], columns, [preprocessing.size, 3]], axis=0)
    return grid.apply("Reshape", shape).transpose(1, 0, 2, 3).reshape(1, -1, preprocessing.size, 3)


def _round_to_bytes(image: Value) -> Value:
    return (image + 0.5).apply("Clip", 0.0, 255.0).apply("Cast", to=get_element_type(np.uint8))
