"""Atomic replacement of a result file that preserves the user's edits.

A hidden checksum file beside each output holds the SHA-256 of what handful last wrote. It moves
with its directory and is independent of the cache. If it is missing or stale, the output counts as
edited, so a crash or a concurrent writer can only cause an unnecessary backup.
"""

import filecmp
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from handful.utils.errors import InputError
from handful.utils.storage import atomic_write, compute_file_digest, fit_file_name, write_bytes

logger = logging.getLogger(__name__)


@contextmanager
def open_protected_output(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, first renaming an edited file to NAME.edited.SUFFIX."""

    def commit_file(temporary_path: Path, target: Path) -> None:
        digest = compute_file_digest(temporary_path)
        try:
            _back_up_if_edited(target, temporary_path)
            temporary_path.replace(target)
        except PermissionError as error:  # Windows: another program opened it during the run.
            fallback_path = _move_to_unused_name(temporary_path, target, "new")
            raise InputError(
                f"Cannot replace {path}: it is open in another program, or access is denied. "
                f"The results are in {fallback_path}."
            ) from error
        with suppress(InputError):
            write_bytes(_get_checksum_path(target), digest.encode())

    with atomic_write(path, commit_file) as stream:
        yield stream


def is_unedited(path: Path) -> bool:
    """Return whether `path` holds exactly what `open_protected_output` last wrote there."""
    try:
        return _get_checksum_path(path.resolve()).read_bytes() == compute_file_digest(path).encode()
    except OSError:
        return False


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(fit_file_name(f".{path.name}", ".handful"))


def _back_up_if_edited(path: Path, new_path: Path) -> None:
    with suppress(FileNotFoundError):  # No file yet, or a concurrent writer has backed it up.
        if path.stat().st_size and not is_unedited(path) and not filecmp.cmp(path, new_path, False):
            backup_path = _move_to_unused_name(path, path, "edited")
            logger.warning(
                "%s was edited, or was not written by handful. Backed it up as %s.",
                path.name,
                backup_path,
            )


def _move_to_unused_name(source: Path, target: Path, tag: str) -> Path:
    """Move `source` to the first unused of TARGET.TAG.SUFFIX, TARGET.TAG-2.SUFFIX, and so on."""
    for number in itertools.count(1):
        numbered_tag = tag if number == 1 else f"{tag}-{number}"
        path = target.with_name(fit_file_name(target.stem, f".{numbered_tag}{target.suffix}"))
        with suppress(FileExistsError):
            path.touch(exist_ok=False)  # Reserves the name against concurrent writers.
            break
    try:
        return source.replace(path)
    except OSError:
        path.unlink()
        raise
