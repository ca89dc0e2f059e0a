"""Encodes the images that a user passes as examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from handful.core.examples import EncodedExamples, compute_example_digest
from handful.core.predictions import get_image_path
from handful.data.examples import warn_about_duplicate_images
from handful.encoders.encoder import Encoder
from handful.encoders.features import PIXEL_VIEW
from handful.encoders.lazy_features import LazyFeatures
from handful.pipeline.prediction import Images, wrap_feature_matrix


def encode_examples(
    encoder: Encoder | None, images: Images, labels: Sequence[Any], *, pixels: bool = False
) -> EncodedExamples:
    """Compute every view of `images`, and their `pixels` if requested. All must be readable."""
    paths = [get_image_path(image) for image in images]
    names = [path or f"example {row}" for row, path in enumerate(paths)]
    if encoder:
        views = [*encoder.weights, PIXEL_VIEW] if pixels else list(encoder.weights)
        features = LazyFeatures(encoder, images).fetch_all_rows(views, "examples")
    else:
        features = wrap_feature_matrix(images)
    digests = [compute_example_digest(path) if path else "" for path in paths]
    examples = EncodedExamples(features, np.asarray(labels), names, digests)
    if encoder:
        warn_about_duplicate_images(examples.content_ids, names, labels)
    return examples


def index_images(examples: EncodedExamples | None, images: Images) -> dict[bytes, Any]:
    """Map the content identifiers of `examples` to the `images` that they were encoded from."""
    return dict(zip(examples.content_ids, images, strict=True)) if examples else {}
