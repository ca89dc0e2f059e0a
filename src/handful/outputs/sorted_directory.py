"""Crash-safe file operations on a sorted directory. No existing file is ever overwritten."""

import errno
import itertools
import os
import re
import shutil
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from handful.data.copy_manifest import (
    TEMPORARY_NAME,
    CopyEntry,
    CopyManifest,
    CopySource,
    DirectoryEntry,
    get_top_directory,
)
from handful.data.discovery import is_directory, list_visible_entries
from handful.data.labels import UNKNOWN_DIRECTORY
from handful.data.text import normalize_name
from handful.utils.storage import compute_file_digest, fit_file_name

_WINDOWS_RESERVED_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class SortedDirectory:
    """A sorted directory and its manifest. Only one process may use it at a time.

    `source_paths` are the paths, relative to the root, of original images, which are never copies.
    """

    def __init__(
        self, manifest: CopyManifest, classes: Iterable[str], source_paths: Iterable[str]
    ) -> None:
        self.manifest = manifest
        self.root = manifest.root
        self._source_paths = {*source_paths, *(source.path for source in manifest.list_sources())}
        self._unrecorded_by_digest: defaultdict[str, list[str]] = defaultdict(list)
        # The last number tried per name, so that many equal names do not take quadratic time.
        self._last_suffix_numbers: Counter[str] = Counter()
        for name in ["", *manifest.directories]:
            if (self.root / name).is_dir():
                _remove_temporary_file(self.root / name / TEMPORARY_NAME)
            else:
                del manifest.directories[name]
        existing_names = {entry.label: entry.name for entry in manifest.directories.values()}
        self.directory_names = assign_directory_names(classes, existing_names)
        for label, name in self.directory_names.items():
            if name not in manifest.directories and (self.root / name).is_dir():
                manifest.add_entries(DirectoryEntry(name, label, is_managed=False))

    def contains_file(self, relative_path: str, digest: str) -> bool:
        """Return whether `relative_path` is a regular file with the SHA-256 `digest`."""
        path = self.root / relative_path
        return path.is_file() and not path.is_symlink() and compute_file_digest(path) == digest

    def reconcile_moved_copies(self) -> None:
        """Record the copies that the user moved or renamed, and drop the deleted ones."""
        for copy in list(self.manifest.copies.values()):
            if os.path.lexists(self.root / copy.relative_path):
                continue
            relative_paths = self.find_unrecorded_files(copy.source.digest)
            if relative_paths:
                name = Path(copy.relative_path).name
                relative_path = max(relative_paths, key=lambda path: Path(path).name == name)
                # A copy renamed within its directory is still a prediction, but must no longer be
                # moved.
                is_prediction = (
                    get_top_directory(relative_path) == copy.directory and copy.origin != "user"
                )
                self.manifest.add_entries(
                    CopyEntry(relative_path, copy.source, "found" if is_prediction else "user")
                )
            self.manifest.remove_entry(copy.relative_path)

    def find_unrecorded_files(self, digest: str, size: int | None = None) -> list[str]:
        """Return the files with `digest` that have no entry. `size` limits which are hashed."""
        for file_size in list(self._unhashed_paths_by_size) if size is None else [size]:
            for relative_path in self._unhashed_paths_by_size.pop(file_size, []):
                with suppress(OSError):
                    actual_digest = compute_file_digest(self.root / relative_path)
                    self._unrecorded_by_digest[actual_digest].append(relative_path)
        relative_paths = self._unrecorded_by_digest.get(digest, [])
        return [path for path in relative_paths if path not in self.manifest.copies]

    def add_copy(self, path: str, source: CopySource, label: str | None) -> None:
        """Copy `path` into the directory of `label`, through a temporary file."""
        relative_path = self._find_unused_path(label, Path(path).name)
        temporary_path = self.root / self.directory_names[label] / TEMPORARY_NAME
        try:
            _copy_content_and_times(path, temporary_path)
            if compute_file_digest(temporary_path) != source.digest:
                raise OSError(errno.EAGAIN, "The file changed while it was being copied")
            self.manifest.add_entries(CopyEntry(relative_path, source, "made"))
            temporary_path.rename(self.root / relative_path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def move_copy(self, copy: CopyEntry, label: str | None, name: str) -> None:
        """Move `copy` into the directory of `label`, under `name` or a numbered variant of it."""
        source_device = (self.root / copy.directory).stat().st_dev
        if source_device != self._ensure_directory(label).stat().st_dev:
            self.add_copy(str(self.root / copy.relative_path), copy.source, label)
            self.remove_copy(copy)
            return
        relative_path = self._find_unused_path(label, name)
        self.manifest.add_entries(copy._replace(relative_path=relative_path))
        (self.root / copy.relative_path).rename(self.root / relative_path)
        self.manifest.remove_entry(copy.relative_path)

    def remove_copy(self, copy: CopyEntry) -> None:
        (self.root / copy.relative_path).unlink()
        self.manifest.remove_entry(copy.relative_path)

    def clean_up(self) -> None:
        """Remove the empty directories that handful created, and compact the manifest."""
        for directory in list(self.manifest.directories.values()):
            if directory.is_managed:
                with suppress(OSError):  # Fails unless the directory is empty.
                    (self.root / directory.name).rmdir()
                    del self.manifest.directories[directory.name]
        self.manifest.compact_file()

    def _ensure_directory(self, label: str | None) -> Path:
        directory = self.root / self.directory_names[label]
        if not directory.is_dir():
            self.manifest.add_entries(DirectoryEntry(directory.name, label, is_managed=True))
            directory.mkdir()
        return directory

    def _find_unused_path(self, label: str | None, name: str) -> str:
        directory = self._ensure_directory(label)
        file = Path(name)
        requested_path = f"{directory.name}/{name}"
        while True:
            self._last_suffix_numbers[requested_path] += 1
            number = self._last_suffix_numbers[requested_path]
            candidate_name = (
                name if number == 1 else fit_file_name(file.stem, f" ({number}){file.suffix}")
            )
            if not os.path.lexists(directory / candidate_name):
                return f"{directory.name}/{candidate_name}"

    @cached_property
    def _unhashed_paths_by_size(self) -> dict[int, list[str]]:
        by_size = defaultdict(list)
        for relative_path, entry in self._iter_files(""):
            if (
                relative_path not in self.manifest.copies
                and relative_path not in self._source_paths
            ):
                with suppress(OSError):
                    by_size[entry.stat().st_size].append(relative_path)
        return by_size

    def _iter_files(self, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield the files below `prefix`, recursing only within class directories.

        The root may be as large as a home directory.
        """
        with suppress(OSError):
            for entry in list_visible_entries(self.root / prefix):
                if entry.is_file(follow_symlinks=False):
                    yield prefix + entry.name, entry
                elif is_directory(entry) and (
                    not prefix
                    or (
                        get_top_directory(prefix) in self.manifest.directories
                        and not entry.is_symlink()
                    )
                ):
                    yield from self._iter_files(f"{prefix}{entry.name}/")


def _copy_content_and_times(source: str, destination: Path) -> None:
    """Copy like `shutil.copy2`, but omit the flags and mode that block a rename or deletion.

    Those are macOS's lock flag and Windows' read-only attribute. Read permissions are kept.
    """
    status = Path(source).stat()
    shutil.copyfile(source, destination)
    with suppress(OSError):  # Some network and FAT file systems support neither.
        os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))
        destination.chmod(status.st_mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)


def _remove_temporary_file(path: Path) -> None:
    """Remove `path`, even if 0.5.0 left it with its source's lock flag or read-only attribute."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if hasattr(os, "chflags"):
            os.chflags(path, 0)
        path.chmod(stat.S_IRUSR | stat.S_IWUSR)
        path.unlink()


def assign_directory_names(
    labels: Iterable[str], existing_names: Mapping[str | None, str] | None = None
) -> dict[str | None, str]:
    """Return a unique directory name for each label that is valid on every operating system.

    The key None is the directory of unknown images. Labels in `existing_names` keep their names.
    """
    directory_names = {None: UNKNOWN_DIRECTORY, **(existing_names or {})}
    used_keys = {_compute_collision_key(name) for name in directory_names.values()}
    # Labels that are already valid names are assigned first, so that they stay unchanged.
    for label in sorted(
        {*labels} - {*directory_names}, key=lambda label: (_sanitize_name(label) != label, label)
    ):
        base = _sanitize_name(label)
        directory_names[label] = next(
            name
            for name in itertools.chain([base], (f"{base} ({n})" for n in itertools.count(2)))
            if _compute_collision_key(name) not in used_keys
        )
        used_keys.add(_compute_collision_key(directory_names[label]))
    return directory_names


def _compute_collision_key(name: str) -> str:
    """Return a key that is equal for names that collide on a case-insensitive file system."""
    return normalize_name(name).casefold()


def _sanitize_name(label: str) -> str:
    name = label.encode(errors="replace")[:200].decode(errors="ignore")
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^[. ]|[. ]$', "_", name)
    return f"_{name}" if _WINDOWS_RESERVED_NAME.fullmatch(name) or not name else name
