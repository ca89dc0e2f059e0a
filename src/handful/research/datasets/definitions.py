"""The built-in data sets: their directory layouts, class splits and preprocessing."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from handful.data.images.preprocessing import Preprocessing
from handful.research.datasets import layouts
from handful.research.datasets.dataset_images import ClassFiles
from handful.research.datasets.origins import ORIGINS, DatasetOrigin
from handful.research.datasets.splits import (
    ClassSplit,
    load_omniglot_random_split,
    load_omniglot_split,
    load_published_split,
)
from handful.utils.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """The definition of a data set: how to find, split and preprocess its images.

    Attributes:
        layout: Description of the expected directory layout, for error messages.
        split: Returns the published class split. If None, classes are split by name hash.
        read: Maps the data directory and the split's class names to each class's image files.
        origin: Download location and instructions.
        per_class: Expected image count of every class, or 0 if it varies.
        rotations: Add the 90, 180 and 270 degree rotations of each class as new classes.
        has_precomputed_features: The directory has features and attributes instead of images.
        generated: Tasks are synthetic, and there is no data directory.

    Example:
        >>> from handful import Preprocessing
        >>> grey = Preprocessing(28, mean=(0.5,), std=(0.5,))
        >>> Dataset("one subdirectory per sign.", grey, rotations=True).preprocessing.channels_first
        (1, 28, 28)
    """

    layout: str
    preprocessing: Preprocessing
    split: Callable[[], ClassSplit] | None = None
    read: Callable[[Path, list[str]], ClassFiles] = layouts.read_class_subdirectories
    origin: DatasetOrigin | None = None
    per_class: int = 0
    rotations: bool = False
    has_precomputed_features: bool = False
    generated: bool = False

    def find_class_files(
        self, data_directory: Path, class_names: Iterable[str] | None = None
    ) -> ClassFiles:
        """Return the image files of `class_names`, or of all classes in `data_directory`."""
        split = self.split() if self.split else {}
        split_classes = [name for names in split.values() for name in names]
        with self.append_download_instructions():
            if not data_directory.is_dir():
                raise InputError(
                    f"There is no data directory {data_directory}. Expected {self.layout}"
                )
            class_files = self.read(data_directory, split_classes)
            class_names = list(class_files if class_names is None else class_names)
            if missing := [name for name in class_names if name not in class_files]:
                raise InputError(
                    f"{data_directory} has no images of {len(missing):,} of the classes required: "
                    f"{format_truncated_list(missing)}.\nExpected {self.layout}"
                )
        size_mismatches = [
            f"'{name}' has {len(class_files[name])}"
            for name in class_names
            if self.per_class not in (0, len(class_files[name]))
        ]
        if size_mismatches:
            logger.warning(
                "Every class should have %d images, but %s. Results will not be comparable. %s",
                self.per_class,
                format_truncated_list(size_mismatches, 3),
                self.origin.instructions if self.origin else "",
            )
        return {name: class_files[name] for name in class_names}

    @contextmanager
    def append_download_instructions(self) -> Iterator[None]:
        """Append the data set's download instructions to any `InputError` raised in the block."""
        try:
            yield
        except InputError as error:
            instructions = (
                self.origin.instructions if self.origin else "Replace or remove the listed files."
            )
            raise InputError(f"{error}\n{instructions}") from error


def _create_rgb_preprocessing(size: int, crop: float = 1.0) -> Preprocessing:
    return Preprocessing(size, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), crop=crop)


_CUSTOM_DATA_HINT = "\nFor any other directory of class subdirectories, set data.name=folder."

OMNIGLOT = Dataset(
    "images_background/ and images_evaluation/, each with ALPHABET/characterNN/."
    + _CUSTOM_DATA_HINT,
    # The background becomes 0 and strokes 1, so that zero padding matches the background.
    Preprocessing(28, mean=(1.0,), std=(-1.0,)),
    load_omniglot_split,
    layouts.read_nested_class_directories,
    ORIGINS["omniglot"],
    per_class=20,
    rotations=True,
)
OMNIGLOT_RANDOM = replace(OMNIGLOT, split=load_omniglot_random_split)
CIFAR_FS = Dataset(
    "the binary version's train.bin, test.bin and fine_label_names.txt, or a subdirectory of "
    "images per class, such as apple/. The Python version is a pickle, and is not read."
    + _CUSTOM_DATA_HINT,
    _create_rgb_preprocessing(32),
    partial(load_published_split, "cifar-fs"),
    layouts.read_cifar100,
    ORIGINS["cifar100"],
    per_class=600,
)
FC100 = replace(CIFAR_FS, split=partial(load_published_split, "fc100"))
MINI_IMAGENET = Dataset(
    "train.csv, val.csv and test.csv beside images/ or beside ImageNet's class directories, or "
    f"only directories of 600 images such as n01532829/.{_CUSTOM_DATA_HINT}",
    _create_rgb_preprocessing(84, crop=0),
    partial(load_published_split, "mini-imagenet"),
    layouts.read_mini_imagenet,
    ORIGINS["mini-imagenet"],
    per_class=600,
)
CUB = Dataset(
    f"images/, images.txt and bounding_boxes.txt of CUB_200_2011.{_CUSTOM_DATA_HINT}",
    _create_rgb_preprocessing(84, crop=0),
    partial(load_published_split, "cub"),
    layouts.read_cub_boxes,
    ORIGINS["cub"],
)
CUB100 = Dataset(
    f"one subdirectory of images per species, such as Blue_Jay/.{_CUSTOM_DATA_HINT}",
    _create_rgb_preprocessing(84),
    partial(load_published_split, "cub100"),
    layouts.read_nested_class_directories,
)
AWA2 = Dataset(
    f"JPEGImages/, classes.txt and predicate-matrix-continuous.txt.{_CUSTOM_DATA_HINT}",
    _create_rgb_preprocessing(84),
    partial(load_published_split, "awa2"),
    layouts.read_nested_class_directories,
    ORIGINS["awa2"],
)
XIAN = Dataset(
    "att_splits.mat and res101.mat, as distributed by Xian et al.",
    _create_rgb_preprocessing(224),
    origin=ORIGINS["xian"],
    has_precomputed_features=True,
)
SINUSOID = NAVIGATION = Dataset("no data directory.", _create_rgb_preprocessing(84), generated=True)
FOLDER = Dataset("one subdirectory of images per class.", _create_rgb_preprocessing(84))
