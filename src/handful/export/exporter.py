"""Builds one ONNX graph from pixels to probabilities, novelty, `unknown` and the verdict."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from handful.core.arrays import ViewTensors
from handful.core.forward import ForwardOutputs, PatchScorer
from handful.data.images.preprocessing import SRGB_INSTRUCTIONS, Preprocessing
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW, ViewWeights
from handful.export.decisions import record_decisions, record_example_labels
from handful.export.graph_context import OUTPUT_NAMES, GraphContext
from handful.export.pixels import (
    ImageSize,
    check_resizable,
    record_network_views,
    record_resize,
    record_squares,
)
from handful.heads.selection import require_savable
from handful.model import Model
from handful.onnx.assembly import declare_tensor, finish_graph, serialize_graph
from handful.onnx.recorder import Graph, Value
from handful.onnx.session import open_session
from handful.pipeline.prediction import predict_images
from handful.utils.errors import InputError, require
from handful.utils.storage import write_bytes

# Uniform images reach every weight, and no resizing changes them.
_PROBE_COLORS = np.array([[200, 90, 40], [30, 120, 160]], np.uint8)
_PROBE_ROW_COUNT = 8
_MAX_ABSOLUTE_ERROR = 0.01


def export_model(model: Model, path: Path, *, any_size: bool = False) -> None:
    """Write `model` as an ONNX file, after checking that the graph agrees with it.

    Args:
        any_size: The graph takes images of any size, and crops and resizes them itself.
    """
    require_savable(model.method, model.traits)
    require(bool(model.encoder) or not any_size, "A model of a feature matrix takes no images.")
    metadata = _build_metadata(model)
    if model.encoder:
        encoder = model.encoder.with_onnx_backends()
        model = model.with_encoder(encoder)
        size, metadata["resize"] = _get_input_size(encoder, model.predictor.patch_scorer)
        if any_size:
            metadata["resize"] = f"{SRGB_INSTRUCTIONS} Do not resize or normalise."
        graph = _build_pixel_graph(model, encoder, size, any_size)
        probes: Any = np.full((len(_PROBE_COLORS), *size, 3), _PROBE_COLORS[:, None, None])
        model = replace(model, encoder=_disable_cropping(encoder))
    else:
        probes = model.examples.features[:_PROBE_ROW_COUNT].views[DEFAULT_VIEW]
        graph = _build_feature_graph(model, probes.shape[1:])
    content = serialize_graph(graph, metadata)
    _check_agreement(model, content, graph.input[0].name, probes)
    write_bytes(path, content)


def _build_metadata(model: Model) -> dict[str, str]:
    metadata = {"classes": json.dumps(model.classes.tolist())}
    if model.good_class is not None:
        metadata["good"] = json.dumps(model.good_class)
    if model.costs:
        metadata["costs"] = json.dumps(model.decision_rule.costs.tolist())
    return metadata


def _check_agreement(model: Model, content: bytes, input_name: str, probes: Any) -> None:
    probabilities, novelty, *_ = open_session(content).run(None, {input_name: probes})
    expected = predict_images(model, list(probes))
    agrees = np.allclose(probabilities, expected.probabilities, atol=_MAX_ABSOLUTE_ERROR)
    if model.good_class is not None:  # The verdict depends on the novelty.
        agrees = agrees and np.allclose(novelty, expected.novelty, atol=_MAX_ABSOLUTE_ERROR)
    if not agrees:
        raise InputError("The exported graph does not agree with the model, so it was not written.")


def _get_input_size(encoder: Encoder, scorer: PatchScorer | None) -> tuple[ImageSize, str]:
    """Return the graph's input size, and a description of how to bring an image to it."""
    preprocessing = scorer.tile_preprocessing if scorer else _get_largest_preprocessing(encoder)
    height, width = scorer.input_size if scorer else (preprocessing.size, preprocessing.size)
    size_text = (
        f"{width} x {height}" if width == height else f"{width} x {height} (width by height)"
    )
    description = replace(preprocessing, tile_aspect=0).describe()
    square_text = f"{preprocessing.size} x {preprocessing.size}"
    return (height, width), description.replace(square_text, size_text)


def _get_largest_preprocessing(encoder: Encoder) -> Preprocessing:
    """Return that of the largest network. All of an encoder's networks take the same crop."""
    candidates = (encoder.load_backbone(name).preprocessing for name in encoder.backbone_names)
    return max(candidates, key=lambda preprocessing: preprocessing.size)


def _record_forward_pass(model: Model, context: GraphContext) -> ForwardOutputs:
    return record_example_labels(model.predictor.forward(context), model, context)


def _build_feature_graph(model: Model, shape: tuple[int, ...]) -> onnx.GraphProto:
    graph = Graph("handful")
    context = GraphContext(
        graph, {DEFAULT_VIEW: Value(graph, "features")}, lambda _, __, views: views
    )
    outputs = record_decisions(_record_forward_pass(model, context), model)
    return finish_graph(graph, [declare_tensor("features", shape=["batch", *shape])], outputs)


def _build_pixel_graph(
    model: Model, encoder: Encoder, size: ImageSize, any_size: bool
) -> onnx.GraphProto:
    """Build a `Scan` over the batch, since int8 scales would otherwise depend on all its images."""
    preprocessing = _get_largest_preprocessing(encoder)
    if any_size:
        check_resizable(preprocessing)
    body = Graph("one image")

    def record_views(graph: Graph, names: ViewWeights, existing: ViewTensors) -> ViewTensors:
        views = dict(existing)
        for network_names in encoder.get_required_backbones(names.keys() - existing.keys()):
            pixels = Value(graph, "image").apply("Unsqueeze", [0])
            pixels = record_squares(pixels, None if any_size else size, preprocessing)
            for name in network_names:
                views |= record_network_views(
                    pixels, preprocessing.size, encoder.load_backbone(name), names
                )
        return views

    def record_image(scorer: PatchScorer) -> Value:
        image = Value(body, "image")
        if not any_size:
            return image
        batch = record_resize(image.apply("Unsqueeze", [0]), [*size], scorer.tile_preprocessing)
        return batch.apply("Squeeze", [0])

    outputs = _record_forward_pass(model, GraphContext(body, {}, record_views, record_image))
    row_outputs = [
        (getattr(outputs, name).apply("Squeeze", [0]), declare_tensor(f"{body.name}/{name}"))
        for name in OUTPUT_NAMES
    ]
    shape: list[int | str] = ["height", "width", 3] if any_size else [*size, 3]
    loop = finish_graph(body, [declare_tensor("image", np.uint8, shape)], row_outputs)
    graph = Graph("handful")
    pixels = Value(graph, "pixels")
    stacked = graph.add_multi_output_node(
        len(row_outputs), "Scan", pixels, body=loop, num_scan_inputs=1
    )
    decisions = record_decisions(
        ForwardOutputs(**dict(zip(OUTPUT_NAMES, stacked, strict=True))), model
    )
    return finish_graph(graph, [declare_tensor("pixels", np.uint8, ["batch", *shape])], decisions)


def _disable_cropping(encoder: Encoder) -> Encoder:
    """Return an encoder for pixels that are already cropped as `encoder` would crop them."""
    records = [
        replace(record, preprocessing=replace(record.preprocessing, crop=1.0))
        for record in encoder.records
    ]
    return replace(encoder, records=tuple(records), use_cache=False).with_onnx_backends()
