"""Image sources: their types, byte access, display names and size limits."""

import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from handful.utils.errors import UnreadableImage

MAX_PIXELS = 210_000_000
MAX_FILE_BYTES = 2 * 10**9
# At most two images above this size are decoded concurrently, to bound memory use.
_LARGE_IMAGE_PIXELS = 20_000_000
_large_image_semaphore = threading.BoundedSemaphore(2)


class NamedBytes(bytes):
    """The content of a file object, with its name for error messages."""

    name: str


@dataclass(frozen=True)
class FailedImage:
    """The record of a read error. It replaces the image in a batch, so that the others proceed."""

    name: str
    message: str


# Any object that numpy can convert to an array, such as a torch tensor, is also accepted.
type ImageLike = (
    str | os.PathLike[str] | bytes | BinaryIO | Image.Image | NDArray[Any] | FailedImage
)

_BYTES_TYPES = (bytes, bytearray, memoryview)


def is_file_object(source: object) -> bool:
    return hasattr(source, "read") and not hasattr(source, "__array__")


def is_encoded(source: object) -> bool:
    """Return whether `source` is a path, bytes or a file object, rather than decoded pixels."""
    return isinstance(source, (str, os.PathLike, *_BYTES_TYPES)) or is_file_object(source)


def get_source_name(source: object) -> str:
    """Return the name of `source` for use in messages."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return name if isinstance(name, str) else "an image in memory"


@contextmanager
def wrap_image_errors(source: object) -> Iterator[None]:
    """Convert any exception in the context to an `UnreadableImage` that names `source`."""
    if isinstance(source, FailedImage):
        raise UnreadableImage(source.message)
    try:
        yield
    except UnreadableImage:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImage(
            f"{get_source_name(source)}: damaged, or not an image in a known format"
        ) from error
    except Exception as error:  # Decoders raise many kinds of error on damaged data.
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise UnreadableImage(f"{get_source_name(source)}: {cause}") from error


@contextmanager
def open_image_file(source: Any) -> Iterator[BinaryIO]:
    """Yield a seekable stream at offset 0 for a path, bytes or a binary file object.

    Any exception in the context becomes an `UnreadableImage`.
    """
    with wrap_image_errors(source):
        if isinstance(source, str | os.PathLike):
            status = Path(source).stat()
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("not a regular file")
            check_byte_count(status.st_size)
            with Path(source).open("rb") as stream:
                yield stream
        elif isinstance(source, io.BufferedReader | io.BytesIO) and source.seekable():
            check_byte_count(source.seek(0, os.SEEK_END))
            source.seek(0)
            yield source
        else:
            content = source if isinstance(source, _BYTES_TYPES) else read_file_object(source)
            check_byte_count(len(content))
            yield io.BytesIO(content)


def read_file_object(file: Any) -> NamedBytes:
    """Return the whole content of a binary `file`, regardless of its current position."""
    if getattr(file, "closed", False):
        raise ValueError("the file has been closed")
    if isinstance(file, io.TextIOBase):
        raise ValueError("the file is open as text. Open it with 'rb'")
    if hasattr(file, "seek") and getattr(file, "seekable", lambda: True)():
        file.seek(0)
    buffer = io.BytesIO()
    while buffer.tell() <= MAX_FILE_BYTES and (chunk := file.read(2**20)):
        buffer.write(chunk)
    check_byte_count(buffer.tell())
    content = NamedBytes(buffer.getbuffer())
    content.name = get_source_name(file)
    return content


def check_pixel_count(width: int, height: int) -> None:
    """Raise ValueError if the image is empty or exceeds `MAX_PIXELS`."""
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(
            f"{width} x {height} pixels is outside the limit of {MAX_PIXELS // 10**6} megapixels"
        )


def check_byte_count(byte_count: int, subject: str = "the file") -> None:
    """Raise ValueError if `byte_count` is 0 or exceeds `MAX_FILE_BYTES`."""
    if byte_count == 0:
        raise ValueError(f"{subject} is empty")
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(f"{subject} exceeds the limit of {MAX_FILE_BYTES // 10**9} GB")


def limit_concurrent_decoding(pixel_count: int) -> AbstractContextManager[Any]:
    """Return a context manager that blocks until `pixel_count` pixels may be decoded."""
    return _large_image_semaphore if pixel_count > _LARGE_IMAGE_PIXELS else nullcontext()
