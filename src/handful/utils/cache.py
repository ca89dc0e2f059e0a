"""The cache directory: its location, permissions, size limit and eviction."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

import platformdirs

from handful.utils.errors import require
from handful.utils.storage import atomic_write

CacheSection = Literal["features", "datasets", "graphs"]

DEFAULT_LIMIT_MB = 2000
DIRECTORY_MODE = 0o700
FILE_MODE = 0o600

# `HANDFUL_CACHE` may be a directory with other content, so only files that match these patterns are
# counted or deleted.
_FILE_PATTERNS: dict[CacheSection, str] = {
    "features": r"handful-features-\d+\.sqlite(-journal)?",
    "datasets": r"[0-9a-f]{64}\.npy",
    "graphs": r"[0-9a-f]{64}\.onnx",
}
SECTIONS = tuple(_FILE_PATTERNS)


def get_cache_root() -> Path:
    """Return `HANDFUL_CACHE` if it is set, or else the platform's user cache directory."""
    configured_path = os.environ.get("HANDFUL_CACHE")
    if configured_path:
        return Path(configured_path).expanduser()
    return platformdirs.user_cache_path("handful", appauthor=False)


def get_directory(section: CacheSection) -> Path:
    return get_cache_root() / section


def create_private_directory(section: CacheSection) -> None:
    """Create the directory of `section`, and revoke other users' access to an existing cache.

    A directory that may have other content keeps its mode: an existing `HANDFUL_CACHE`, and a
    subdirectory of it that contains other files.
    """
    get_cache_root().mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    get_directory(section).mkdir(DIRECTORY_MODE, exist_ok=True)
    restrict_access()


def restrict_access() -> None:
    """Revoke other users' access to the cache's files and to the directories that it owns."""
    is_default = not os.environ.get("HANDFUL_CACHE")
    for section in SECTIONS:
        if not _is_accessible_to_others(get_directory(section)):
            continue
        with suppress(OSError):
            cache_files = list_files(section)
            for path in cache_files:
                make_private(path)
            if is_default or (
                cache_files and set(get_directory(section).iterdir()) == set(cache_files)
            ):
                make_private(get_directory(section))
    if is_default:
        make_private(get_cache_root())


def make_private(path: Path) -> None:
    """Clear the group and other permission bits, if the current user owns `path`."""
    if _is_accessible_to_others(path):
        with suppress(OSError):  # Read-only, FAT and some network file systems refuse.
            path.chmod(path.stat().st_mode & stat.S_IRWXU)


def _is_accessible_to_others(path: Path) -> bool:
    """False for another user's file, and on Windows, where the user's profile has its own ACL."""
    try:
        status = path.stat()
    except OSError:
        return False
    is_owner = os.name == "posix" and status.st_uid == os.geteuid()
    return is_owner and bool(status.st_mode & (stat.S_IRWXG | stat.S_IRWXO))


@contextmanager
def write_private_file(section: CacheSection, path: Path) -> Iterator[BinaryIO]:
    """Open `path`, a file of `section`, for an atomic write with owner-only permissions."""
    with suppress(OSError):  # `atomic_write` reports the same failure.
        create_private_directory(section)
    with atomic_write(path) as stream:
        with suppress(OSError):
            os.fchmod(stream.fileno(), FILE_MODE)
        yield stream


def get_size_limit() -> int:
    """Return the size limit, which applies separately to features and to decoded data sets."""
    megabytes = os.environ.get("HANDFUL_CACHE_LIMIT_MB") or str(DEFAULT_LIMIT_MB)
    require(
        megabytes.isdecimal(),
        f"HANDFUL_CACHE_LIMIT_MB must be a whole number of megabytes, not '{megabytes}'.",
    )
    return int(megabytes) * 10**6


def list_files(section: CacheSection) -> list[Path]:
    return [
        path
        for path in get_directory(section).glob("*")
        if re.fullmatch(_FILE_PATTERNS[section], path.name)
    ]


def compute_size(section: CacheSection) -> int:
    return sum(path.stat().st_size for path in list_files(section))


def evict_files(section: CacheSection, required_bytes: int) -> None:
    """Delete the least recently used files until `required_bytes` fit within the size limit."""
    with suppress(OSError):  # Another process may be evicting the same files.
        total_bytes = required_bytes
        for path in sorted(list_files(section), key=lambda path: -path.stat().st_mtime):
            total_bytes += path.stat().st_size
            if total_bytes > get_size_limit():
                path.unlink()


def clear(section: CacheSection) -> None:
    for path in list_files(section):
        path.unlink(missing_ok=True)
