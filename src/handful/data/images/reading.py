"""Select a decoder for each image: Pillow, unless it would lose samples or bands."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from handful.data.images import tiff
from handful.data.images.alpha import find_tagged_opaque_value
from handful.data.images.arrays import convert_to_array, read_array
from handful.data.images.colour import read_icc_profile
from handful.data.images.high_depth_formats import (
    get_raw_mode,
    has_high_depth_samples,
    read_high_depth_samples,
)
from handful.data.images.samples import FIRST_FRAME_ONLY, HIGH_DEPTH_GREY_MODES, RawImage, Samples
from handful.data.images.sources import (
    ImageLike,
    NamedBytes,
    check_pixel_count,
    get_source_name,
    is_encoded,
    limit_concurrent_decoding,
    open_image_file,
    read_file_object,
    wrap_image_errors,
)
from handful.data.images.tiff_structure import check_segments, find_main_page

# Only formats that Pillow decodes in-process. EPS, for example, would start another program.
_COMMON_FORMATS = ("JPEG", "PNG")
_OTHER_FORMATS = ("BMP", "GIF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000", "TIFF")
# JPEG is omitted: its additional frames are previews and depth maps, which need no warning.
_FORMATS_WITH_FRAMES = frozenset({"PNG", "GIF", "WEBP", "AVIF", "HEIF"})
# None, the fax codes, LZW, JPEG, Deflate and PackBits: those in every build of Pillow.
_PILLOW_COMPRESSIONS = frozenset({1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32946})
_PNG_DEPTH_OFFSET = 24
_TIFF_IMAGE_DEPTH = 32997
_TIFF_JPEG = 7
_MAX_TYPICAL_JPEG_PIXELS_PER_BYTE = 64

# Guards callers' lazily opened PIL images, which several threads may share.
_pil_image_lock = threading.Lock()

# These libraries' log records are either harmless or followed by an exception that is reported.
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())
logging.getLogger("PIL.TiffImagePlugin").addFilter(
    lambda record: not str(record.msg).startswith("More samples per pixel")
)


@contextmanager
def read_raw_image(
    source: ImageLike, min_side: int | None = None, *, prefer_pillow: bool = False
) -> Iterator[RawImage]:
    """Decode `source`. Within the context, any exception becomes an `UnreadableImage`.

    A large image holds one of the limited decoding slots until the context exits.

    Args:
        min_side: A JPEG may be downscaled as long as both sides keep this length.
        prefer_pillow: Use Pillow's result, except for 16-bit colour PNG and TIFF. Models that scale
            by sensor bits were fitted on that result.
    """
    with wrap_image_errors(source), ExitStack() as resources:
        if isinstance(source, Image.Image) and not prefer_pillow:
            source = read_backing_file(source) or source
        if is_encoded(source):
            stream = resources.enter_context(open_image_file(source))
            yield _read_file(stream, min_side, prefer_pillow, resources)
        elif isinstance(source, Image.Image):
            check_pixel_count(*source.size)
            with _pil_image_lock:
                raw_image = _load_pil_image(source)
            yield raw_image
        else:
            yield read_array(source)


def is_high_depth(source: ImageLike) -> bool:
    """Return whether `source` needs a `DepthScale`, without decoding its pixels."""
    with wrap_image_errors(source):
        if isinstance(source, Image.Image):
            with _pil_image_lock:
                return source.mode in HIGH_DEPTH_GREY_MODES or _would_lose_bits(source)
        if not is_encoded(source):
            return convert_to_array(source).dtype not in (np.uint8, np.bool_)
        with open_image_file(source) as stream:
            header = stream.read(_PNG_DEPTH_OFFSET + 1)
            if header.startswith(b"\xff\xd8"):
                return False
            if header.startswith(b"\x89PNG"):
                return header[_PNG_DEPTH_OFFSET] == 16
            if header.startswith(tiff.SIGNATURES):
                image = _open_tiff_with_pillow(stream)
                if image and _has_8_bit_samples(image) and not _has_multiple_pages(image):
                    return False
                with tiff.open_tiff(stream) as file:
                    return find_main_page(file).dtype not in (np.uint8, np.bool_)
            image = _open_with_pillow(stream)
            return image.mode in HIGH_DEPTH_GREY_MODES or has_high_depth_samples(image)


def read_backing_file(image: Image.Image) -> NamedBytes | None:
    """Return the file content of an unloaded `image` if Pillow would lose bits; otherwise None."""
    with _pil_image_lock:
        if not _would_lose_bits(image):
            return None
        content = read_file_object(getattr(image, "fp", None))
    content.name = get_source_name(image)
    return content


def copy_current_frame(image: Image.Image) -> Image.Image:
    """Return a copy of the current frame, with the metadata that `read_raw_image` needs."""
    check_pixel_count(*image.size)
    with _pil_image_lock:
        raw_image = _load_pil_image(image)
        copy = image.copy()
    copy.getexif()[ExifTags.Base.Orientation] = raw_image.orientation
    return copy


def _would_lose_bits(image: Image.Image) -> bool:
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp):
        return False
    if image.format == "TIFF":
        return image.tell() == 0 and not image.is_animated and not _has_8_bit_samples(image)  # type: ignore[attr-defined]
    return image.tell() == 0 and has_high_depth_samples(image)


def _read_file(
    stream: IO[bytes], min_side: int | None, prefer_pillow: bool, resources: ExitStack
) -> RawImage:
    if stream.read(4) in tiff.SIGNATURES:
        return _read_tiff(stream, prefer_pillow, resources)
    image = _open_with_pillow(stream)
    size = image.size
    check_pixel_count(*size)
    if min_side:
        image.draft(None, (min_side, min_side))
    resources.enter_context(limit_concurrent_decoding(image.width * image.height))
    notices = _get_frame_notices(image)
    profile = read_icc_profile(image, stream)
    if has_high_depth_samples(image) and (image.format == "PNG" or not prefer_pillow):
        orientation = _read_orientation(image)
        return RawImage(read_high_depth_samples(image, stream), size, orientation, profile, notices)
    _rescale_transparency_key(image)
    raw_image = _load_pil_image(image)
    return RawImage(
        raw_image.content, size, raw_image.orientation, raw_image.profile or profile, notices
    )


def _read_tiff(stream: IO[bytes], prefer_pillow: bool, resources: ExitStack) -> RawImage:
    image = _open_tiff_with_pillow(stream)
    has_unused_pages = False
    use_pillow = image and _is_pillow_compatible(image, prefer_pillow)
    # ImageJ may store additional pages without headers, which Pillow does not detect.
    if use_pillow and (_has_multiple_pages(image) or _is_from_imagej(image)):
        with suppress(ValueError), tiff.open_tiff(stream) as file:
            has_channels = tiff.has_channel_pages(file)
            has_unused_pages = has_channels or tiff.has_frames(file)
            use_pillow = prefer_pillow or not (has_channels or tiff.starts_with_thumbnail(file))
    if use_pillow:
        check_pixel_count(*image.size)
        file_size = stream.seek(0, os.SEEK_END)
        check_segments(image.tag_v2.get, file_size)
        # Pillow pads a JPEG segment that is smaller than declared; tifffile rejects it.
        is_jpeg = image.tag_v2.get(ExifTags.Base.Compression) == _TIFF_JPEG
        pixels_per_byte = image.width * image.height / file_size
        use_pillow = not (is_jpeg and pixels_per_byte > _MAX_TYPICAL_JPEG_PIXELS_PER_BYTE)
    if use_pillow:
        with ExitStack() as attempt, suppress(OSError, ValueError):
            attempt.enter_context(limit_concurrent_decoding(image.width * image.height))
            raw_image = replace(
                _load_pil_image(image), notices=(FIRST_FRAME_ONLY,) if has_unused_pages else ()
            )
            if prefer_pillow or not _has_data_in_alpha(image):
                resources.enter_context(attempt.pop_all())
                return raw_image
    return tiff.read_tiff(resources.enter_context(tiff.open_tiff(stream)), resources)


def _has_multiple_pages(image: Any) -> bool:
    return image.is_animated or ExifTags.Base.SubIFDs in image.tag_v2


def _has_data_in_alpha(image: Image.Image) -> bool:
    if image.mode not in ("RGBA", "LA"):
        return False
    return find_tagged_opaque_value(np.asarray(image.getchannel("A")), 255) is None


def _open_tiff_with_pillow(stream: IO[bytes]) -> Any:
    """Return the opened image, or None if Pillow does not support its layout."""
    from PIL import TiffImagePlugin  # Imported late, to reduce start-up time.

    stream.seek(0)
    try:
        return TiffImagePlugin.TiffImageFile(stream)
    except (SyntaxError, OSError, ValueError):
        return None


def _has_8_bit_samples(image: Any) -> bool:
    """Return whether the TIFF's samples are unsigned and have at most 8 bits."""
    tags = image.tag_v2
    is_unsigned = set(tags.get(ExifTags.Base.SampleFormat, (1,))) == {1}
    return is_unsigned and max(tags.get(ExifTags.Base.BitsPerSample, (1,))) <= 8


def _is_pillow_compatible(image: Any, prefer_pillow: bool) -> bool:
    """Return whether Pillow should decode this TIFF instead of tifffile."""
    tags = image.tag_v2
    band_count = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    is_planar = band_count > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == 2
    if prefer_pillow:
        return _has_8_bit_samples(image) or image.mode not in ("RGB", "RGBA")
    return (
        _has_8_bit_samples(image)
        and tags.get(ExifTags.Base.Compression, 1) in _PILLOW_COMPRESSIONS
        and not (is_planar and image.mode == "LAB")  # Pillow misreads the signs.
        and band_count <= len(image.getbands())
        and tags.get(_TIFF_IMAGE_DEPTH, 1) == 1
        # Pillow reads the file's header in place of a segment that a sparse file omits.
        and 0 not in tags.get(ExifTags.Base.TileOffsets, tags.get(ExifTags.Base.StripOffsets, ()))
    )


def _is_from_imagej(image: Any) -> bool:
    return str(image.tag_v2.get(ExifTags.Base.ImageDescription)).startswith("ImageJ")


def _open_with_pillow(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Open `stream`, trying JPEG and PNG first: other formats make Pillow import all plugins."""
    with suppress(UnidentifiedImageError):
        return Image.open(stream, formats=_COMMON_FORMATS)
    _register_heif()
    return Image.open(stream, formats=_OTHER_FORMATS)


@cache
def _register_heif() -> None:
    import pillow_heif  # Imported late, to reduce start-up time.

    pillow_heif.register_heif_opener()


def _load_pil_image(image: Image.Image) -> RawImage:
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise ValueError("its file was closed before it was loaded. Pass the path, or image.copy()")
    image.load()
    content = Samples.from_greyscale_image(image) if image.mode in HIGH_DEPTH_GREY_MODES else image
    return RawImage(content, image.size, _read_orientation(image), read_icc_profile(image))


def _get_frame_notices(image: Image.Image) -> tuple[str, ...]:
    has_frames = image.format in _FORMATS_WITH_FRAMES and getattr(image, "is_animated", False)
    return (FIRST_FRAME_ONLY,) if has_frames else ()


def _read_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError):
        return 1  # The pixels are still usable if the metadata is invalid.


def _rescale_transparency_key(image: ImageFile.ImageFile) -> None:
    """Rescale a 2- or 4-bit PNG's transparency key to 8 bits; Pillow rescales only the samples."""
    if image.format == "PNG" and "transparency" in image.info:
        max_level = {"L;2": 3, "L;4": 15}.get(get_raw_mode(image))
        if max_level and image.info["transparency"] <= max_level:
            image.info["transparency"] *= 255 // max_level
