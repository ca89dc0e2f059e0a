"""Find the main page of a TIFF file, and validate that its strips or tiles are complete."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from PIL.ExifTags import Base as Tag

DAMAGED_TIFF_MESSAGE = "the TIFF file is damaged or truncated"
MAX_UNMARKED_THUMBNAIL_SIDE = 512

_MAX_SEARCHED_PAGES = 8
_COLOUR_FILTER_ARRAY = 32803
# Upper bounds on decoded bytes per stored byte, by compression: none, LZW, JPEG, Deflate, PackBits.
_MAX_COMPRESSION_RATIOS = {1: 1, 5: 4096, 7: 1024, 8: 1100, 32946: 1100, 32773: 64}
# The fax codes take at least one bit per row.
_FAX_COMPRESSIONS = (2, 3, 4)

_is_decoding = ContextVar("is_decoding", default=False)


def _raise_on_padding(record: logging.LogRecord) -> bool:
    if _is_decoding.get() and record.getMessage().endswith("padded"):
        raise ValueError(f"{DAMAGED_TIFF_MESSAGE}: it holds fewer pixels than it declares")
    return True


logging.getLogger("tifffile").addFilter(_raise_on_padding)


@contextmanager
def forbid_padding() -> Iterator[None]:
    """Raise ValueError where tifffile would pad a short segment, which it reports only by a log."""
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


def check_segments(get_tag: Callable[[int, Any], Any], file_size: int) -> None:
    """Raise ValueError unless the strips or tiles can hold the image that a page declares.

    Decoders allocate the declared size and fill what is missing with zeros.
    `get_tag(code, default)` returns the value of one of the page's tags.
    """

    def get_values(*codes: int, default: int = 0) -> list[int]:
        values = next((v for code in codes if (v := get_tag(code, None)) is not None), default)
        return [int(value) for value in (values if np.iterable(values) else [values])]

    width = get_values(Tag.ImageWidth)[0]
    height = get_values(Tag.ImageLength)[0]
    segment_width = get_values(Tag.TileWidth)[0] or width
    segment_height = get_values(Tag.TileLength, Tag.RowsPerStrip)[0] or height
    sample_count = get_values(Tag.SamplesPerPixel, default=1)[0]
    plane_count = sample_count if get_values(Tag.PlanarConfiguration)[0] == 2 else 1
    compression = get_values(Tag.Compression, default=1)[0]
    offsets = get_values(Tag.TileOffsets, Tag.StripOffsets)
    byte_counts = get_values(Tag.TileByteCounts, Tag.StripByteCounts, default=file_size)
    if compression == 6 or not width * height:  # Old-style JPEG keeps its data in other tags.
        return
    error = ValueError(
        f"{DAMAGED_TIFF_MESSAGE}: it declares {width} x {height} pixels but holds fewer"
    )
    expected_count = math.ceil(width / segment_width) * math.ceil(height / segment_height)
    expected_count *= plane_count
    # A sparse GeoTIFF omits the segments that hold no data.
    stored_count = sum(offset > 0 for offset in offsets)
    if not stored_count or len(offsets) < expected_count:
        raise error
    stored_bytes = min(sum(byte_counts) or file_size, file_size)
    stored_fraction = stored_count / len(offsets)
    if get_values(Tag.PhotometricInterpretation)[0] == 6:
        sample_count = 1  # Chroma may be subsampled.
    bits = min(get_values(Tag.BitsPerSample, default=1))
    decoded_bytes = width * height * sample_count * bits / 8 * stored_fraction
    if compression == 1:
        stored_bytes = file_size  # Some writers record wrong byte counts, and readers ignore them.
    if decoded_bytes > stored_bytes * _MAX_COMPRESSION_RATIOS.get(compression, math.inf):
        raise error
    if compression in _FAX_COMPRESSIONS and height * stored_fraction > 8 * stored_bytes:
        raise error


def find_main_page(tiff: Any) -> Any:
    """Return the first page or, if that is a thumbnail, the full-resolution page."""
    first = tiff.pages.first
    if not first.is_reduced and max(_get_size(first)) > MAX_UNMARKED_THUMBNAIL_SIDE:
        return first
    following = (page.aspage() for page in itertools.islice(tiff.pages, 1, _MAX_SEARCHED_PAGES))
    pages = [*(first.pages or ()), *following]
    larger_pages = [page for page in pages if _is_thumbnail_of(first, page)]
    # A DNG's rendered preview is closer to the photo than its raw mosaic.
    return max(
        larger_pages,
        key=lambda page: (page.photometric != _COLOUR_FILTER_ARRAY, math.prod(_get_size(page))),
        default=first,
    )


def _get_size(page: Any) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _is_thumbnail_of(thumbnail: Any, page: Any) -> bool:
    small_width, small_height = _get_size(thumbnail)
    width, height = _get_size(page)
    if page.is_mask or width * height <= small_width * small_height:
        return False
    has_same_aspect = abs(small_width * height - small_height * width) <= max(width, height)
    return thumbnail.is_reduced or (has_same_aspect and width >= 2 * small_width)
