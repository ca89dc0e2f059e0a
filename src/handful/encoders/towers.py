"""Partial download of one tower from a checkpoint that contains several.

A safetensors file is an 8-byte header length, a JSON header, and the tensor data. The tensors of a
tower are contiguous, so that byte range with a new header is a valid safetensors file.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants

from handful.encoders.hub import explain_download_errors, log_download, open_hub_file
from handful.encoders.weights import (
    WEIGHTS_FILE,
    build_public_url,
    find_cached_file,
    get_manual_weights_path,
)
from handful.utils.downloads import MEGABYTE, ChecksumError, download_file, write_with_progress
from handful.utils.errors import InputError

logger = logging.getLogger(__name__)

# Yields a file's bytes from a start offset to a stop offset, in chunks.
type RangeReader = Callable[[int, int], Iterator[bytes]]

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 10 * MEGABYTE


class _InvalidHeaderError(Exception):
    """The file does not begin with a safetensors header that lists the tower."""


class _MissingTowerError(_InvalidHeaderError):
    """The header is valid, but lists none of the tower's tensors."""


@dataclass(frozen=True)
class Tower:
    """The tensors whose names begin with one of `prefixes`, in a pinned revision of a repository.

    Attributes:
        title: The tower's name in messages.
        size: The size in bytes of a safetensors file with only these tensors.
        sha256: The digest of that file.
    """

    title: str
    repository: str
    revision: str
    prefixes: tuple[str, ...]
    size: int
    sha256: str

    @property
    def model_name(self) -> str:
        return self.repository.rpartition("/")[2]


SIGLIP2_IMAGE_TOWER = Tower(
    "SigLIP 2's image tower",
    "google/siglip2-base-patch16-224",
    revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    prefixes=("vision_model.",),
    size=371_561_656,
    sha256="deb38328ad092a7b208b63a43f99636465a394a32b86445ce005dbb68995a1ad",
)


def find_tower(tower: Tower) -> Path:
    """Return the path of a verified safetensors file that contains `tower`, and possibly others.

    The tower is downloaded only if it is not on disk.
    """
    file_name = f"{tower.model_name}-{tower.sha256[:16]}.safetensors"
    download_path = Path(constants.HF_ASSETS_CACHE, "handful", file_name)
    manual_path = get_manual_weights_path(tower.model_name)
    hub_path = find_cached_file(tower.repository, WEIGHTS_FILE, tower.revision)
    for path in (download_path, manual_path.with_name(file_name), manual_path, hub_path):
        if path is None or not path.is_file():
            continue
        if path == manual_path and _lacks_tower(path, tower):  # It may contain only another tower.
            logger.info("%s does not contain %s.", path, tower.title)
            continue
        if not _has_valid_checksum(path, tower):
            raise InputError(
                f"{path.resolve()} is damaged or does not hold {tower.title}: its checksum "
                "differs. Replace it, or delete it if it was downloaded."
            )
        return path
    url = build_public_url(tower.repository, tower.revision)
    with explain_download_errors(tower.title, url, manual_path):
        try:
            download_file(
                download_path,
                partial(_append_tower, tower),
                partial(_has_valid_checksum, tower=tower),
            )
        except (ChecksumError, _InvalidHeaderError) as error:
            raise InputError(
                f"The file from {constants.ENDPOINT} is not {tower.title}, and was deleted. Try "
                f"again, or download\n  {url}\nelsewhere and save it as\n  {manual_path}"
            ) from error
    return download_path


def _lacks_tower(path: Path, tower: Tower) -> bool:
    try:
        _locate_tower(partial(_read_file_range, path), tower.prefixes)
    except _InvalidHeaderError as error:
        return isinstance(error, _MissingTowerError)
    return False


def _has_valid_checksum(path: Path, tower: Tower) -> bool:
    read_range = partial(_read_file_range, path)
    try:
        header, start, stop = _locate_tower(read_range, tower.prefixes)
    except _InvalidHeaderError:
        return False
    digest = hashlib.sha256(header)
    for chunk in read_range(start, stop):
        digest.update(chunk)
    return digest.hexdigest() == tower.sha256


def _locate_tower(read_range: RangeReader, prefixes: tuple[str, ...]) -> tuple[bytes, int, int]:
    """Return the header of a tower-only file, and the tower's byte range in the source file."""
    length = int.from_bytes(b"".join(read_range(0, _LENGTH_BYTES)), "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise _InvalidHeaderError
    data_start = _LENGTH_BYTES + length
    source_header = b"".join(read_range(_LENGTH_BYTES, data_start))
    try:
        entries = json.loads(source_header)
        tensors = {name: entry for name, entry in entries.items() if name.startswith(prefixes)}
        if not tensors:
            raise _MissingTowerError
        offsets = [int(offset) for entry in tensors.values() for offset in entry["data_offsets"]]
        min_offset = min(offsets)
        max_offset = max(offsets)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _InvalidHeaderError from error
    for entry in tensors.values():
        entry["data_offsets"] = [offset - min_offset for offset in entry["data_offsets"]]
    header = json.dumps(tensors, sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)  # Keeps the tensors aligned.
    return (
        len(header).to_bytes(_LENGTH_BYTES, "little") + header,
        data_start + min_offset,
        data_start + max_offset,
    )


def _append_tower(tower: Tower, stream: BinaryIO) -> None:
    """Download the tower-only file into `stream`, resuming at the stream's position."""
    remote_file = open_hub_file(tower.repository, WEIGHTS_FILE, tower.revision)
    header, start, stop = _locate_tower(remote_file.read_range, tower.prefixes)
    if len(header) + stop - start != tower.size:
        raise _InvalidHeaderError
    log_download(f"the weights of {tower.title}", tower.size)
    stream.write(header[stream.tell() :])
    chunks = remote_file.read_range(start + stream.tell() - len(header), stop)
    write_with_progress(stream, chunks, tower.size)


def _read_file_range(path: Path, start: int, stop: int) -> Iterator[bytes]:
    with path.open("rb") as stream:
        stream.seek(start)
        while chunk := stream.read(min(stop - stream.tell(), MEGABYTE)):
            yield chunk
