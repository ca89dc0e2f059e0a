"""Detect whether a directory is within a model's example directories, from its example paths."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from handful.data.discovery import HEATMAP_SUFFIX, ImageScan, is_directory, list_visible_entries
from handful.data.labels import UNKNOWN_DIRECTORY, compute_spelling_key

# Below this fraction of examples, a directory is an image pool with a few corrected images.
_MIN_EXAMPLE_FRACTION = 0.9


def find_example_directory(
    directory: Path, example_paths: Sequence[Path], classes: Iterable[object] | None
) -> Path | None:
    """Return the class directory, or parent of class directories, that is or contains `directory`.

    A class directory is named after one of `classes`. If `classes` is None, it is any directory
    that contains examples and has a sibling that does. Return None if there is no such directory.
    """
    directory = directory.resolve()
    # An example may be a symlink out of its class directory, so only directories are resolved.
    parents = {
        parent.resolve() for parent in {example_path.parent for example_path in example_paths}
    }
    if classes is None:
        child_counts = Counter(parent.parent for parent in parents)
        class_directories = {parent for parent in parents if child_counts[parent.parent] > 1}
    else:
        names = {compute_spelling_key(name) for name in classes}
        class_directories = {
            nearest
            for parent in parents
            if (nearest := _find_nearest_class_directory(parent, names)) is not None
        }
    example_roots = {class_directory.parent for class_directory in class_directories}
    if directory in example_roots or directory in class_directories:
        return directory
    real_example_paths = {os.path.realpath(example_path) for example_path in example_paths}
    for ancestor in directory.parents:
        is_example_root = ancestor in example_roots and all(
            Path(entry.path) in class_directories or directory.is_relative_to(entry.path)
            for entry in list_visible_entries(ancestor)
            if is_directory(entry) and entry.name != UNKNOWN_DIRECTORY
        )
        if (is_example_root or ancestor in class_directories) and _contains_mostly_examples(
            real_example_paths, ancestor
        ):
            return ancestor
    return None


def _find_nearest_class_directory(directory: Path, names: set[str]) -> Path | None:
    return next(
        (
            candidate
            for candidate in (directory, *directory.parents)
            if compute_spelling_key(candidate.name) in names
        ),
        None,
    )


def _contains_mostly_examples(real_example_paths: set[str], directory: Path) -> bool:
    scan = ImageScan()
    scan.add_directory(str(directory))
    negatives_prefix = f"{directory / UNKNOWN_DIRECTORY}{os.sep}"
    images = [
        path
        for path in scan.images
        if not path.endswith(HEATMAP_SUFFIX) and not path.startswith(negatives_prefix)
    ]
    example_count = sum(os.path.realpath(image) in real_example_paths for image in images)
    return example_count >= _MIN_EXAMPLE_FRACTION * len(images)
