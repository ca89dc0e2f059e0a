"""Building of a backbone's ONNX graph, in the fastest precision that matches the float model."""

import logging
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from handful.data.images.decode import Pixels, load_pixels
from handful.data.images.preprocessing import Preprocessing
from handful.data.images.sources import ImageLike
from handful.encoders.backends.onnx import (
    LEGACY_INT8_PRECISION,
    MIN_SIMILARITY,
    OnnxBackend,
    build_graph_metadata,
)
from handful.encoders.checkpoints import wrap_weight_errors
from handful.encoders.features import Features
from handful.encoders.specs import BuiltinBackbone, find_builtin_backbone, require_timm
from handful.onnx import recorder
from handful.onnx.architectures import Transformer
from handful.onnx.layers import WeightStore
from handful.onnx.mobilenet import build_mobilenet
from handful.onnx.models import (
    INPUT_NAME,
    OUTPUT_NAME,
    find_weight_matmuls,
    run_graph,
    serialize_graph,
)
from handful.onnx.pooling import Activations, LayerOutput, ViewWidths, pool_views
from handful.onnx.quantization import (
    ERROR_TOLERANCES,
    OutlierChannels,
    apply_smoothquant,
    find_outlier_channels,
    quantize_graph,
)
from handful.onnx.recorder import Graph, Value
from handful.onnx.transformer import build_transformer
from handful.registry import BACKEND_FUNCTIONS
from handful.utils import cache
from handful.utils.errors import InputError
from handful.utils.hardware import limit_thread_pools

logger = logging.getLogger(__name__)


class FloatModel(Protocol):
    """The source of a graph: a built-in backbone's weights, or a torch module to trace."""

    @property
    def title(self) -> str:
        """The model's name in messages."""

    @property
    def preprocessing(self) -> Preprocessing: ...

    @property
    def weights_digest(self) -> str: ...

    @property
    def smoothed(self) -> bool:
        """See `Transformer.smoothed`."""

    def build_float_graph(self, probes: Pixels) -> tuple[Graph, Features, ViewWidths]:
        """Return the float32 graph, the reference features of `probes`, and the view widths."""


class BuiltinFloatModel:
    """A `FloatModel` whose graph is built directly from a weights file, without torch."""

    def __init__(self, backbone: BuiltinBackbone) -> None:
        self._backbone = backbone
        self.title = backbone.name
        self.weights_digest = backbone.weights_digest
        self.preprocessing = backbone.spec.preprocessing
        architecture = backbone.spec.architecture
        self.smoothed = isinstance(architecture, Transformer) and architecture.smoothed

    def build_float_graph(self, probes: Pixels) -> tuple[Graph, Features, ViewWidths]:
        graph = Graph("network")
        with wrap_weight_errors(self._backbone.weights_path, self.title):
            activations = self._build_layers(Value(graph, INPUT_NAME))
        output, views = pool_views(recorder, self._backbone.spec.views, activations)
        graph.name_output(output, OUTPUT_NAME)
        features = [tensors[OUTPUT_NAME] for tensors in run_graph(graph, probes, [OUTPUT_NAME])]
        return graph, np.concatenate(features), views

    def _build_layers(self, pixels: Value) -> dict[LayerOutput | None, Activations]:
        spec = self._backbone.spec
        weights = WeightStore(self._backbone.read_arrays())
        layers = [view.layer for view in spec.views]
        if isinstance(spec.architecture, Transformer):
            activations = build_transformer(
                pixels, weights, spec.preprocessing, spec.architecture, layers
            )
        else:
            activations = build_mobilenet(pixels, weights, spec.preprocessing, layers)
        weights.check_all_consumed()
        return activations


class _Candidate(NamedTuple):
    """A serialized graph, and the float model's features that it must reproduce."""

    precision: str
    content: bytes
    expected_features: Features


def load_float_model(name: str) -> FloatModel:
    """Load the backbone `name`, through timm only if it has no built-in spec."""
    if backbone := find_builtin_backbone(name):
        return BuiltinFloatModel(backbone)
    require_timm(name)
    return BACKEND_FUNCTIONS["load-timm-model"].load()(name)


@limit_thread_pools()
def build_backend(model: FloatModel, precision: str, path: Path) -> OnnxBackend:
    """Build the graph of `model`, validate it on the probe images, and cache it at `path`."""
    logger.info("Preparing %s for this processor, once.", model.title)
    probes = _load_probe_images(
        model.preprocessing, include_drawings=precision != LEGACY_INT8_PRECISION
    )
    for candidate in _iter_candidates(model, precision, probes):
        backend = OnnxBackend(candidate.content)
        similarity = backend.compute_similarity(probes, candidate.expected_features)
        if similarity >= MIN_SIMILARITY:
            _save_graph(path, candidate.content)
            return backend
        logger.info(
            "Not using %s: its cosine similarity to the float model is %.3f.",
            candidate.precision,
            similarity,
        )
        del backend, candidate  # Frees their memory before the next candidate is built.
    raise InputError(
        f"No ONNX graph of {model.title} reproduces the model's features (minimum cosine "
        f"similarity {MIN_SIMILARITY}). Choose another encoder."
    )


def _iter_candidates(model: FloatModel, precision: str, probes: Pixels) -> Iterator[_Candidate]:
    """Yield the graphs that `precision` allows, fastest first."""
    float_graph, expected, views = model.build_float_graph(probes)

    def create_candidate(label: str, graph: Graph) -> _Candidate:
        properties = build_graph_metadata(
            model.weights_digest, label, model.preprocessing, views, probes[0], expected[0]
        )
        content = serialize_graph(graph, model.preprocessing, expected[0].shape, properties)
        return _Candidate(label, content, expected)

    if precision != "float32" and find_weight_matmuls(float_graph):
        for outliers in _iter_outlier_selections(float_graph, probes, model.smoothed):
            yield create_candidate(
                _format_precision(outliers), quantize_graph(float_graph, outliers, model.smoothed)
            )
    float_candidate = create_candidate("float32", float_graph)
    del float_graph  # The serialized graph has its own copy of the weights.
    yield float_candidate


def _iter_outlier_selections(
    float_graph: Graph, probes: Pixels, use_smoothquant: bool
) -> Iterator[OutlierChannels]:
    """Yield growing selections of float32 channels. The last probes are held out for validation."""
    if use_smoothquant:
        apply_smoothquant(float_graph, probes[:4])
        yield {}
    for tolerance in ERROR_TOLERANCES:
        yield find_outlier_channels(float_graph, probes[:3], tolerance)


def _format_precision(outliers: OutlierChannels) -> str:
    """Return the precision label. It is hashed into feature cache keys, so it must not change."""
    return f"int8 but for {sum(map(len, outliers.values()))} channels" if outliers else "int8"


def _save_graph(path: Path, content: bytes) -> None:
    try:
        with cache.write_private_file("graphs", path) as stream:
            stream.write(content)
    except InputError as error:
        logger.warning("%s The graph will be built again next time.", error)


def _load_probe_images(preprocessing: Preprocessing, include_drawings: bool) -> Pixels:
    """Return the images for calibration and validation: photos, crops and line drawings.

    The blank areas of drawings have different quantization errors than photos. The first three
    images select the float32 channels, so the features of saved models depend on them.
    """
    temple = _load_sample_photo("china.jpg")
    flower = _load_sample_photo("flower.jpg")
    probes: list[ImageLike] = [temple]
    if include_drawings:
        drawing = Image.new("L", (224, 224), 255)
        ImageDraw.Draw(drawing).line([(50, 60), (170, 50), (90, 170), (180, 150)], 0, 5)
        probes += [drawing, ImageOps.invert(drawing)]
    probes += [flower[100:324, 200:424], flower, temple[..., 1], temple[:224, :224]]
    return np.stack([load_pixels(probe, preprocessing) for probe in probes])


def _load_sample_photo(name: str) -> Pixels:
    """Read a sample image of scikit-learn, whose import would take longer than most builds."""
    path = metadata.distribution("scikit-learn").locate_file(f"sklearn/datasets/images/{name}")
    with Image.open(str(path)) as photo:
        return np.asarray(photo)
