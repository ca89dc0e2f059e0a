"""Predicts images with a model: all at once, or in batches with constant memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from handful.anomaly.predictors import compute_anomaly_maps
from handful.core.examples import compute_example_digest
from handful.core.predictions import (
    DEFAULT_COVERAGE,
    PredictionBatch,
    check_coverage,
    get_image_path,
)
from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.encoders.lazy_features import LazyFeatures
from handful.model import Model
from handful.utils.errors import UnreadableImage, require
from handful.utils.hardware import limit_threads

# Paths, PIL images or arrays; or, for a model without an encoder, the rows of a feature matrix.
type Images = Any

# A batch of in-memory images ends early at this size.
_MAX_BATCH_BYTES = 128 * 2**20


def predict_images(
    model: Model, images: Images, coverage: float = DEFAULT_COVERAGE
) -> PredictionBatch:
    """Predict `images`. An unreadable one has an entry in the batch's `errors`."""
    check_coverage(coverage)
    if not model.encoder:
        return model.predict(wrap_feature_matrix(images), coverage=coverage)
    paths = [get_image_path(image) for image in images]
    features = LazyFeatures(model.encoder, images)
    patch_scores, digests = {}, {}
    if scorer := model.predictor.patch_scorer:
        for row, result in enumerate(scorer.compute_patch_scores(images)):
            if isinstance(result, UnreadableImage):
                features.errors[row] = str(result)
                continue
            patch_scores[row] = result
            # Beside patch features, the time to hash a file is negligible.
            if (path := paths[row]) and Path(path).is_file():
                digests[row] = compute_example_digest(path)
    return replace(model.predict(features, patch_scores, coverage, digests), paths=paths)


def predict_batches(
    model: Model,
    images: Iterable[Any],
    coverage: float = DEFAULT_COVERAGE,
    *,
    batch_size: int,
    threads: int | None = None,
) -> Iterator[PredictionBatch]:
    """Predict an iterable of any length lazily. Invalid arguments raise an error at once."""
    check_coverage(coverage)
    require(batch_size >= 1, f"`batch_size` must be at least 1; got {batch_size}.")
    require(
        not model.traits.transductive,
        f"{model.method.text} is transductive: each prediction depends on the other images, so "
        "they cannot be streamed. Pass them all to classify().",
    )

    def generate_batches() -> Iterator[PredictionBatch]:
        for batch_images in batch_images_lazily(images, batch_size):
            # The limit must not span the `yield`, where it would apply to the caller's code.
            with limit_threads(threads):
                batch = predict_images(model, batch_images, coverage)
            batch_images.clear()  # The batch refers to this list, which may hold large images.
            yield batch

    return generate_batches()


def batch_images_lazily(images: Iterable[Any], batch_size: int) -> Iterator[list[Any]]:
    """Yield lists of at most `batch_size` images, consuming none before its batch is requested."""
    batch, byte_count = [], 0
    for image in images:
        batch.append(image)
        byte_count += _estimate_memory_size(image)
        if len(batch) == batch_size or byte_count >= _MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def check_heat_map_support(has_example_images: bool) -> None:
    require(
        has_example_images,
        "A heat map shows where an image departs from example images, and there are none.",
    )


def compute_heat_maps(model: Model, images: Images) -> list[Any]:
    """Return each image's anomaly map. Without a good class, the examples' files are read."""
    check_heat_map_support(model.encoder is not None and len(model.examples) > 0)
    assert model.encoder
    return compute_anomaly_maps(model.predictor, model.examples, model.encoder, images)


def wrap_feature_matrix(matrix: Any) -> ImageFeatures:
    return ImageFeatures({DEFAULT_VIEW: np.asarray(matrix, np.float32)})


def _estimate_memory_size(image: Any) -> int:
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height
    return len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)
