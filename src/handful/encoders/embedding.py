"""One feature vector per image, for the `embed` command and for evaluating methods."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from handful.data.discovery import find_images
from handful.data.embeddings import write_embeddings
from handful.data.examples import warn_about_duplicate_images
from handful.encoders.encoder import Encoder
from handful.encoders.features import Features
from handful.encoders.lazy_features import LazyFeatures
from handful.utils.errors import InputError, format_indented_list


def embed_images(encoder: Encoder, images: Sequence[Any], description: str = "images") -> Features:
    """Return the weighted concatenation of all the encoder's views, one row per image.

    Raises:
        InputError: An image is unreadable. `description` is the plural noun in the message.
    """
    features = LazyFeatures(encoder, images).fetch_all_rows(encoder.weights, description)
    return features.concatenate_views(encoder.weights)


def embed_directory(directory: Path, output_path: Path, encoder: Encoder) -> tuple[int, list[str]]:
    """Write the features of the images in `directory`; return their count and the read errors.

    An image's label is its first-level subdirectory, or empty if it is directly in `directory`.
    """
    if not directory.is_dir():
        raise InputError(
            f"Directory {directory} does not exist. Expected a directory of images, with one "
            "subdirectory per class if they have labels."
        )
    scan = find_images([directory])
    source = LazyFeatures(encoder.with_depth_scale(scan.images), scan.images)
    features, rows = source.fetch_views(encoder.weights, np.arange(len(source)))
    errors = scan.errors + source.list_errors()
    if not len(rows):
        raise InputError(f"None of the images can be read:{format_indented_list(errors)}")
    paths = [scan.images[row] for row in rows]
    path_components = [Path(path).relative_to(directory).parts for path in paths]
    labels = [components[0] if len(components) > 1 else "" for components in path_components]
    warn_about_duplicate_images(features.list_content_ids(), paths, labels)
    vectors = features.concatenate_views(encoder.weights).reshape(len(paths), -1)
    write_embeddings(output_path, vectors, labels, paths)
    return len(paths), errors
