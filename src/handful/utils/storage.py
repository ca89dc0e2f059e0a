"""Atomic file writes, file digests and versioned JSON manifests."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from handful.utils.errors import InputError

MAX_FILE_NAME_BYTES = 255


def check_writable(path: Path) -> None:
    """Raise an `InputError` if `path` cannot be written, so that a long task fails early."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Pass a file name.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir():
        raise InputError(f"Cannot write {path}: {directory} is a file, not a directory.")
    if not os.access(path if path.exists() else directory, os.W_OK):
        raise InputError(f"Cannot write {path}: permission denied.")
    if path.is_file():
        try:
            path.open("ab").close()
        except PermissionError as error:  # `os.access` does not see Windows' sharing violations.
            raise InputError(
                f"Cannot write {path}: it is open in another program, such as Excel. "
                "Close it, or choose another name."
            ) from error


def fit_file_name(stem: str, suffix: str) -> str:
    """Return `stem + suffix`, replacing the end of an overlong `stem` with its hash."""
    encoded_stem = os.fsencode(stem)
    max_stem_bytes = MAX_FILE_NAME_BYTES - len(os.fsencode(suffix))
    if len(encoded_stem) <= max_stem_bytes:
        return stem + suffix
    tag = f"~{hashlib.sha256(encoded_stem).hexdigest()[:12]}"
    return encoded_stem[: max_stem_bytes - len(tag)].decode(errors="ignore") + tag + suffix


@contextmanager
def atomic_write(
    path: Path, commit: Callable[[Path, Path], object] = Path.replace
) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete.

    `commit(temporary_path, resolved_path)` performs the replacement.
    """
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device such as /dev/null is written to, never replaced.
            with path.open("wb") as stream:
                yield stream
        else:
            with _open_replacement(path.resolve(), commit) as stream:
                yield stream
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def _open_replacement(path: Path, commit: Callable[[Path, Path], object]) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        commit(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as stream:
        stream.write(content)


def compute_file_digest(path: str | os.PathLike[str]) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_manifest(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    manifest = {"format": kind, "version": version, **content}
    write_bytes(path, (json.dumps(manifest, indent=1) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def read_manifest(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a manifest whose format is `kind`, rejecting a version newer than `version`."""
    manifest = read_json(path)
    if not (
        isinstance(manifest, dict)
        and manifest.get("format") == kind
        and isinstance(manifest.get("version"), int)
    ):
        raise InputError(f"{path} is not a {kind} file.")
    if manifest["version"] > version:
        raise InputError(
            f"{path} has format version {manifest['version']}, and this release reads up to "
            f"version {version}. Upgrade handful to open it."
        )
    return manifest
