"""The research package on published splits, attribute tables and data sets."""

import json
import shutil

import numpy as np
import pytest

pytest.importorskip("torch")

from handful.data.tabular.attributes import read_attributes
from handful.research.datasets import definitions
from handful.research.datasets.xian import read_xian_splits

DATASETS = {
    "omniglot-vinyals": definitions.OMNIGLOT,
    "cifar-fs": definitions.CIFAR_FS,
    "fc100": definitions.FC100,
    "cub100": definitions.CUB100,
    "cub": definitions.CUB,
    "mini-imagenet": definitions.MINI_IMAGENET,
}


@pytest.mark.parametrize("name", DATASETS)
def test_bundled_split_equals_published_split(real_data, name):
    expected = json.loads((real_data / "splits" / f"{name}.json").read_text())
    assert DATASETS[name].split() == expected


def test_cub_attribute_table_covers_every_class(real_data):
    table = read_attributes(real_data / "cub100-attributes.csv")
    assert table.values.shape == (100, 312)
    assert set(table.classes) == set(definitions.CUB100.find_class_files(real_data / "cub100"))


def test_awa2_splits_cover_every_class_and_image(real_data):
    splits = read_xian_splits(real_data / "xlsa17-awa2-att_splits.mat")
    expected_classes = {name for names in definitions.AWA2.split().values() for name in names}
    assert set(splits.table.classes) == expected_classes
    assert splits.table.classes[1] == "grizzly+bear"
    assert splits.table.values.shape == (50, 85)
    assert sorted(np.concatenate(list(splits.rows.values()))) == list(range(37_322))


def test_omniglot_layout_has_every_character(real_data):
    class_files = definitions.OMNIGLOT.find_class_files(real_data / "omniglot")
    assert [len(files) for files in class_files.values()] == [20] * 1623


def test_short_training_run_learns_omniglot_characters(real_data, handful, tmp_path):
    # Decoding all 32,460 images would take longer than the training.
    data_directory = tmp_path / "characters"
    for index, directory in enumerate(sorted(real_data.glob("omniglot/images_*/*/*"))[::20]):
        shutil.copytree(directory, data_directory / f"character {index}")
    overrides = (
        *("data.name=folder", "data.size=28", "train.steps=60"),
        *("train.ways=10", "train.queries=3", "validation.episodes=2"),
    )
    options = [f"--set={override}" for override in overrides]
    handful(
        "train", "protonet-omniglot", "--data", data_directory, "-o", tmp_path / "run", *options
    )
    [result] = json.loads(handful("evaluate", tmp_path / "run", "--episodes=40", "--json").out)
    assert result["accuracy"] > 0.7  # It is 0.80; after one step, 0.59.
