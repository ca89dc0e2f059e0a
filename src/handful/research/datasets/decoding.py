"""Parallel decoding of a data set's images, with an on-disk cache of the pixels."""

import logging
import math
import shutil
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

from handful.data.images.decode import Pixels
from handful.data.images.depth import DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.data.images.task_scale import fit_depth_scale
from handful.encoders.backends.base import compute_fingerprint
from handful.research.datasets.dataset_images import (
    CifarRecord,
    DatasetImage,
    get_image_name,
    load_dataset_image,
)
from handful.research.episodes.labelled import MAX_BYTES_IN_MEMORY, LabelledSet
from handful.utils import cache
from handful.utils.errors import InputError, UnreadableImage, format_indented_list
from handful.utils.hardware import map_in_parallel
from handful.utils.progress import track_progress

logger = logging.getLogger(__name__)

_IMAGES_PER_TASK = 32
_MAX_DEPTH_SCALE_SAMPLES = 2000


def choose_dataset_depth_scale(
    classes: Mapping[str, Sequence[DatasetImage]],
) -> DepthScale:
    """Choose one 8-bit conversion for all high-bit-depth images, from an evenly spaced sample."""
    images = [image for class_images in classes.values() for image in class_images]
    sample = images[:: 1 + len(images) // _MAX_DEPTH_SCALE_SAMPLES]
    return fit_depth_scale([image for image in sample if not isinstance(image, CifarRecord)])


def decode_classes(
    classes: Mapping[str, Sequence[DatasetImage]],
    preprocessing: Preprocessing,
    scale: DepthScale | None = None,
) -> LabelledSet:
    """Decode the images of `classes` in order, or read their pixels from the cache.

    Args:
        scale: Conversion of high-bit-depth images to 8 bits; by default chosen from `classes`.

    Raises:
        InputError: If any image is unreadable. The message lists all of them.
    """
    scale = scale or choose_dataset_depth_scale(classes)
    images = [image for class_images in classes.values() for image in class_images]
    key = compute_fingerprint(
        preprocessing, scale, [_get_cache_identity(image) for image in images]
    )
    cache_path = cache.get_directory("datasets") / f"{key}.npy"
    pixels = _read_cached_pixels(cache_path)
    if pixels is None:
        pixels = _decode_images(images, preprocessing, scale)
        _write_cached_pixels(cache_path, pixels)
    sizes = torch.tensor([len(class_images) for class_images in classes.values()])
    return LabelledSet(
        torch.from_numpy(pixels), torch.repeat_interleave(sizes), tuple(classes), preprocessing
    )


def _get_cache_identity(image: DatasetImage) -> tuple[object, ...]:
    """Return file metadata for the cache key; a content hash would cost as much as decoding."""
    try:
        file_stat = Path(image).stat()
    except OSError:
        return (image,)  # Decoding reports the error.
    times = (file_stat.st_mtime_ns, file_stat.st_ctime_ns)
    return (
        file_stat.st_ino,
        file_stat.st_size,
        *times,
        get_image_name(image),
        *getattr(image, "box", ()),
    )


def _allocate_pixels(shape: tuple[int, ...]) -> Pixels:
    """Allocate a uint8 array; above `MAX_BYTES_IN_MEMORY`, memory-map an unnamed temporary file."""
    byte_count = math.prod(shape)
    cache_directory = cache.get_directory("datasets")
    if byte_count <= MAX_BYTES_IN_MEMORY:
        return np.empty(shape, np.uint8)
    cache.create_private_directory("datasets")
    if shutil.disk_usage(cache_directory).free < byte_count:
        raise InputError(
            f"The decoded images need {byte_count / 10**9:.1f} GB in {cache_directory}. "
            "Free some space, or set HANDFUL_CACHE to another disk."
        )
    with tempfile.TemporaryFile(dir=cache_directory) as stream:
        return np.memmap(stream, np.uint8, "w+", shape=shape)


def _decode_images(
    images: Sequence[DatasetImage], preprocessing: Preprocessing, scale: DepthScale
) -> Pixels:
    pixels = _allocate_pixels((len(images), *preprocessing.shape))
    rows = range(len(images))
    tasks = [rows[start : start + _IMAGES_PER_TASK] for start in rows[::_IMAGES_PER_TASK]]
    errors: list[str] = []
    with track_progress("Decoding images", len(images)) as progress_bar:
        decode_task = partial(_decode_rows, pixels, images, preprocessing, scale)
        for task, task_errors in zip(tasks, map_in_parallel(decode_task, tasks, 1), strict=True):
            errors += task_errors
            progress_bar.advance(len(task))
    if errors:
        raise InputError(f"Cannot read these images:{format_indented_list(errors)}")
    return pixels


def _decode_rows(
    pixels: Pixels,
    images: Sequence[DatasetImage],
    preprocessing: Preprocessing,
    scale: DepthScale,
    rows: range,
) -> list[str]:
    """Decode `images[row]` into `pixels[row]` for all `rows`, and return the error messages."""
    errors = []
    for row in rows:
        try:
            pixels[row] = load_dataset_image(images[row], preprocessing, scale)
        except UnreadableImage as error:
            errors.append(str(error))
    return errors


def _read_cached_pixels(cache_path: Path) -> Pixels | None:
    """Return the cached pixels, or None if the file is missing or fails its checksum."""
    try:
        pixels = np.lib.format.open_memmap(cache_path, "c")
        with cache_path.open("rb") as stream:
            stream.seek(pixels.offset + pixels.nbytes)
            checksum = np.lib.format.read_array(stream)
    except Exception:  # Missing or corrupt; numpy's header parser raises many exception types.
        return None
    with suppress(OSError):
        cache_path.touch()  # Updates the timestamp for LRU eviction.
    if zlib.crc32(pixels.data) != checksum:
        return None
    return pixels if pixels.nbytes > MAX_BYTES_IN_MEMORY else np.array(pixels)


def _write_cached_pixels(cache_path: Path, pixels: Pixels) -> None:
    if pixels.nbytes > cache.get_size_limit():
        logger.info(
            "To cache these %d MB of pixels, raise HANDFUL_CACHE_LIMIT_MB.", pixels.nbytes / 10**6
        )
        return
    cache.evict_files("datasets", pixels.nbytes)
    try:
        with cache.write_private_file("datasets", cache_path) as stream:
            np.save(stream, pixels)
            np.save(stream, zlib.crc32(pixels.data))
    except InputError as error:
        logger.warning("%s The images will be decoded again next time.", error)
