"""Validate a container or iterable of images, and iterate over it in order."""

import os
from collections.abc import Iterable, Iterator, KeysView, Mapping, Set
from typing import Any

import numpy as np
from PIL import Image

from handful.data.images.arrays import MAX_CHANNELS, convert_to_array
from handful.data.images.reading import copy_current_frame, read_backing_file
from handful.data.images.sources import (
    FailedImage,
    ImageLike,
    get_source_name,
    is_encoded,
    is_file_object,
    read_file_object,
    wrap_image_errors,
)
from handful.utils.errors import InputError, UnreadableImage

_SINGLE_IMAGE_MESSAGE = "Expected a list of images, but got a single image. Pass [image]."
# A last axis up to this length, after two much longer axes, is a band axis and not the width.
_MAX_INFERRED_BANDS = 16


def collect_images(images: Any) -> list[ImageLike]:
    """Return `images` as a list whose items can be read repeatedly and from any thread.

    Raises:
        InputError: If `images` is a single image, is unordered, or has an ambiguous shape.
    """
    return list(iter_images(images))


def iter_images(images: Any) -> Iterator[ImageLike]:
    """Return a lazy version of `collect_images`. The container is validated immediately."""
    items = _validate_container(images)
    if isinstance(items, list | tuple | np.ndarray):
        _check_no_repeated_frames(items)
        return (_copy_image_source(item) if is_file_object(item) else item for item in items)
    # An iterator may reuse, rewind or close an item after yielding it.
    return map(_copy_image_source, items)


def _validate_container(images: Any) -> Iterable[Any]:
    """Return an iterable over the images in `images`, or raise InputError."""
    if is_encoded(images) or isinstance(images, Image.Image):
        raise InputError(_SINGLE_IMAGE_MESSAGE)
    if isinstance(images, Mapping):
        raise InputError(
            "Expected a list of images, but got a dictionary. Pass the images as a list, "
            "such as list(images.values())."
        )
    if isinstance(images, Set) and not isinstance(images, KeysView):
        raise InputError(
            "Expected a list of images, but got a set, which has no order to match labels or "
            "predictions to. Pass a list, such as sorted(images)."
        )
    if hasattr(images, "__array__") and len(shape := getattr(images, "shape", ())) > 0:
        if len(shape) > 2:
            _check_stack_shape(tuple(shape))
            # A stack on disk, such as an HDF5 data set, is read image by image.
            return convert_to_array(images) if hasattr(images, "detach") else images
        return _flatten_column(convert_to_array(images))
    try:
        return images if isinstance(images, list | tuple) else iter(images)
    except TypeError:
        raise InputError(f"Expected a list of images, but got {type(images).__name__}.") from None


def _flatten_column(table: Any) -> Iterable[Any]:
    """Return the items of a series, or of a one-column table such as a transformer's output."""
    if table.dtype.kind in "buifc" and table.size:
        raise InputError(
            f"Expected images, but got a {'matrix' if table.ndim == 2 else 'row'} of numbers. "
            "For features, pass `encoder=None`; for one grey image, pass [image]."
        )
    if table.ndim == 2 and table.shape[1] != 1:
        raise InputError(
            f"Expected images, but got a table of {table.shape[1]} columns. "
            "Pass the column that holds the images."
        )
    return table.reshape(-1)


def _check_stack_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > 4:
        raise InputError(f"Expected a stack of images, but got an array of shape {list(shape)}.")
    if len(shape) == 4:
        return
    first, middle, last = shape
    if last <= MAX_CHANNELS:
        raise InputError(_SINGLE_IMAGE_MESSAGE)
    if first == 3 or (last <= _MAX_INFERRED_BANDS and min(first, middle) > 2 * last):
        raise InputError(
            f"An array of shape {list(shape)} could be one image or {first} grey ones. "
            "Pass [image] for one, or list(images) for several."
        )


def _check_no_repeated_frames(items: Iterable[Any]) -> None:
    """Reject `list(ImageSequence.Iterator(image))`, which repeats one object at its last frame."""
    if isinstance(items, np.ndarray) and items.dtype != object:
        return
    seen_ids = set()
    for item in items:
        if isinstance(item, Image.Image) and item.format:
            if id(item) in seen_ids and getattr(item, "is_animated", False):
                raise InputError(
                    f"The list repeats one object for several frames of {get_source_name(item)}, "
                    "so they are all the same frame. Pass the ImageSequence.Iterator itself, or a "
                    "copy of each frame."
                )
            seen_ids.add(id(item))


def _copy_image_source(item: Any) -> ImageLike:
    """Return an independent copy of `item`, or a `FailedImage` if it cannot be read."""
    if isinstance(item, str | os.PathLike | bytes):
        return item
    try:
        with wrap_image_errors(item):
            if is_file_object(item):
                return read_file_object(item)
            if is_encoded(item):
                return bytes(item)
            if isinstance(item, Image.Image):
                return read_backing_file(item) or copy_current_frame(item)
            return convert_to_array(item).copy()
    except UnreadableImage as error:
        return FailedImage(get_source_name(item), str(error))
