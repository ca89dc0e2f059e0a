"""Records the patch score of one image in an ONNX graph."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from handful.anomaly.memory_bank import MemoryBank
from handful.anomaly.patches import PatchEncoder, split_into_tiles
from handful.anomaly.quantization import round_to_levels
from handful.anomaly.scoring import TOP_PATCH_COUNT
from handful.core.arrays import l2_normalize
from handful.encoders.backends.onnx import OnnxBackend
from handful.onnx import recorder
from handful.onnx.assembly import declare_tensor, finish_graph, get_element_type, inline_model
from handful.onnx.recorder import Graph, Value


def record_patch_score(image: Value, encoder: PatchEncoder, bank: MemoryBank) -> Value:
    """Record the score [1, 1] of uint8 pixels that fill the encoder's `example_grid`."""
    network = cast(OnnxBackend, encoder.backbone.backend)

    def record_tile(tile: Value) -> Value:
        features = inline_model(network.read_graph(), {"pixels": tile}, "features")
        vectors = encoder.average_layers(recorder, features).reshape(encoder.patches_per_tile, -1)
        return bank.record_distances(l2_normalize(recorder, round_to_levels(recorder, vectors)))

    tiles = split_into_tiles(image, encoder.example_grid, encoder.backbone.preprocessing.size)
    tile_count = math.prod(encoder.example_grid)
    distances = (
        record_tile(tiles) if tile_count == 1 else _record_loop(tiles, tile_count, record_tile)
    )
    top, _ = image.graph.add_multi_output_node(
        2, "TopK", distances.reshape(1, -1), [TOP_PATCH_COUNT]
    )
    return top.mean(axis=1, keepdims=True)


def _record_loop(tiles: Value, tile_count: int, record_tile: Callable[[Value], Value]) -> Value:
    """Record a `Loop` over the tiles, since OpenVINO cannot nest one `Scan` in another."""
    body = Graph("one tile")
    index, condition = Value(body, "tile index"), Value(body, "tile condition")
    tile = Value(body, tiles.name).apply("Gather", index.reshape(1))
    proto = finish_graph(
        body,
        [declare_tensor(index.name, np.int64, []), declare_tensor(condition.name, bool, [])],
        [
            (condition, declare_tensor("tile continues", bool, [])),
            (record_tile(tile), declare_tensor("tile distances")),
        ],
    )
    always = tiles.graph.add_node("Cast", np.array(1, np.int64), to=get_element_type(bool))
    return tiles.graph.add_node("Loop", np.array(tile_count, np.int64), always, body=proto)
