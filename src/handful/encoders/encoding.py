"""Parallel decoding and encoding of images, with feature caching."""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from handful.data.images.decode import DecodedImage, Pixels, decode_image, log_decode_notice
from handful.data.images.depth import DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.data.images.sources import ImageLike, get_source_name, open_image_file
from handful.encoders.backends.base import InferenceBackend, compute_fingerprint
from handful.encoders.backends.onnx import OnnxBackend
from handful.encoders.feature_cache import FeatureCache, memory_cache
from handful.encoders.features import CONTENT_ID_BYTES, ContentIds, Features
from handful.encoders.file_signatures import compute_file_signature, get_file_state
from handful.utils.cache import get_cache_root
from handful.utils.errors import UnreadableImage
from handful.utils.hardware import map_in_parallel
from handful.utils.progress import track_progress

_MAX_IMAGES_PER_TASK = 16


class LoadedBackbone(NamedTuple):
    """An inference backend and the preprocessing of its input."""

    backend: InferenceBackend
    preprocessing: Preprocessing


@dataclass(frozen=True)
class EncodingResult:
    """The output of `encode_images`.

    Attributes:
        features: One array per backbone, with one row per readable image.
        content_ids: A digest of each readable image's input to the largest backbone.
        errors: The error message of each unreadable image, by input index.
    """

    features: list[Features]
    content_ids: ContentIds
    errors: dict[int, str]


def encode_images(
    backbones: Sequence[LoadedBackbone],
    images: Sequence[ImageLike],
    depth_scale: DepthScale,
    *,
    use_cache: bool,
    description: str = "Encoding images",
) -> EncodingResult:
    """Encode `images` with all `backbones`. `description` labels the progress bar.

    Each thread decodes a batch and then encodes it, so decoding overlaps with inference.
    """
    if len(images) == 1:
        backbones = [_optimize_for_single_image(backbone) for backbone in backbones]
    batch_encoder = BatchEncoder(backbones, depth_scale)
    rows = np.empty((len(images), *batch_encoder.shape), np.float32)
    row_count = 0
    errors: dict[int, str] = {}
    batch_size = min(backbone.backend.batch_size for backbone in backbones)
    batches = [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
    max_batches_per_task = max(1, _MAX_IMAGES_PER_TASK // batch_size)
    with ExitStack() as stack:
        if use_cache and all(backbone.backend.is_cacheable for backbone in backbones):
            persists_all = os.environ.get("HANDFUL_CACHE_IN_MEMORY_IMAGES") == "1"
            if not persists_all:
                batch_encoder.memory_namespace = f"{get_cache_root()} {batch_encoder.fingerprint}"
            if persists_all or any(map(_is_path, images)):
                batch_encoder.cache = stack.enter_context(closing(FeatureCache(batch_encoder)))
        meter = stack.enter_context(track_progress(description, len(images)))
        for results in map_in_parallel(batch_encoder, batches, max_batches_per_task):
            for result in results:
                if isinstance(result, str):
                    errors[row_count + len(errors)] = result
                else:
                    rows[row_count] = result
                    row_count += 1
            meter.advance(len(results))
    return EncodingResult(*batch_encoder.split_rows(rows[:row_count]), errors)


def _is_path(image: ImageLike) -> bool:
    return isinstance(image, str | os.PathLike)


def _optimize_for_single_image(backbone: LoadedBackbone) -> LoadedBackbone:
    if isinstance(backbone.backend, OnnxBackend):
        return LoadedBackbone(backbone.backend.get_single_image_backend(), backbone.preprocessing)
    return backbone


class _CacheMiss(NamedTuple):
    """An image that must be encoded.

    Attributes:
        digest: The cache key. If it is empty, the features are not cached.
        pixels: The input of each backbone.
        warnings: The decoder's warnings, which a later cache hit repeats.
        is_private: The features are cached in memory, and not on disk.
    """

    digest: bytes
    pixels: list[Pixels]
    warnings: tuple[str, ...] = ()
    is_private: bool = False


class BatchEncoder:
    """Decodes each image once for several backbones.

    An image's row has all their features, followed by the bytes of its content identifier, so that
    a cache hit needs no decoding.
    """

    def __init__(self, backbones: Sequence[LoadedBackbone], depth_scale: DepthScale) -> None:
        self._backbones = backbones
        self._depth_scale = depth_scale
        self._widths = [math.prod(backbone.backend.shape) for backbone in backbones]
        sizes = [backbone.preprocessing.size for backbone in backbones]
        self._largest_index = sizes.index(max(sizes))
        self._largest_input = backbones[self._largest_index].preprocessing
        # Twice the input size, so that the antialiasing filter has detail to work with.
        self._min_decoded_side = 2 * self._largest_input.size
        self.shape = (sum(self._widths) + CONTENT_ID_BYTES,)
        self.fingerprint = compute_fingerprint(
            self.shape,
            depth_scale,
            *((backbone.backend.fingerprint, backbone.preprocessing) for backbone in backbones),
        )
        self.cache: FeatureCache | None = None
        self.memory_namespace: str | None = None  # None disables the memory cache.

    def __call__(self, images: Sequence[ImageLike]) -> list[Features | str]:
        """Return the features of each image, or an error message if it is unreadable."""
        lookups = [self._look_up_image(image) for image in images]
        misses = [lookup for lookup in lookups if isinstance(lookup, _CacheMiss)]
        new_rows = self._encode_misses(misses) if misses else []
        for miss, row in zip(misses, new_rows, strict=True):
            if miss.is_private:
                memory_cache.put((self.memory_namespace, miss.digest), row)
            elif miss.digest and self.cache:
                self.cache.put(miss.digest, row, miss.warnings)
        rows = iter(new_rows)
        return [next(rows) if isinstance(lookup, _CacheMiss) else lookup for lookup in lookups]

    def split_rows(self, rows: Features) -> tuple[list[Features], ContentIds]:
        """Return each backbone's features, and the content identifiers."""
        *blocks, content_ids = np.split(rows, np.cumsum(self._widths), axis=1)
        features = [
            block.reshape(len(rows), *backbone.backend.shape)
            for block, backbone in zip(blocks, self._backbones, strict=True)
        ]
        return features, content_ids.astype(np.uint8)

    def _encode_misses(self, misses: list[_CacheMiss]) -> list[Features]:
        blocks = [
            backbone.backend.encode([miss.pixels[index] for miss in misses])
            for index, backbone in enumerate(self._backbones)
        ]
        digests = [
            hashlib.sha256(miss.pixels[self._largest_index].tobytes()).digest() for miss in misses
        ]
        blocks.append(np.array([list(digest[:CONTENT_ID_BYTES]) for digest in digests], np.float32))
        return list(np.concatenate([block.reshape(len(misses), -1) for block in blocks], axis=1))

    def _look_up_image(self, image: ImageLike) -> Features | _CacheMiss | str:
        """Return the cached features, the pixels to encode, or an error message."""
        try:
            if isinstance(image, str | os.PathLike):
                return self._look_up_file(image)
            pixels = self._resize_image(self._decode_image(image))
        except UnreadableImage as error:
            return str(error)
        if not (self.cache or self.memory_namespace):
            return _CacheMiss(b"", pixels)
        content = b"".join([b"pixels", *(array.tobytes() for array in pixels)])
        digest = hashlib.sha256(content).digest()
        if self.cache and not self.memory_namespace:
            features = self.cache.get(digest)
        else:
            features = memory_cache.get((self.memory_namespace, digest))
        if features is not None:
            return features
        return _CacheMiss(digest, pixels, is_private=bool(self.memory_namespace))

    def _look_up_file(self, path: str | os.PathLike[str]) -> Features | _CacheMiss:
        with open_image_file(path) as stream:
            if not self.cache:
                return _CacheMiss(b"", self._resize_image(self._decode_image(stream)))
            initial_state = get_file_state(os.fstat(stream.fileno()))
            digest = _get_content_digest(stream, self.cache)
            if (entry := self.cache.get_with_warnings(digest)) is not None:
                features, warnings = entry
                for warning in warnings:
                    log_decode_notice(get_source_name(stream), warning)
                return features
            stream.seek(0)
            decoded = self._decode_image(stream)
            pixels = self._resize_image(decoded)
            # After a concurrent write, the pixels may not correspond to `digest`.
            is_unchanged = get_file_state(os.fstat(stream.fileno())) == initial_state
            return _CacheMiss(digest if is_unchanged else b"", pixels, decoded.notices)

    def _decode_image(self, image: ImageLike) -> DecodedImage:
        return decode_image(image, self._depth_scale, self._min_decoded_side)

    def _resize_image(self, image: DecodedImage) -> list[Pixels]:
        # Smaller inputs are downscaled from the largest. That is faster, and an exported graph,
        # which receives only the largest, can compute identical pixels.
        largest = image.preprocess(self._largest_input)
        if len(self._backbones) == 1:
            return [largest]
        return [
            backbone.preprocessing.downscale(largest)
            if backbone.preprocessing.has_same_crop(self._largest_input)
            else image.preprocess(backbone.preprocessing)
            for backbone in self._backbones
        ]


def _get_content_digest(stream: BinaryIO, cache: FeatureCache) -> bytes:
    """Return the file's SHA-256, from `cache` if its signature is unchanged."""
    signature = compute_file_signature(stream.fileno())
    if signature and (cached_digest := cache.get_digest(signature)):
        return cached_digest
    digest: bytes = hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]
    if signature:  # Safe after a concurrent write, since the file never has this signature again.
        cache.put_digest(signature, digest)
    return digest
