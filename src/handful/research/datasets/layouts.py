"""Readers that list each class's images in the published directory layout of a data set."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from handful.data.discovery import ImageScan, find_dataset_file
from handful.data.examples import read_class_directories
from handful.data.tabular.parsing import read_columns
from handful.data.text import read_token_rows
from handful.research.datasets.dataset_images import (
    CIFAR_RECORD_BYTES,
    CifarRecord,
    ClassFiles,
    CroppedImage,
    DatasetImage,
)
from handful.research.datasets.splits import SPLIT_NAMES
from handful.utils.errors import InputError, format_indented_list, format_truncated_list


def read_class_subdirectories(data_directory: Path, class_names: list[str]) -> ClassFiles:
    """Read one class from each immediate subdirectory of `data_directory`."""
    return {
        name: list(paths)
        for name, paths in read_class_directories(data_directory).group_by_class().items()
    }


def read_nested_class_directories(data_directory: Path, class_names: list[str]) -> ClassFiles:
    """Find the directories of `class_names` at any depth, since mirrors nest them differently."""
    listing = ImageScan()
    listing.add_directory(str(data_directory))
    if listing.errors:
        raise InputError(f"Cannot read these directories:{format_indented_list(listing.errors)}")
    files_by_directory: ClassFiles = defaultdict(list)
    for path in listing.images:
        files_by_directory[path.rpartition(os.sep)[0]].append(path)
    expected_names = set(class_names)
    depth = class_names[0].count("/") + 1
    class_directories: dict[str, str] = {}
    for directory in files_by_directory:
        name = "/".join(Path(directory).parts[-depth:])
        if name in expected_names and class_directories.setdefault(name, directory) != directory:
            raise InputError(
                f"The class '{name}' is in two directories, {class_directories[name]} and "
                f"{directory}. Pass a `data` directory that contains only one copy."
            )
    return {name: files_by_directory[directory] for name, directory in class_directories.items()}


def read_cifar100(data_directory: Path, class_names: list[str]) -> ClassFiles:
    """Read the binary version of CIFAR-100, or else one directory of images per class."""
    marker_path = find_dataset_file(data_directory, "fine_label_names.txt") or find_dataset_file(
        data_directory, "train.bin"
    )
    if marker_path is None:
        return read_nested_class_directories(data_directory, class_names)
    label_names = [
        words[0] for _, words in read_token_rows(marker_path.with_name("fine_label_names.txt"))
    ]
    class_files: ClassFiles = defaultdict(list)
    for path in (marker_path.with_name("train.bin"), marker_path.with_name("test.bin")):
        if not path.is_file():
            raise InputError(f"{path} is missing.")
        if not path.stat().st_size or path.stat().st_size % CIFAR_RECORD_BYTES:
            raise InputError(
                f"{path} is truncated: its size is not a positive multiple of "
                f"{CIFAR_RECORD_BYTES} bytes."
            )
        fine_labels = np.memmap(path, np.uint8, "r")[1::CIFAR_RECORD_BYTES].tolist()
        if max(fine_labels) >= len(label_names):
            raise InputError(
                f"{path} is damaged: label {max(fine_labels)} is out of range for "
                f"{len(label_names)} classes."
            )
        for record_index, label in enumerate(fine_labels):
            class_files[label_names[label]].append(CifarRecord(str(path), record_index))
    return dict(class_files)


def read_mini_imagenet(data_directory: Path, class_names: list[str]) -> ClassFiles:
    """Read miniImageNet from Ravi and Larochelle's three CSV files, or from class directories.

    The CSV files may be next to `images/` or next to ImageNet's class directories.
    """
    marker_path = next(
        filter(
            None,
            (find_dataset_file(data_directory, f"{split_name}.csv") for split_name in SPLIT_NAMES),
        ),
        None,
    )
    if marker_path is None:
        return read_nested_class_directories(data_directory, class_names)
    listed_names = defaultdict(set)
    for split_name in SPLIT_NAMES:
        table = marker_path.with_name(f"{split_name}.csv")
        for _, (name, label) in read_columns(table, ("filename", "label")):
            listed_names[label].add(name)
    image_directory = marker_path.with_name("images")
    flat_layout: ClassFiles = {
        label: [str(image_directory / name) for name in sorted(file_names)]
        for label, file_names in listed_names.items()
    }
    if any(Path(paths[0]).is_file() for paths in flat_layout.values()):
        return _check_files_exist(flat_layout)
    return {
        label: _select_listed_files(
            label, sorted(listed_names[label]), [Path(path) for path in paths]
        )
        for label, paths in read_nested_class_directories(data_directory, class_names).items()
    }


def _select_listed_files(
    label: str, listed_names: list[str], files: list[Path]
) -> list[DatasetImage]:
    """Select the `files` of an ImageNet class directory that `listed_names` refer to.

    `n0153282900000005.jpg` is the fifth of ImageNet's `n01532829_NUMBER.JPEG`, sorted by NUMBER.
    """
    by_name = {file.name: file for file in files}
    if by_name.keys() >= set(listed_names):
        return [str(by_name[name]) for name in listed_names]
    if len(files) <= len(listed_names):  # The directory is already the miniImageNet subset.
        return [str(file) for file in files]
    image_numbers = {file: file.stem.removeprefix(f"{label}_") for file in files}
    originals = sorted(
        (file for file in files if image_numbers[file].isdecimal()),
        key=lambda file: int(image_numbers[file]),
    )
    selected_files: list[DatasetImage] = []
    for name in listed_names:
        rank = Path(name).stem.removeprefix(label)
        if not (rank.isdecimal() and 1 <= int(rank) <= len(originals)):
            raise InputError(
                f"The CSV files list {name}, but {files[0].parent} has {len(originals):,} of "
                "ImageNet's files. It must contain all of that class's training images."
            )
        selected_files.append(str(originals[int(rank) - 1]))
    return selected_files


def read_cub_boxes(data_directory: Path, class_names: list[str]) -> ClassFiles:
    """Read CUB-200-2011, with each image cropped to its bounding box."""
    index_path = find_dataset_file(data_directory, "images.txt")
    if index_path is None:
        raise InputError(f"{data_directory} has no images.txt.")
    boxes_path = index_path.with_name("bounding_boxes.txt")
    boxes = {}
    for line_number, (image_id, *box) in read_token_rows(boxes_path):
        try:
            left, top, width, height = map(float, box)
        except ValueError:
            raise InputError(
                f"{boxes_path}, line {line_number}: expected an id and four numbers."
            ) from None
        boxes[image_id] = (left, top, width, height)
    class_files: ClassFiles = defaultdict(list)
    for line_number, (image_id, *path_fields) in sorted(
        read_token_rows(index_path), key=lambda row: row[1][1:]
    ):
        if image_id not in boxes or len(path_fields) != 1:
            raise InputError(
                f"{index_path}, line {line_number}: expected an id from {boxes_path.name} "
                "and a path."
            )
        path = index_path.with_name("images") / path_fields[0]
        class_files[path.parent.name].append(CroppedImage(str(path), boxes[image_id]))
    return _check_files_exist(dict(class_files))


def _check_files_exist(class_files: ClassFiles) -> ClassFiles:
    paths = (Path(image) for images in class_files.values() for image in images)
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(
            f"Of the listed images, {len(missing):,} are missing: "
            f"{format_truncated_list(missing, 3)}."
        )
    return class_files
