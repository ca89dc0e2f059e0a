"""Read high-bit-depth PNG, PNM and JPEG 2000 files, which Pillow would truncate or rescale."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile

from handful.data.images.samples import Samples, convert_to_uint8

_JPEG_2000_START = b"\xff\x4f\xff\x51"
_JPEG_2000_DEPTH_OFFSET = 42


def has_high_depth_samples(image: ImageFile.ImageFile) -> bool:
    """Return whether Pillow would lose sample bits of `image`, which must not be loaded yet."""
    if not image.tile or image.fp is None:
        return False
    match image.format:
        case "PNG":
            return image.mode in ("RGB", "RGBA") and get_raw_mode(image).endswith(";16B")
        case "PPM":
            return image.tile[0].codec_name == "ppm" and _get_pnm_max_value(image) > 255
        case "JPEG2000":
            return image.mode != "CMYK" and _read_jpeg_2000_bit_depth(image.fp) > 8
    return False


def read_high_depth_samples(image: ImageFile.ImageFile, stream: IO[bytes]) -> Samples:
    """Return the full-precision samples of a file for which `has_high_depth_samples` is true."""
    if image.format == "PPM":
        return _build_samples(_read_pnm(image, stream))
    import imagecodecs  # Imported late, to reduce start-up time.

    stream.seek(0)
    if image.format == "PNG":
        return _build_samples(imagecodecs.png_decode(stream.read()))
    values = imagecodecs.jpeg2k_decode(stream.read())
    return _build_samples(
        np.atleast_3d(values), padding_bits=16 - _read_jpeg_2000_bit_depth(stream)
    )


def get_raw_mode(image: ImageFile.ImageFile) -> str:
    """Return Pillow's raw mode, which describes the pixel layout in the file."""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _build_samples(values: NDArray[Any], padding_bits: int = 0) -> Samples:
    """Return `Samples` from greyscale or RGB `values`, optionally followed by an alpha channel."""
    if values.shape[2] % 2:
        return Samples(values, is_colour=values.shape[2] == 3)
    alpha = convert_to_uint8(values[..., -1] << max(padding_bits, 0))
    return Samples(values[..., :-1], alpha, is_colour=values.shape[2] == 4)


def _get_pnm_max_value(image: Any) -> int:
    return int(image.tile[0].args[-1])


def _read_pnm(image: ImageFile.ImageFile, stream: IO[bytes]) -> NDArray[np.uint16]:
    byte_count = 2 * image.width * image.height * len(image.getbands())
    stream.seek(image.tile[0].offset)
    if len(content := stream.read(byte_count)) < byte_count:
        raise ValueError("image file is truncated")
    return np.frombuffer(content, ">u2").astype(np.uint16).reshape(image.height, image.width, -1)


def _read_jpeg_2000_bit_depth(stream: IO[bytes]) -> int:
    """Return the bit depth of the first component, from the codestream header."""
    stream.seek(0)
    _, _, header = stream.read(2**18).partition(_JPEG_2000_START)
    offset = _JPEG_2000_DEPTH_OFFSET - len(_JPEG_2000_START)
    return (header[offset] & 0x7F) + 1 if len(header) > offset else 8
