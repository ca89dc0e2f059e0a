"""The interface of an inference backend, independent of the library that implements it."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Protocol

from handful.data.images.decode import DECODER_VERSION, Pixels
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.features import DEFAULT_VIEW, Features
from handful.onnx.pooling import ViewWidths

# Images of shape [height, width, channels]. The height varies with an image's tile count.
type PixelBatch = Pixels | Sequence[Pixels]


class InferenceBackend(Hashable, Protocol):
    """Maps pixels to features. An image's features do not depend on the rest of its batch.

    Attributes:
        fingerprint: A digest of the weights, the preprocessing and the precision.
        weights_digest: A digest of the weights.
        shape: The shape of one image's features.
        views: The views that the feature vector concatenates; a pretrained backbone L2-normalizes
            each one. Empty if the features are a spatial map.
        batch_size: The preferred number of images per call of `encode`.
        is_cacheable: Computing the features costs more than reading them from the cache.
    """

    fingerprint: str
    weights_digest: str
    preprocessing: Preprocessing
    shape: tuple[int, ...]
    views: ViewWidths
    batch_size: int
    is_cacheable: bool

    def encode(self, pixels: PixelBatch) -> Features:
        """Return the features [images, *shape]. Thread-safe."""


def create_single_view(shape: tuple[int, ...]) -> ViewWidths:
    """Return one view if `shape` is a vector's, and none if it is a spatial map's."""
    return ((DEFAULT_VIEW, shape[0]),) if len(shape) == 1 else ()


def compute_fingerprint(*components: object) -> str:
    """Return a cache key: the SHA-256 of the decoder version and the `repr` of `components`."""
    return hashlib.sha256(repr((DECODER_VERSION, *components)).encode()).hexdigest()
