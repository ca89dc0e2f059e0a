"""The ONNX Runtime backend. A graph's metadata holds its preprocessing and a self-test."""

import base64
import copy
import json
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np

from handful.data.images.decode import Pixels
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.backends.base import PixelBatch, compute_fingerprint
from handful.encoders.features import Features
from handful.onnx.pooling import ViewWidths
from handful.onnx.session import ThreadedSession, open_session
from handful.utils import cache
from handful.utils.hardware import get_core_count

# Included in the cache key. Increment it when the graph builders' output changes.
GRAPH_VERSION = 5

# The minimum cosine similarity between a graph's features and the float model's. int8 DINOv2-S
# exceeds 0.99. DINOv2-B with all layers in int8 would be below 0.5, and lose its accuracy.
MIN_SIMILARITY = 0.98

# The precision of models saved in format 1: int8 that is calibrated on photos only. It biases the
# features of drawings, and a model's queries must have the same bias as its examples.
LEGACY_INT8_PRECISION = "int8-for-photos"

_MAX_INTRA_OP_THREADS = 8  # The operators are too small, for one image, to use more.


def get_graph_path(backbone_id: str, precision: str) -> Path:
    """Return the cache path of a graph. `backbone_id` is a backbone name or a weights digest."""
    return (
        cache.get_directory("graphs")
        / f"{compute_fingerprint(GRAPH_VERSION, backbone_id, precision)}.onnx"
    )


def build_graph_metadata(
    weights_digest: str,
    precision: str,
    preprocessing: Preprocessing,
    views: ViewWidths,
    probe: Pixels,
    probe_features: Features,
) -> dict[str, str]:
    """Return the metadata that `OnnxBackend` reads. The self-test expects `probe_features`."""
    return {
        "fingerprint": compute_fingerprint(
            GRAPH_VERSION, weights_digest, precision, preprocessing, views
        ),
        "weights_digest": weights_digest,
        "precision": precision,
        "preprocessing": json.dumps(asdict(preprocessing)),
        "views": json.dumps(views),
        "probe": base64.b64encode(probe.tobytes()).decode(),
        "probe_features": json.dumps(probe_features.tolist()),
    }


def compute_min_similarity(actual: Features, expected: Features, views: ViewWidths = ()) -> float:
    """Return the minimum of `1 - relative squared error / 2` over all images and views.

    For L2-normalized views, this is the cosine similarity.
    """
    starts = np.cumsum([0, *(width for _, width in views[:-1])])
    squared_errors, squared_norms = (
        np.add.reduceat(np.square(rows).reshape(len(actual), -1), starts, axis=1)
        for rows in (actual - expected, expected)
    )
    return float(1 - (squared_errors / squared_norms.clip(min=1e-12)).max() / 2)


class OnnxBackend:
    """An `InferenceBackend` that runs one image per session call, on the calling thread.

    Dynamic quantization computes its scales over the whole input, so batching would make an image's
    features depend on the other images. One thread per image also has the highest throughput.
    """

    batch_size = 1
    is_cacheable = True

    def __init__(self, graph: Path | bytes) -> None:
        self._graph = graph
        self._session = open_session(graph)
        self._single_image_calls = 0
        self._threaded_copies: dict[int, Self] = {}
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.fingerprint: str = metadata["fingerprint"]
        self.weights_digest: str = metadata["weights_digest"]
        self.precision: str = metadata["precision"]
        self.preprocessing = Preprocessing(**json.loads(metadata["preprocessing"]))
        self._probe = np.frombuffer(base64.b64decode(metadata["probe"]), np.uint8)
        self._probe_features = np.array(json.loads(metadata["probe_features"]), np.float32)
        self.shape: tuple[int, ...] = self._probe_features.shape
        self.views: ViewWidths = tuple(
            (name, width) for name, width in json.loads(metadata["views"])
        )

    def read_graph(self) -> bytes:
        """Return the serialized ONNX model."""
        return self._graph if isinstance(self._graph, bytes) else self._graph.read_bytes()

    def encode(self, pixels: PixelBatch) -> Features:
        outputs = [self._session.run(None, {"pixels": image[None]})[0] for image in pixels]
        return np.concatenate(outputs)

    def get_single_image_backend(self) -> Self:
        """Return a copy that uses intra-op parallelism, or `self` on the first call.

        A process that encodes only one image would not recover the cost of a second session.
        """
        self._single_image_calls += 1
        if self._single_image_calls == 1:
            return self
        thread_count = min(get_core_count(), _MAX_INTRA_OP_THREADS)
        if thread_count > 1 and thread_count not in self._threaded_copies:
            self._threaded_copies[thread_count] = self._create_threaded_copy(thread_count)
        return self._threaded_copies.get(thread_count, self)

    def _create_threaded_copy(self, thread_count: int) -> Self:
        try:
            session = ThreadedSession(self._graph, thread_count, self._session)
        except Exception:  # The cached file was deleted; see `open_cached_graph` for the type.
            return self
        if session.current.get_modelmeta().custom_metadata_map["fingerprint"] != self.fingerprint:
            return self  # Another process has replaced the file with a different graph.
        threaded_copy = copy.copy(self)
        threaded_copy._session = session
        return threaded_copy

    def compute_similarity(self, pixels: PixelBatch, expected: Features) -> float:
        """Return the minimum cosine similarity between the features of `pixels` and `expected`."""
        return compute_min_similarity(self.encode(pixels), expected, self.views)

    def passes_self_test(self) -> bool:
        """Return whether the graph reproduces the stored float features on this processor."""
        probe = self._probe.reshape(1, *self.preprocessing.shape)
        return self.compute_similarity(probe, self._probe_features[None]) >= MIN_SIMILARITY


def open_cached_graph(path: Path) -> OnnxBackend | None:
    """Open the graph at `path`. Return None if it is missing, corrupt or fails its self-test."""
    try:
        backend = OnnxBackend(path)
        return backend if backend.passes_self_test() else None
    except Exception:  # ONNX Runtime's exceptions have no narrower base class.
        return None
