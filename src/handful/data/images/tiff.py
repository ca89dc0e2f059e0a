"""Read TIFF files that Pillow cannot: high bit depth, multi-band, multi-page or rare codecs."""

import math
import struct
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from handful.data.images.alpha import find_tagged_opaque_value, scale_opacity
from handful.data.images.samples import (
    FIRST_BANDS_ONLY,
    FIRST_FRAME_ONLY,
    MAX_BANDS,
    RawImage,
    Samples,
    convert_low_depth_samples,
    convert_to_uint8,
)
from handful.data.images.sources import (
    check_byte_count,
    check_pixel_count,
    limit_concurrent_decoding,
)
from handful.data.images.tiff_structure import (
    DAMAGED_TIFF_MESSAGE,
    check_segments,
    find_main_page,
    forbid_padding,
)

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2
_GDAL_NO_DATA = 42113
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
# In a file without axis names, a last axis up to this length is a band axis and not the width.
_MAX_INFERRED_BANDS = 16


def open_tiff(stream: IO[bytes]) -> Any:
    """Return a `tifffile.TiffFile` for `stream`. Raise ValueError if it has no readable page."""
    import tifffile  # Imported late throughout this module, to reduce start-up time.

    stream.seek(0)
    # An OME file may reference other files with additional planes. They are not read.
    try:
        tiff = tifffile.TiffFile(stream, name="image.tif", _multifile=False)
    except (tifffile.TiffFileError, struct.error) as error:
        raise ValueError(DAMAGED_TIFF_MESSAGE) from error
    if not tiff.pages:
        raise ValueError(DAMAGED_TIFF_MESSAGE)
    return tiff


def starts_with_thumbnail(tiff: Any) -> bool:
    return find_main_page(tiff) is not tiff.pages.first


def _find_main_series(tiff: Any) -> Any:
    import tifffile

    page = find_main_page(tiff)
    if page is tiff.pages.first:
        return tiff.series[0]
    matches = (series for series in tiff.series if series.keyframe.offset == page.offset)
    return next(matches, None) or tifffile.TiffPageSeries([page], page.shape, page.dtype, page.axes)


def has_channel_pages(tiff: Any) -> bool:
    """Return whether the pages are channels of one image rather than frames."""
    series = tiff.series[0]
    return _has_bands_last(series) or len(_get_channel_page_indices(series)) > 1


def has_frames(tiff: Any) -> bool:
    """Return whether the file has additional images other than reduced-resolution copies."""
    first = _find_main_series(tiff)
    skipped_offsets = (first.keyframe.offset, tiff.pages.first.offset)
    other_series = [
        series for series in tiff.series if series.keyframe.offset not in skipped_offsets
    ]
    page = first.keyframe
    frame_size = (
        page.imagelength
        * page.imagewidth
        * page.samplesperpixel
        * len(_get_channel_page_indices(first))
    )
    is_stack = first.size > frame_size and not _has_bands_last(first)
    return is_stack or any(not other.keyframe.is_reduced for other in other_series)


def read_tiff(tiff: Any, resources: ExitStack) -> RawImage:
    """Return the first frame, with up to three bands. `resources` receives the decoding slot."""
    series = _find_main_series(tiff)
    page = series.keyframe
    if page.dtype is None:
        raise ValueError("the TIFF file's sample type is not supported")
    height, width = (
        series.shape[:2] if _has_bands_last(series) else (page.imagelength, page.imagewidth)
    )
    check_pixel_count(width, height)
    check_segments(page.tags.valueof, tiff.filehandle.size)
    resources.enter_context(limit_concurrent_decoding(width * height))
    with forbid_padding():
        values, band_count = _read_first_frame(series)
    values, alpha = _split_alpha(_normalize_sample_type(values, page), page)
    notices = []
    if band_count - (alpha is not None) > (
        4 if _get_photometric_name(page) == "SEPARATED" else MAX_BANDS
    ):
        notices.append(FIRST_BANDS_ONLY)
    if has_frames(tiff):
        notices.append(FIRST_FRAME_ONLY)
    # A DNG records the orientation only on its thumbnail.
    file_orientation = tiff.pages.first.tags.valueof(ExifTags.Base.Orientation, 1)
    orientation = int(page.tags.valueof(ExifTags.Base.Orientation, file_orientation))
    content = _apply_photometric(values, alpha, page)
    return RawImage(content, (width, height), orientation, page.iccprofile, tuple(notices))


def _has_bands_last(series: Any) -> bool:
    """Return whether `series` is [height, width, bands], which tifffile stores one row per page."""
    if series.kind != "shaped" or series.axes not in ("QYX", "YXQ", "YXC"):
        return False
    height, width, band_count = series.shape
    return band_count <= _MAX_INFERRED_BANDS and min(height, width) > 2 * band_count


def _get_channel_page_indices(series: Any) -> range:
    """Return the indices of the pages that hold the channels of the first frame."""
    page = series.keyframe
    axis = series.axes.find("C")
    if axis < 0 or page.samplesperpixel > 1:
        return range(1)
    step = math.prod(series.shape[axis + 1 :]) // page.size
    return range(0, step * series.shape[axis], step) if step else range(1)


def _read_first_frame(series: Any) -> tuple[NDArray[Any], int]:
    """Return the samples [height, width, bands] and the number of bands in the file."""
    page = series.keyframe
    page_indices = _get_channel_page_indices(series)
    if _has_bands_last(series):
        check_byte_count(series.nbytes, "the decoded image")
        return series.asarray(maxworkers=1), series.shape[2]
    selected_indices = page_indices[:MAX_BANDS]
    check_byte_count(page.nbytes * len(selected_indices), "the decoded image")
    if series.is_truncated:  # Its pages follow the first one's data, without headers of their own.
        planes = list(series.asarray().reshape(-1, *page.shaped)[list(selected_indices)])
    else:
        planes = [_read_page(series[index]) for index in selected_indices]
    # A page's axes are: separate samples, depth, height, width, interleaved samples.
    band_arrays = [
        band_array for plane in planes for band_array in plane.reshape(page.shaped)[:, 0]
    ]
    values = band_arrays[0] if len(band_arrays) == 1 else np.concatenate(band_arrays, axis=2)
    return values, len(page_indices) * page.samplesperpixel


def _read_page(page: Any) -> NDArray[Any]:
    import tifffile

    if page is None:
        raise ValueError("some of its channels are missing, or are stored in other files")
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if max(ends, default=math.inf) > page.parent.filehandle.size:
        raise ValueError("image file is truncated")
    try:
        return page.asarray(maxworkers=1)
    except (tifffile.TiffFileError, RuntimeError) as error:  # Codecs raise RuntimeError.
        raise ValueError(f"{DAMAGED_TIFF_MESSAGE}: {error}") from error


def _get_photometric_name(page: Any) -> str:
    return str(getattr(page.photometric, "name", ""))


def _normalize_sample_type(values: NDArray[Any], page: Any) -> NDArray[Any]:
    """Rescale samples of 2 to 7 bits to 8 bits, and replace complex samples by their magnitude."""
    bits = page.bitspersample
    if (
        values.dtype == np.uint8
        and bits in range(2, 8)
        and _get_photometric_name(page) != "PALETTE"
    ):
        return np.rint(values * np.float32(255 / (2**bits - 1))).astype(np.uint8)
    return np.abs(values) if values.dtype.kind == "c" else values


def _split_alpha(values: NDArray[Any], page: Any) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
    first_extra = page.samplesperpixel - len(page.extrasamples)
    for band, sample_type in enumerate(page.extrasamples, first_extra):
        if sample_type not in (_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA) or band < 1:
            continue
        opacity = values[..., band]
        opaque_value = find_tagged_opaque_value(opacity, _get_full_scale(opacity, page))
        if opaque_value is None:
            continue
        alpha = scale_opacity(opacity, opaque_value)
        values = np.delete(values, band, axis=2)
        if sample_type == _ASSOCIATED_ALPHA and values.dtype != np.bool_:
            unpremultiplied = values * (np.float32(255) / np.maximum(alpha, 1))[..., None]
            if values.dtype.kind != "f":
                unpremultiplied = unpremultiplied.round().clip(max=np.iinfo(values.dtype).max)
            values = unpremultiplied.astype(values.dtype)
        return values, alpha
    return values, None


def _get_full_scale(plane: NDArray[Any], page: Any) -> float:
    if plane.dtype.kind in "fb":
        return 1
    if plane.dtype.kind == "u" and plane.itemsize > 1:
        return 2**page.bitspersample - 1
    return np.iinfo(plane.dtype).max


def _apply_photometric(
    values: NDArray[Any], alpha: NDArray[np.uint8] | None, page: Any
) -> Image.Image | Samples:
    """Convert `values` according to the page's photometric interpretation."""
    photometric = _get_photometric_name(page)
    band_count = values.shape[2]
    if photometric == "PALETTE" and page.colormap is not None and band_count == 1:
        # Some writers store 8-bit colours in the 16-bit colour map.
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        values = colours.astype(np.uint8).take(values[..., 0], axis=0, mode="clip")
    elif photometric == "SEPARATED" and band_count >= 4:
        cmyk_image = _build_image("CMYK", convert_to_uint8(values[..., :4]))
        if alpha is None:
            return cmyk_image
        values = np.asarray(cmyk_image.convert("RGB"))
    elif photometric == "YCBCR" and band_count >= 3 and not _is_decoded_as_rgb(page):
        values = np.asarray(_build_image("YCbCr", convert_to_uint8(values[..., :3])).convert("RGB"))
    elif photometric.endswith("LAB") and band_count >= 3:
        values = np.asarray(_build_lab_image(values[..., :3], photometric).convert("RGB"))
    samples = Samples(
        values[..., :MAX_BANDS],
        alpha,
        is_colour=photometric in ("RGB", "YCBCR", "LINEAR_RAW"),
        inverted=photometric in ("MINISWHITE", "SEPARATED") and band_count < 4,
    )
    return convert_low_depth_samples(
        replace(samples, no_data=_compute_no_data_mask(samples.values, page))
    )


def _is_decoded_as_rgb(page: Any) -> bool:
    return page.compression in _JPEG_COMPRESSIONS and page.planarconfig == 1


def _build_image(mode: str, values: NDArray[np.uint8]) -> Image.Image:
    return Image.frombytes(mode, (values.shape[1], values.shape[0]), values.tobytes())


def _build_lab_image(values: NDArray[Any], photometric: str) -> Image.Image:
    """Return a LAB image in Pillow's encoding: L from 0 to 255, and a and b as signed bytes."""
    if values.dtype.kind == "f":
        levels = np.nan_to_num(values * (2.55, 1, 1)).round().clip((0, -128, -128), (255, 127, 127))
        return _build_image("LAB", levels.astype(np.int16).astype(np.uint8))
    levels = convert_to_uint8(values.astype(f"u{values.itemsize}"))
    if photometric == "ICCLAB":
        levels = levels ^ np.array([0, 128, 128], np.uint8)
    elif photometric == "ITULAB":  # By default, a runs from -85 to 85, and b from -75 to 125.
        scaled = levels * (1, 170 / 255, 200 / 255) - (0, 85, 75)
        levels = scaled.round().astype(np.int16).astype(np.uint8)
    return _build_image("LAB", levels)


def _compute_no_data_mask(values: NDArray[Any], page: Any) -> NDArray[np.bool_] | None:
    """Return the mask of pixels equal to the GDAL no-data value, or None if the tag is absent."""
    try:
        no_data_value = float(page.tags.valueof(_GDAL_NO_DATA, "").replace(",", "."))
    except ValueError:
        return None
    with np.errstate(over="ignore"):
        if values.dtype.kind == "f":  # The tag is text, and often rounded.
            mask = np.isclose(
                values, no_data_value, rtol=1e-5 if abs(no_data_value) > 1e30 else 0, atol=0
            )
        else:
            mask = values == no_data_value
    # Zero in only some bands is a pure colour.
    return np.asarray(mask.all(axis=2) if no_data_value == 0 else mask.any(axis=2))
