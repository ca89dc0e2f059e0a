"""Zero-shot data: an image directory with an attribute table, or the files of Xian et al."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from handful.data.discovery import find_dataset_file
from handful.data.tabular.attributes import AttributeTable, read_attributes, read_predicate_matrix
from handful.encoders.embedding import embed_images
from handful.encoders.encoder import Encoder
from handful.research.datasets.dataset_images import ClassFiles
from handful.research.datasets.definitions import XIAN
from handful.research.datasets.splits import ClassSplit
from handful.research.datasets.xian import read_xian_features, read_xian_splits
from handful.research.episodes.labelled import LabelledSet
from handful.research.experiments.data_splits import SplitFiles
from handful.utils.errors import InputError


@dataclass(frozen=True)
class ZeroShotData:
    """Frozen image features whose class ids are row indices of `table`.

    Attributes:
        load_subset: Returns the subset `train`, `val`, `test_seen` (the held-out images of those
            two) or `test_unseen`.
    """

    table: AttributeTable
    split: ClassSplit
    load_subset: Callable[[str], LabelledSet]

    @classmethod
    def from_xian_files(cls, data_directory: Path) -> Self:
        """Read `att_splits.mat` and the ResNet-101 features in `res101.mat`."""
        with XIAN.append_download_instructions():
            splits = read_xian_splits(data_directory / "att_splits.mat")
            features, labels = read_xian_features(data_directory / "res101.mat", splits)
        classes = splits.table.classes
        data = LabelledSet(torch.from_numpy(features), torch.from_numpy(labels), classes)
        subset_names = {"train": "train", "val": "val", "test": "test_unseen"}
        split = {
            split_name: [classes[label] for label in np.unique(labels[splits.rows[subset_name]])]
            for split_name, subset_name in subset_names.items()
        }
        return cls(
            splits.table, split, lambda name: data.select_rows(torch.tensor(splits.rows[name]))
        )

    @classmethod
    def from_images(cls, splits: SplitFiles, data_directory: Path, device: str) -> Self:
        """Read the attribute table. `load_subset` encodes images with `data.encoder`."""
        settings = splits.recipe.data
        if settings.attributes:
            table = read_attributes(Path(settings.attributes))
        else:
            table = _read_default_attribute_table(data_directory)
        table.get_row_indices(splits.files)  # Raises if a class has no row.

        def load_subset(subset_name: str) -> LabelledSet:
            files = _select_subset_files(splits, subset_name)
            paths = [path for class_paths in files.values() for path in class_paths]
            encoder = Encoder.from_name(settings.encoder, device)
            encoder = replace(encoder, depth_scale=splits.depth_scale)
            class_sizes = [len(class_paths) for class_paths in files.values()]
            class_ids = np.repeat(table.get_row_indices(files), class_sizes)
            with splits.recipe.dataset.append_download_instructions():
                features = embed_images(encoder, paths)
            return LabelledSet(torch.from_numpy(features), torch.tensor(class_ids), table.classes)

        return cls(table, splits.split, load_subset)


def _select_subset_files(splits: SplitFiles, subset_name: str) -> ClassFiles:
    if subset_name == "test_unseen":
        return splits.select_files("test")
    if subset_name != "test_seen":
        return splits.select_trainable_files(subset_name)
    files = splits.select_held_out_files("train")
    if splits.recipe.data.train_on_val:
        files |= splits.select_held_out_files("val")
    return files


def _read_default_attribute_table(data_directory: Path) -> AttributeTable:
    """Read AwA's predicate matrix, or else a CSV table in or next to `data_directory`."""
    if matrix_path := find_dataset_file(data_directory, "predicate-matrix-continuous.txt"):
        return read_predicate_matrix(matrix_path)
    absolute_directory = data_directory.absolute()
    candidate_paths = [
        data_directory / "attributes.csv",
        absolute_directory.parent / f"{absolute_directory.name}-attributes.csv",
    ]
    for path in candidate_paths:
        if path.is_file():
            return read_attributes(path)
    raise InputError(
        f"There is no attribute table at {candidate_paths[0]} or {candidate_paths[1]}. "
        "Set the recipe key data.attributes to the path of a CSV file."
    )
