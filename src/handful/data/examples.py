"""Read labelled images from class directories, a label table or a sorted directory."""

import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from handful.data.class_names import is_names_file, read_class_names
from handful.data.copy_manifest import CopyManifest, is_sorted_directory
from handful.data.discovery import (
    HEATMAP_SUFFIX,
    ImageScan,
    has_image_suffix,
    is_directory,
    list_visible_entries,
)
from handful.data.images.sources import MAX_FILE_BYTES
from handful.data.labels import UNKNOWN_DIRECTORY
from handful.data.tabular.label_table import read_label_table
from handful.utils.errors import InputError, format_indented_list, format_truncated_list
from handful.utils.storage import compute_file_digest

logger = logging.getLogger(__name__)

EXPECTED_LAYOUT = """Expected one subdirectory per class, or a CSV file of path,label:
  examples/
    cat/  one.jpg  two.jpg ...
    dog/  one.jpg  two.jpg ...
For anomaly detection, a single subdirectory of good examples is sufficient."""

_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")

_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idate|idation)?|(test)(?:ing)?|(dev)|(eval))"
    r"(?:[ _-]?(?:set|data|images))?(?![a-z])",
    re.IGNORECASE,
)
_TRAIN_GROUP_INDEX = 1


@dataclass(frozen=True)
class LabelledFiles:
    """Image paths and their labels.

    Attributes:
        from_directories: Whether the labels are directory names. Pass it to `unify_labels`.
        descriptions: Each class's description, possibly empty, or None if class names are not used
            for zero-shot scoring. A class listed here needs no example.
        negatives: Paths of negative examples, which belong to none of the classes.
    """

    paths: list[str]
    labels: list[str]
    from_directories: bool = False
    descriptions: dict[str, str] | None = None
    negatives: list[str] = field(default_factory=list)

    @property
    def classes(self) -> list[str]:
        return sorted({*self.labels, *(self.descriptions or ())})

    def group_by_class(self) -> dict[str, list[str]]:
        """Return the paths of each class."""
        classes = defaultdict(list)
        for path, label in zip(self.paths, self.labels, strict=True):
            classes[label].append(path)
        return dict(classes)


def read_examples(
    source: Path,
    min_classes: int = 2,
    *,
    all_rows: bool = False,
    known_classes: Collection[str] = (),
) -> LabelledFiles:
    """List the examples in a directory or table, without decoding any image.

    Args:
        min_classes: 1 or 2. With 1, `source` may also contain only negative examples.
        all_rows: Treat every row of a result file, or every sorted copy, as checked. By default
            only those that the user corrected or checked are read.
        known_classes: The classes of the model to be extended. If one is named `unknown`, that
            label is the class and does not mark a negative example.
    """
    if not source.exists():
        raise _build_layout_error(f"{source} does not exist.")
    if source.is_dir():
        examples = _read_directory(source, all_rows)
    elif has_image_suffix(source):
        raise _build_layout_error(f"{source} is a single image.")
    elif source.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise _build_layout_error(f"{source} is an archive. Extract it, and pass the directory.")
    else:
        paths, labels, negatives = read_label_table(
            source, all_rows=all_rows, known_classes=known_classes
        )
        examples = LabelledFiles(paths, labels, negatives=negatives)
    classes = examples.classes
    if not classes and not (examples.negatives and min_classes == 1):
        raise _build_layout_error(f"{source} contains no examples of any class.")
    if 0 < len(classes) < min_classes:
        raise _build_layout_error(
            f"{source} contains only the class '{classes[0]}'; at least two are needed."
        )
    return examples


def read_classes(
    source: Path,
    *,
    names: bool = False,
    all_rows: bool = False,
    known_classes: Collection[str] = (),
) -> LabelledFiles:
    """Read examples of one or more classes, negative examples, or a names file.

    With `names`, class names are used for zero-shot scoring, and an empty class directory defines a
    class. The other arguments are those of `read_examples`.
    """
    if is_names_file(source):
        return LabelledFiles([], [], descriptions=read_class_names(source))
    if not (names and source.is_dir() and not is_sorted_directory(source)):
        examples = read_examples(source, 1, all_rows=all_rows, known_classes=known_classes)
        return replace(examples, descriptions={} if names else None)
    directory_names = [entry.name for entry in list_visible_entries(source) if is_directory(entry)]
    _check_no_splits(source, directory_names)
    examples = _split_negatives(read_class_directories(source, allow_empty=True))
    classes = [name for name in directory_names if name != UNKNOWN_DIRECTORY]
    if not classes and not examples.negatives:
        raise _build_layout_error(f"{source} contains no class directories.")
    return replace(examples, descriptions=dict.fromkeys(classes, ""))


def _split_negatives(examples: LabelledFiles) -> LabelledFiles:
    """Move the images of the `_unknown` directory to `negatives`."""
    pairs = list(zip(examples.paths, examples.labels, strict=True))
    return replace(
        examples,
        paths=[path for path, label in pairs if label != UNKNOWN_DIRECTORY],
        labels=[label for _, label in pairs if label != UNKNOWN_DIRECTORY],
        negatives=[path for path, label in pairs if label == UNKNOWN_DIRECTORY],
    )


def _build_layout_error(message: str) -> InputError:
    return InputError(f"{message}\n{EXPECTED_LAYOUT}")


def read_class_directories(directory: Path, *, allow_empty: bool = False) -> LabelledFiles:
    """List the images of each class directory, except for heat maps that handful wrote."""
    scan = ImageScan()
    top_level_scan = ImageScan()
    labels: list[str] = []
    empty_directories = []
    for entry in list_visible_entries(directory):
        if not is_directory(entry):
            top_level_scan.add_file(entry.path)
            continue
        may_be_empty = entry.name == UNKNOWN_DIRECTORY
        for path in scan.iter_files(entry.path, frozenset({os.path.realpath(directory)})):
            if path.endswith(HEATMAP_SUFFIX):
                may_be_empty = True
            else:
                scan.add_file(path)
        may_be_empty |= entry.path in scan.sorted_directories
        if len(scan.images) == len(labels) and not may_be_empty:
            empty_directories.append(entry.path)
        labels += [entry.name] * (len(scan.images) - len(labels))
    if scan.errors:
        raise InputError(f"Cannot read these directories:{format_indented_list(scan.errors)}")
    if empty_directories and not allow_empty:
        raise _build_layout_error(
            f"These class directories contain no images:{format_indented_list(empty_directories)}"
        )
    if not labels and not allow_empty:
        description = (
            "images but no class directories" if top_level_scan.images else "no class directories"
        )
        raise _build_layout_error(f"{directory} contains {description}.")
    if top_level_scan.images:
        logger.warning(
            "Skipped images that are not in a class directory: %s",
            format_truncated_list(top_level_scan.images),
        )
    scan.non_images += top_level_scan.non_images
    scan.log_skipped_files()
    return LabelledFiles(scan.images, labels, from_directories=True)


def _read_directory(directory: Path, all_rows: bool) -> LabelledFiles:
    names = [entry.name for entry in list_visible_entries(directory) if is_directory(entry)]
    _check_no_splits(directory, names)
    if is_sorted_directory(directory):
        return _split_negatives(_read_sorted_directory(directory, all_rows))
    return _split_negatives(read_class_directories(directory))


def _read_sorted_directory(directory: Path, all_rows: bool) -> LabelledFiles:
    """Return the files that the user moved or added; with `all_rows`, the predictions too."""
    manifest = CopyManifest(directory)
    recorded_digests = {copy.source.digest for copy in manifest.copies.values()}
    predictions = {
        (copy.directory, copy.source.digest)
        for copy in manifest.copies.values()
        if copy.origin != "user"
    }

    def is_prediction(path: str, directory_name: str) -> bool:
        copy = manifest.copies.get(Path(path).relative_to(directory).as_posix())
        if copy is None:  # A copy that was only renamed is still a prediction.
            return (directory_name, compute_file_digest(path)) in predictions
        if copy.origin == "user":
            return False
        # The user may have overwritten it with another class's copy of the same name.
        digest = compute_file_digest(path)
        return digest == copy.source.digest or digest not in recorded_digests

    files = read_class_directories(directory, allow_empty=True)
    label_by_directory = {entry.name: entry.label for entry in manifest.directories.values()}
    pairs = [
        (path, label_by_directory.get(name) or name)
        for path, name in zip(files.paths, files.labels, strict=True)
        if all_rows or not is_prediction(path, name)
    ]
    if not pairs and not all_rows:
        raise InputError(
            f"{directory} contains only copies that handful sorted, and a model must not be fitted "
            "on its own predictions. Move the misclassified copies to the correct directories. If "
            "you have checked every directory, pass `all_rows=True`."
        )
    suffix = "; the others are unchecked predictions" if len(pairs) < len(files.paths) else ""
    logger.info(
        "Using %s of the %s images in the class directories of %s%s.",
        *(f"{len(pairs):,}", f"{len(files.paths):,}", directory, suffix),
    )
    return LabelledFiles(
        [path for path, _ in pairs], [label for _, label in pairs], from_directories=True
    )


def warn_about_duplicate_images(
    content_keys: Iterable[Hashable], names: Sequence[object], labels: Sequence[Hashable]
) -> None:
    """Log a warning for each of `content_keys` that occurs with more than one label."""
    rows_by_content = defaultdict(list)
    for row, content_key in enumerate(content_keys):
        rows_by_content[content_key].append(row)
    for rows in rows_by_content.values():
        if len({labels[row] for row in rows}) > 1:
            locations = format_truncated_list([f"{names[row]} ({labels[row]})" for row in rows])
            logger.warning("The same image is in more than one class: %s", locations)


def warn_about_duplicate_files(classes: Mapping[str, Sequence[str | os.PathLike[str]]]) -> None:
    """Warn about identical files in different classes. Only files of equal size are hashed."""
    rows = [(path, name) for name, paths in classes.items() for path in paths]
    sizes = {path: Path(path).stat().st_size for path, _ in rows if Path(path).is_file()}
    counts = Counter(size for size in sizes.values() if 0 < size <= MAX_FILE_BYTES)
    rows = [(path, name) for path, name in rows if counts[sizes.get(path, 0)] > 1]
    digests = (compute_file_digest(path) for path, _ in rows)
    warn_about_duplicate_images(digests, [path for path, _ in rows], [name for _, name in rows])


def _check_no_splits(directory: Path, names: Sequence[str]) -> None:
    """Raise InputError if the subdirectories `names` are data set splits rather than classes.

    A `train` directory next to `bus` and `car` is a class.
    """
    split_types = {name: match.lastindex for name in names if (match := _SPLIT_NAME.search(name))}
    classes = {name: _list_class_directories(directory / name) for name in split_types}
    have_common_classes = any(
        split_types[first] != split_types[second] and classes[first] & classes[second]
        for first, second in itertools.combinations(split_types, 2)
    )
    train = next((name for name in split_types if split_types[name] == _TRAIN_GROUP_INDEX), None)
    has_only_splits = all(map(_SPLIT_NAME.fullmatch, names))
    if not have_common_classes and not (
        train and has_only_splits and (len(names) > 1 or len(classes[train]) > 1)
    ):
        return
    suggested_split = train or next(iter(split_types))
    if classes[suggested_split]:
        hint = f"Pass {directory / suggested_split} as the examples."
    else:
        hint = f"Pass a directory of class subdirectories, or a label table for {suggested_split}."
    split_names = format_truncated_list(list(split_types))
    raise InputError(f"{directory} contains data set splits ({split_names}), not classes. {hint}")


def _list_class_directories(directory: Path) -> set[str]:
    """Return the subdirectory names, or an empty set if `directory` directly contains images."""
    with suppress(OSError):
        entries = list_visible_entries(directory)
        if not any(has_image_suffix(entry.name) for entry in entries):
            return {entry.name for entry in entries if is_directory(entry)}
    return set()
