"""Maintain one copy of each image in the directory of its latest label.

Only unmodified copies that handful created are ever moved or removed.
"""

import errno
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from handful.data.copy_manifest import (
    CopyEntry,
    CopyManifest,
    CopySource,
    get_top_directory,
    is_sorted_directory,
)
from handful.data.example_directories import find_example_directory
from handful.outputs.sorted_directory import SortedDirectory
from handful.utils.errors import format_truncated_list, require
from handful.utils.progress import track_progress
from handful.utils.storage import compute_file_digest

logger = logging.getLogger(__name__)

LOCK_NAME = ".handful-lock"

# For each source, a path from which it can be read, and its label.
_LabelledSources = dict[CopySource, tuple[str, str | None]]


@dataclass
class SortResult:
    """The number of images by outcome, and the errors.

    Attributes:
        present_count: Images that already had a copy in the correct directory.
        user_moved_count: Copies left in another directory because the user had moved them there.
        superseded_count: Modified images whose earlier copy was kept in addition to the new one.
        misplaced_paths: Files in another label's directory that equal an image, but that handful
            did not create and so does not move.
        errors: One `path: cause` message per failure.
    """

    root: Path
    copied_count: int = 0
    moved_count: int = 0
    present_count: int = 0
    user_moved_count: int = 0
    superseded_count: int = 0
    misplaced_paths: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def format_summary(self) -> str:
        """Return the non-zero counts as one sentence."""
        noun = "image" if self.copied_count == 1 else "images"
        clauses = [f"Copied {self.copied_count:,} {noun} to {self.root}"]
        for count, description in (
            (self.moved_count, "moved to a new label"),
            (self.present_count, "already present"),
            (self.user_moved_count, "left where you moved them"),
            (self.superseded_count, "modified, with the earlier copy kept"),
        ):
            if count:
                clauses.append(f"{count:,} {description}")
        return "; ".join(clauses) + "."


def check_copy_destination(
    root: Path, *, examples: Iterable[str | Path], classes: Iterable[object] | None = None
) -> None:
    """Raise SettingError if copies in `root` would be mixed with `examples`.

    `examples` are files or directories. With files, also pass `classes`, which identifies the class
    directories.
    """
    example_paths = [Path(path) for path in examples]
    directories = [path for path in example_paths if path.is_dir()]
    example_directory = next(
        (path for path in directories if root.resolve().is_relative_to(path.resolve())), None
    )
    # In a sorted directory, the manifest distinguishes predictions from the user's examples.
    if example_directory is None and not is_sorted_directory(root):
        example_directory = find_example_directory(
            root, [path for path in example_paths if path.is_file()], classes
        )
    require(
        example_directory is None,
        f"`copy_to` is inside {example_directory}, where predictions would mix with your examples. "
        "Choose another directory.",
    )


def sort_copies(
    images: Sequence[tuple[str, str | None]], classes: Iterable[str], root: Path
) -> SortResult:
    """Ensure that each (path, label) has one copy, in its label's directory under `root`.

    The label None means unknown. File system errors are returned in the result, not raised.
    """
    result = SortResult(root)
    labels = {*classes, *(label for _, label in images if label is not None)}
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _lock_directory(root):
            manifest = CopyManifest(root)
            labelled_sources = _identify_sources(images, manifest, result)
            directory = SortedDirectory(
                manifest, labels, (source.path for source in labelled_sources)
            )
            directory.reconcile_moved_copies()
            _reconcile_renamed_sources(labelled_sources, manifest)
            _sort_images(labelled_sources, directory, result)
            directory.clean_up()
    except OSError as error:
        # Not raised, so that the labels are still printed.
        result.errors.append(f"the remaining copies in {root}: {error.strerror or error}")
    if result.misplaced_paths:
        logger.warning(
            "These files are in another label's directory, and were not moved because handful did "
            "not create them: %s. For one copy of each image, sort into a new directory.",
            format_truncated_list(result.misplaced_paths, 3),
        )
    return result


@contextmanager
def _lock_directory(root: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # Slow to import, and most commands sort nothing.

    lock = FileLock(root / LOCK_NAME)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        logger.info("Waiting for another command that is sorting into %s.", root)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _identify_sources(
    images: Sequence[tuple[str, str | None]], manifest: CopyManifest, result: SortResult
) -> _LabelledSources:
    """Hash `images`, and record the unreadable ones in `result`."""
    labelled_sources = {}
    with track_progress("Reading images to copy", len(images)) as progress_bar:
        for path, label in images:
            progress_bar.advance()
            try:
                source = CopySource(manifest.compute_relative_path(path), compute_file_digest(path))
            except OSError as error:
                result.errors.append(f"{path}: cannot be copied: {error.strerror}")
                continue
            copy = manifest.copies.get(source.path)
            if copy and copy.source.digest == source.digest:
                source = copy.source  # A reclassified copy represents its source.
            labelled_sources[source] = (path, label)
    return labelled_sources


def _reconcile_renamed_sources(labelled_sources: _LabelledSources, manifest: CopyManifest) -> None:
    """Reassign the copies of a source that was moved or is now accessed through another path."""
    new_sources = [source for source in labelled_sources if not manifest.get_copies(source)]
    new_digests = {source.digest for source in new_sources}
    old_sources: dict[tuple[str, object], list[CopySource]] = defaultdict(list)
    for source in manifest.list_sources():
        if source.digest in new_digests and source not in labelled_sources:
            identity = _get_file_identity(manifest.root, source)
            old_sources[source.digest, identity].append(source)
    old_digests = {digest for digest, _ in old_sources}
    for source in new_sources:
        if source.digest not in old_digests:
            continue
        identity = _get_file_identity(manifest.root, source)
        # Prefer the same file under another path to a missing file with the same content.
        if candidates := old_sources[source.digest, identity] or old_sources[source.digest, None]:
            copies = manifest.get_copies(candidates.pop())
            manifest.add_entries(*(copy._replace(source=source) for copy in copies))


def _get_file_identity(root: Path, source: CopySource) -> tuple[int, int] | None:
    """Return the device and inode of `source`, or None if it is missing or modified."""
    path = root.resolve() / source.path
    try:
        status = path.stat()
        return (
            (status.st_dev, status.st_ino) if compute_file_digest(path) == source.digest else None
        )
    except OSError:
        return None


def _sort_images(
    labelled_sources: _LabelledSources, directory: SortedDirectory, result: SortResult
) -> None:
    previous_source_paths = {
        source.path
        for source in directory.manifest.list_sources()
        if source not in labelled_sources
    }
    with track_progress("Copying images", len(labelled_sources)) as progress_bar:
        for source, (path, label) in labelled_sources.items():
            progress_bar.advance()
            is_new_version = (
                source.path in previous_source_paths and not directory.manifest.get_copies(source)
            )
            try:
                _sort_image(path, source, label, directory, result)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                    raise  # Every other image would fail too.
                target_directory = directory.root / directory.directory_names[label]
                result.errors.append(
                    f"{path}: cannot be copied to {target_directory}: {error.strerror}"
                )
            else:
                result.superseded_count += is_new_version


def _sort_image(
    path: str, source: CopySource, label: str | None, directory: SortedDirectory, result: SortResult
) -> None:
    """Create, move or remove copies of `source` so that one is in the directory of `label`."""
    target_name = directory.directory_names[label]
    intact_copies = [
        copy
        for copy in directory.manifest.get_copies(source)
        if directory.contains_file(copy.relative_path, source.digest)
    ]
    has_target_path = get_top_directory(source.path) == target_name
    is_source_in_target = has_target_path and directory.contains_file(source.path, source.digest)
    if not is_source_in_target and all(copy.directory != target_name for copy in intact_copies):
        intact_copies += _record_identical_files(
            path, source, target_name, directory, intact_copies
        )
    target_copies = [copy for copy in intact_copies if copy.directory == target_name]
    redundant_copies = [copy for copy in intact_copies if copy.origin == "made"]
    if is_source_in_target or target_copies:
        if not is_source_in_target and all(copy.origin == "made" for copy in target_copies):
            redundant_copies.remove(target_copies[0])
        result.present_count += 1
    elif redundant_copies:
        directory.move_copy(redundant_copies.pop(), label, Path(path).name)
        result.moved_count += 1
    elif any(copy.origin == "user" for copy in intact_copies):
        result.user_moved_count += 1
    else:
        directory.add_copy(path, source, label)
        result.copied_count += 1
    for copy in redundant_copies:
        directory.remove_copy(copy)
    result.misplaced_paths += [
        str(directory.root / copy.relative_path)
        for copy in intact_copies
        if copy.origin == "found" and copy.directory != target_name
    ]


def _record_identical_files(
    image_path: str,
    source: CopySource,
    directory_name: str,
    directory: SortedDirectory,
    known_copies: list[CopyEntry],
) -> list[CopyEntry]:
    """Add entries for files in class directories that equal `source`, to avoid another copy."""
    relative_paths = directory.find_unrecorded_files(source.digest, Path(image_path).stat().st_size)
    in_target = [path for path in relative_paths if get_top_directory(path) == directory_name]
    in_other_classes = [
        path
        for path in relative_paths
        if path not in in_target and get_top_directory(path) in directory.manifest.directories
    ]
    is_user_created = any(copy.origin == "made" for copy in known_copies)
    # Claim only one file in the target directory: the others may belong to identical sources.
    copies = [
        CopyEntry(path, source, "user" if is_user_created else "found")
        for path in in_target[:1] + in_other_classes
    ]
    if copies:
        directory.manifest.add_entries(*copies)
    return copies
