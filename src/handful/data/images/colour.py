"""Colour management: alpha compositing, ICC profiles and conversion to sRGB."""

import io
import re
import struct
from functools import cache, lru_cache
from itertools import product
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

# A foreground is near white if this fraction of it reaches this level in every channel.
_NEAR_WHITE_FRACTION = 0.9
_NEAR_WHITE_LEVEL = 224
_THUMBNAIL_SIZE = (32, 32)
# A profile that differs from sRGB by at most this many levels is ignored. Greyscale profiles vary
# more, and applying them would make a greyscale image differ from its RGB copy.
_SRGB_TOLERANCE = 8
_GREY_TOLERANCE = 40

# Colour codes are those of ITU-T H.273, which HEIC and AVIF store in the nclx box.
_D65 = (0.3127, 0.3290)
_DCI_WHITE = (0.314, 0.351)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_SRGB = (_D65, (0.640, 0.330, 0.300, 0.600, 0.150, 0.060))
_WIDE_PRIMARIES = {
    9: (_D65, (0.708, 0.292, 0.170, 0.797, 0.131, 0.046)),
    11: (_DCI_WHITE, _P3),
    12: (_D65, _P3),
}
_LINEAR = 8
_PERCEPTUAL_QUANTISER = 16
_REFERENCE_WHITE_NITS = 203
_NCLX_BOX = re.compile(rb"colrnclx(....)", re.DOTALL)


def composite_alpha(image: Image.Image) -> Image.Image:
    """Return an opaque 8-bit image in a mode that supports interpolation: L, RGB or CMYK.

    Transparent pixels become white, or black if the foreground is nearly white.
    """
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "black" if _is_near_white(layer) else "white")
        image.paste(layer, mask=layer)
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _is_near_white(layer: Image.Image) -> bool:
    """Return whether the visible pixels of an RGBA `layer` would vanish on a white background."""
    thumbnail = layer.resize(_THUMBNAIL_SIZE, Image.Resampling.NEAREST)
    visible_count, near_white_count = _count_near_white_pixels(thumbnail)
    if visible_count > _THUMBNAIL_SIZE[0] and near_white_count < visible_count / 2:
        return False
    visible_count, near_white_count = _count_near_white_pixels(layer)
    return visible_count > 0 and near_white_count >= _NEAR_WHITE_FRACTION * visible_count


def _count_near_white_pixels(layer: Image.Image) -> tuple[int, int]:
    """Return the number of visible pixels, and how many are near white in the darkest channel."""
    counts = layer.histogram(mask=layer.getchannel("A"))
    near_white_count = min(
        sum(counts[start + _NEAR_WHITE_LEVEL : start + 256]) for start in (0, 256, 512)
    )
    return sum(counts[:256]), near_white_count


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return `image` in sRGB, applying its ICC `profile`, such as Display P3, Adobe RGB or CMYK."""
    transform = _build_srgb_transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, or None if it is invalid or unnecessary."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
        is_named_srgb = "srgb" in ImageCms.getProfileDescription(source).lower()
    except (OSError, ImageCms.PyCMSError):
        return None  # Image viewers also ignore an invalid or mismatched profile.
    if mode == "L":
        return transform if _measure_max_level_change(transform, mode) > _GREY_TOLERANCE else None
    # The name is not sufficient: "Linear sRGB" differs greatly from sRGB.
    if is_named_srgb and _measure_max_level_change(transform, mode) <= _SRGB_TOLERANCE:
        return None
    return transform


def _measure_max_level_change(transform: ImageCms.ImageCmsTransform, mode: str) -> int:
    """Return the largest change, in 8-bit levels, that `transform` makes to a grid of colours."""
    colours = np.array([list(product((48, 96, 160, 224), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    before = np.asarray(probe.convert("RGB"))
    after = np.asarray(transform.apply(probe))
    return int(np.abs(after.astype(int) - before).max())


def read_icc_profile(image: Image.Image, stream: IO[bytes] | None = None) -> bytes | None:
    """Return the embedded ICC profile, or one built from the H.273 colour codes; otherwise None.

    `stream` is the image's file. It is needed because Pillow does not expose an AVIF's codes.
    """
    if profile := image.info.get("icc_profile"):
        return profile
    if codes := image.info.get("nclx_profile"):
        return _build_profile_from_codes(
            codes["color_primaries"], codes["transfer_characteristics"]
        )
    if stream and image.format == "AVIF":
        stream.seek(0)
        if box := _NCLX_BOX.search(stream.read(2**14).partition(b"mdat")[0]):
            return _build_profile_from_codes(*struct.unpack(">HH", box[1]))
    return None


@cache
def _build_profile_from_codes(primaries: int, transfer: int) -> bytes | None:
    """Return an ICC profile for H.273 codes, or None for colour spaces that display as sRGB."""
    if primaries not in _WIDE_PRIMARIES and transfer not in (_LINEAR, _PERCEPTUAL_QUANTISER):
        return None
    import imagecodecs  # Imported late, to reduce start-up time.

    white, chromaticities = _WIDE_PRIMARIES.get(primaries, _SRGB)
    curve = np.rint(_linearize_signal(np.linspace(0, 1, 1024), transfer) * 65535).astype(np.uint16)
    return bytes(
        imagecodecs.cms_profile(
            "rgb", whitepoint=white, primaries=chromaticities, transferfunction=curve
        )
    )


def _linearize_signal(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    """Apply the inverse transfer function. The result is in [0, 1], where 1 is reference white.

    Transfer functions other than linear and PQ are approximated by that of sRGB.
    """
    if transfer == _LINEAR:
        return signal
    if transfer == _PERCEPTUAL_QUANTISER:
        root = signal ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        return np.minimum(10_000 * ratio ** (8192 / 1305) / _REFERENCE_WHITE_NITS, 1)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
