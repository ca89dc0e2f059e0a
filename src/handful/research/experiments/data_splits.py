"""The image files of a recipe's training, validation and test splits."""

import hashlib
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Self

from handful.data.examples import warn_about_duplicate_files
from handful.data.images.depth import SENSOR_BITS_SCALE, DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.registry import DATASETS
from handful.research.datasets.dataset_images import ClassFiles, get_image_name
from handful.research.datasets.decoding import choose_dataset_depth_scale, decode_classes
from handful.research.datasets.splits import (
    SPLIT_NAMES,
    ClassSplit,
    read_split,
    sort_by_name_hash,
    split_by_name,
)
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.novel import get_shot_range
from handful.research.recipes.recipe import Recipe
from handful.utils.errors import InputError, format_truncated_list

type ClassFileFinder = Callable[[str, Path, tuple[str, ...] | None], ClassFiles]


def find_class_files(
    dataset_name: str, data_directory: Path, classes: tuple[str, ...] | None
) -> ClassFiles:
    """List the image files of `classes` in `data_directory`, or of all classes if it is None."""
    return DATASETS[dataset_name].load().find_class_files(data_directory, classes)


@dataclass(frozen=True)
class SplitFiles:
    """The image files of a recipe's classes, by split. Images are decoded only on request."""

    recipe: Recipe
    split: ClassSplit
    files: ClassFiles
    preprocessing: Preprocessing
    depth_scale: DepthScale = SENSOR_BITS_SCALE

    @classmethod
    def from_directory(cls, recipe: Recipe, data_directory: Path) -> Self:
        """List the files under the recipe's split, the data set's, or one derived from names."""
        dataset = recipe.dataset
        split = dataset.split() if dataset.split else None
        if recipe.data.split:
            split = read_split(Path(recipe.data.split))
        classes = (
            [name for split_name in SPLIT_NAMES for name in split[split_name]] if split else None
        )
        files = dataset.find_class_files(data_directory, classes)
        if dataset.split is None:
            warn_about_duplicate_files(files)
        size = recipe.data.size or dataset.preprocessing.size
        preprocessing = replace(dataset.preprocessing, size=size)
        return cls(recipe, split or split_by_name(files), files, preprocessing)

    def with_depth_scale(self, depth_scale: DepthScale | None = None) -> Self:
        """Return a copy with `depth_scale`, by default one estimated from the training images."""
        stop = -self.recipe.data.holdout or None
        training_files = {name: self.files[name][:stop] for name in self.split["train"]}
        return replace(self, depth_scale=depth_scale or choose_dataset_depth_scale(training_files))

    def count_classes(self, *split_names: str) -> int:
        """Count the classes in `split_names`, including rotated copies."""
        rotation_count = 4 if self.recipe.dataset.rotations else 1
        return rotation_count * sum(len(self.split[name]) for name in split_names)

    def select_unlabelled_classes(self) -> list[str]:
        """Return the training classes whose labels are withheld; independent of the seed."""
        names = sort_by_name_hash(self.split["train"])
        return names[: math.ceil(self.recipe.semi.unlabelled_classes * len(names))]

    def exclude_training_classes(self, classes: Iterable[str]) -> Self:
        """Return a copy whose training split omits `classes`."""
        excluded = set(classes)
        remaining = [name for name in self.split["train"] if name not in excluded]
        return replace(self, split=self.split | {"train": remaining})

    def compute_digest(self, split_name: str) -> str:
        """Hash a split's file names, which determine the held-out images and the fixed shots."""
        file_names = [
            list(map(get_image_name, self.files[name])) for name in self.split[split_name]
        ]
        return hashlib.sha256(ascii(file_names).encode()).hexdigest()[:16]

    def compute_digests(self) -> dict[str, str]:
        """Return the digest of each split's file names."""
        return {split_name: self.compute_digest(split_name) for split_name in SPLIT_NAMES}

    def select_files(
        self, split_name: str, rows: slice = slice(None), min_count: int = 1
    ) -> ClassFiles:
        """Return the slice `rows` of each class's files. Each class must have `min_count` files."""
        class_files = {name: self.files[name] for name in self.split[split_name]}
        if not class_files:
            raise InputError(f"The split has no {split_name} classes.")
        too_small = [
            f"'{name}' has {len(paths)}"
            for name, paths in class_files.items()
            if len(paths) < min_count
        ]
        if too_small:
            raise InputError(
                f"With these held-out images and fixed shots, every {split_name} class needs "
                f"{min_count} images, but {format_truncated_list(too_small)}."
            )
        return {name: paths[rows] for name, paths in class_files.items()}

    def select_trainable_files(self, split_name: str) -> ClassFiles:
        """Return each class's files except the last `data.holdout`."""
        holdout = self.recipe.data.holdout
        return self.select_files(split_name, slice(-holdout or None), holdout + 1)

    def select_held_out_files(self, split_name: str, reserved_count: int = 0) -> ClassFiles:
        """Return each class's last `data.holdout` files, after its first `reserved_count`."""
        holdout = self.recipe.data.holdout
        return self.select_files(split_name, slice(-holdout, None), holdout + reserved_count)

    def select_fixed_shots(self, split_name: str, shots: int, draw: int) -> ClassFiles:
        """Return each class's group of `shots` files with index `draw`."""
        indices = get_shot_range(shots, draw)
        return self.select_files(split_name, slice(indices.start, indices.stop), indices.stop)

    def decode_images(self, files: ClassFiles) -> LabelledSet:
        """Decode `files`, adding rotated classes if the data set uses them."""
        with self.recipe.dataset.append_download_instructions():
            data = decode_classes(files, self.preprocessing, self.depth_scale)
        return data.with_rotations() if self.recipe.dataset.rotations else data

    def decode_training_set(self) -> LabelledSet:
        """Decode the base classes, then any fixed shots of the validation and test classes."""
        novel = self.recipe.novel
        groups = [self.select_trainable_files("train")]
        for split_name in ("val", "test"):
            if novel.shots and self.split[split_name]:
                groups.append(self.select_fixed_shots(split_name, novel.shots, novel.draw))
        if self.recipe.dataset.rotations:  # Each split's rotated classes follow its original ones.
            return reduce(LabelledSet.append_classes, map(self.decode_images, groups))
        # A single array needs no concatenation, so it can stay memory-mapped.
        return self.decode_images(reduce(operator.or_, groups))
