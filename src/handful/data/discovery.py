"""Recursive discovery of image files, skipping hidden files, system files and sorted copies."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from handful.data.copy_manifest import CopyManifest, is_sorted_directory
from handful.utils.errors import InputError, format_indented_list, format_truncated_list

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".avif", ".heic", ".heif", ".hif", ".pbm", ".pgm", ".ppm", ".jp2"),
)
HEATMAP_SUFFIX = ".heatmap.png"

# The limit for operations that hold all paths in memory.
MAX_IMAGES = 2_000_000
_MAX_LISTED_PATHS = 3

_SYSTEM_NAMES = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
)


@dataclass
class SkippedFiles:
    """A count of skipped files, with the first few paths for use in a message."""

    first_paths: list[str] = field(default_factory=list)
    count: int = 0

    def add_path(self, path: str) -> None:
        self.count += 1
        if self.count <= _MAX_LISTED_PATHS:
            self.first_paths.append(path)

    def __iadd__(self, other: Self) -> Self:
        self.first_paths = (self.first_paths + other.first_paths)[:_MAX_LISTED_PATHS]
        self.count += other.count
        return self

    def __str__(self) -> str:
        unlisted_count = self.count - len(self.first_paths)
        listed = ", ".join(self.first_paths)
        return f"{listed} and {unlisted_count:,} more" if unlisted_count else listed


def list_directory(directory: str) -> tuple[list[str], set[str]]:
    """Return the sorted visible names in `directory`, and the subset that are directories.

    Names use much less memory than `os.DirEntry` objects.
    """
    names = []
    subdirectories = set()
    with os.scandir(directory) as entries:
        for entry in entries:
            if is_visible(entry.name):
                names.append(entry.name)
                if is_directory(entry):
                    subdirectories.add(entry.name)
    names.sort()
    return names, subdirectories


@dataclass
class ImageScan:
    """The state of a search for images: paths in a stable order, skipped files and errors.

    Attributes:
        errors: One `path: cause` message per path that could not be read.
        sorted_directories: The directories in which sorted copies were skipped.
        excluded_directory: The real path of a directory to skip, unless it is itself an input.
        ignored_suffixes: `iter_image_paths` skips such files, unless they are themselves inputs.
        list_directory: Replaceable, for example to add retries.
    """

    images: list[str] = field(default_factory=list)
    non_images: SkippedFiles = field(default_factory=SkippedFiles)
    errors: list[str] = field(default_factory=list)
    sorted_directories: list[str] = field(default_factory=list)
    excluded_directory: str | None = None
    ignored_suffixes: tuple[str, ...] = ()
    list_directory: Callable[[str], tuple[list[str], set[str]]] = field(
        default=list_directory, repr=False
    )
    _excluded_paths: set[str] = field(default_factory=set, repr=False)

    @classmethod
    def from_copy_destination(cls, copy_directory: Path | None) -> Self:
        """Return an empty scan that skips `copy_directory`, unless it is itself an input."""
        return cls(excluded_directory=os.path.realpath(copy_directory) if copy_directory else None)

    def add_directory(self, directory: str, ancestors: frozenset[str] = frozenset()) -> None:
        """Add all files below `directory`."""
        for path in self.iter_files(directory, ancestors):
            self.add_file(path)

    def iter_files(self, directory: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
        """Yield the files below `directory`, following symlinks except those to `ancestors`."""
        real_path = os.path.realpath(directory)
        if real_path in ancestors:
            return
        if (
            ancestors
            and real_path == self.excluded_directory
            and not is_sorted_directory(directory)
        ):
            self.sorted_directories.append(directory)
            return
        if is_sorted_directory(directory):
            self._exclude_sorted_copies(directory, is_input=not ancestors)
        try:
            names, subdirectories = self.list_directory(directory)
        except OSError as error:
            self.errors.append(f"{directory}: {error.strerror}")
            return
        for name in names:
            path = os.path.join(directory, name)  # noqa: PTH118
            if path in self._excluded_paths:
                continue
            if name in subdirectories:
                yield from self.iter_files(path, ancestors | {real_path})
            else:
                yield path

    def _exclude_sorted_copies(self, directory: str, *, is_input: bool) -> None:
        """Exclude the copies that the manifest in `directory` records.

        An input directory whose sources are all outside it is searched in full.
        """
        manifest = CopyManifest(Path(directory))
        source_paths = {source.path for source in manifest.list_sources()}
        if all(path.startswith("../") or Path(path).is_absolute() for path in source_paths):
            if is_input:
                return
            if os.path.realpath(directory) == self.excluded_directory:
                self._excluded_paths |= {entry.path for entry in list_visible_entries(directory)}
        # The directory may also contain the user's files, which are still listed.
        managed_directories = {
            entry.name for entry in manifest.directories.values() if entry.is_managed
        }
        for relative_path in (managed_directories | manifest.copies.keys()) - source_paths:
            self._excluded_paths.add(os.path.join(directory, *relative_path.split("/")))  # noqa: PTH118
        self.sorted_directories.append(directory)

    def add_file(self, path: str) -> None:
        if has_image_suffix(path):
            self.add_image(path)
        else:
            self.non_images.add_path(path)

    def add_image(self, path: str) -> None:
        self.images.append(path)
        if len(self.images) > MAX_IMAGES:
            raise InputError(f"The input exceeds the limit of {MAX_IMAGES:,} images per call.")

    def iter_image_paths(self, input_paths: Iterable[Path]) -> Iterator[str]:
        """Yield each image in the files and directories `input_paths` once, without storing it.

        A file in `input_paths` is yielded regardless of its suffix.
        """
        input_paths = list(input_paths)
        unique_inputs = set(input_paths)
        seen_paths = set()
        has_overlap = len(unique_inputs) < len(input_paths) or any(
            unique_inputs.intersection(path.parents) for path in unique_inputs
        )
        for input_path in input_paths:
            for path in self._iter_input_images(input_path):
                if path not in seen_paths:
                    yield path
                if has_overlap:
                    seen_paths.add(path)

    def _iter_input_images(self, input_path: Path) -> Iterator[str]:
        if input_path.is_dir():
            for path in self.iter_files(str(input_path)):
                if self.accept_file(path):
                    yield path
        elif input_path.exists():
            yield str(input_path)
        else:
            self.errors.append(f"{input_path}: no such file or directory")

    def accept_file(self, path: str) -> bool:
        """Return whether a discovered file is an image to use. Record it if it is not an image."""
        if not has_image_suffix(path):
            self.non_images.add_path(path)
            return False
        return not path.endswith(self.ignored_suffixes)

    def build_no_images_error(self, input_paths: Sequence[object]) -> InputError:
        return InputError(
            "Found no images in "
            f"{format_truncated_list(input_paths)}.{format_indented_list(self.errors)}\n"
            f"Pass image files, or directories that contain them ({' '.join(IMAGE_SUFFIXES)})."
        )

    def log_skipped_files(self) -> None:
        if self.non_images.count:
            logger.info("Skipped files that are not images: %s", self.non_images)
        if self.sorted_directories:
            logger.info(
                "Skipped the sorted copies in %s.",
                format_truncated_list(self.sorted_directories, 3),
            )


def has_image_suffix(path: str | Path) -> bool:
    return os.fspath(path).lower().endswith(IMAGE_SUFFIXES)


def is_url(location: str) -> bool:
    """Return whether `location` has a scheme, as in s3://bucket. A single letter is a drive."""
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def is_directory(entry: os.DirEntry[str]) -> bool:
    # Unlike `is_dir`, `isdir` does not raise for a symlink loop.
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def is_visible(name: str) -> bool:
    """Return whether `name` is neither hidden nor an operating system's metadata file."""
    return not name.startswith(".") and name.lower() not in _SYSTEM_NAMES


def list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return sorted((e for e in entries if is_visible(e.name)), key=lambda entry: entry.name)


def find_dataset_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory` or one level below, as after extracting an archive."""
    candidates = [directory / name, *sorted(directory.glob(f"[!.]*/{name}"))]
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def find_images(
    input_paths: Iterable[Path], *, excluded_directory: Path | None = None
) -> ImageScan:
    """Return a scan of all images in `input_paths`. Raise InputError if there are none."""
    scan = ImageScan.from_copy_destination(excluded_directory)
    input_paths = list(input_paths)
    for path in scan.iter_image_paths(input_paths):
        scan.add_image(path)
    scan.log_skipped_files()
    if not scan.images:
        raise scan.build_no_images_error(input_paths)
    return scan
