from itertools import chain
from unittest.mock import Mock

import pytest
import torch
from helpers import create_color_image, save_image

from handful.research.datasets import decoding
from handful.research.datasets.definitions import CIFAR_FS, FOLDER, OMNIGLOT
from handful.research.datasets.splits import (
    load_omniglot_random_split,
    load_omniglot_split,
    read_split,
    split_by_name,
)
from handful.utils import cache
from handful.utils.errors import InputError

CHARACTER = "Greek/character01"


@pytest.mark.parametrize(
    ("dataset", "sizes"), [(OMNIGLOT, [1028, 172, 423]), (CIFAR_FS, [64, 16, 20])]
)
def test_published_splits_are_disjoint_with_expected_sizes(dataset, sizes):
    class_lists = list(dataset.split().values())
    assert [len(names) for names in class_lists] == sizes
    assert len(set().union(*class_lists)) == sum(sizes)


@pytest.mark.parametrize(
    ("count", "sizes"), [(100, [64, 16, 20]), (21, [11, 5, 5]), (6, [2, 2, 2])]
)
def test_split_by_name_is_independent_of_input_order(count, sizes):
    names = [f"class {number}" for number in range(count)]
    split = split_by_name(names)
    assert [len(class_names) for class_names in split.values()] == sizes
    assert set().union(*split.values()) == set(names)
    assert split == split_by_name(reversed(names))


def test_read_split_rejects_duplicate_class(tmp_path):
    (tmp_path / "split.json").write_text('{"train": ["a", "b"], "val": [], "test": ["b"]}')
    with pytest.raises(InputError, match="more than once: b"):
        read_split(tmp_path / "split.json")


def test_find_class_files_searches_nested_directories(tmp_path):
    path = save_image(
        create_color_image((0, 0, 0)),
        tmp_path / "python" / "images_background" / CHARACTER / "1.png",
    )
    assert OMNIGLOT.find_class_files(tmp_path, [CHARACTER]) == {CHARACTER: [str(path)]}


def test_find_class_files_reports_missing_class(tmp_path):
    save_image(create_color_image((0, 0, 0)), tmp_path / CHARACTER / "1.png")
    with pytest.raises(InputError, match="Greek/character02"):
        OMNIGLOT.find_class_files(tmp_path, [CHARACTER, "Greek/character02"])


def test_find_class_files_rejects_duplicate_class_directory(tmp_path):
    for parent in ("original", "copy"):
        save_image(create_color_image((0, 0, 0)), tmp_path / parent / CHARACTER / "1.png")
    with pytest.raises(InputError, match="in two directories"):
        OMNIGLOT.find_class_files(tmp_path, [CHARACTER])


def test_with_rotations_adds_one_class_per_rotation(examples):
    data = decoding.decode_classes(FOLDER.find_class_files(examples), OMNIGLOT.preprocessing)
    rotated = data.with_rotations()
    assert len(rotated.classes) == 12
    rows = rotated.y == rotated.classes.index("green@90")
    assert torch.equal(rotated.x[rows], data.x[data.y == 1].rot90(1, (1, 2)))


@pytest.fixture
def decode_spy(monkeypatch):
    spy = Mock(wraps=decoding._decode_images)
    monkeypatch.setattr(decoding, "_decode_images", spy)
    return spy


def load_pixels(data_directory):
    return decoding.decode_classes(FOLDER.find_class_files(data_directory), FOLDER.preprocessing).x


def test_decode_classes_reuses_cached_pixels(examples, decode_spy):
    assert torch.equal(load_pixels(examples), load_pixels(examples))
    assert decode_spy.call_count == 1


@pytest.mark.parametrize("corruption", ["truncated", "overwritten"])
def test_decode_classes_rebuilds_corrupt_cache_file(examples, decode_spy, corruption):
    expected = load_pixels(examples)
    [cache_path] = cache.list_files("datasets")
    content = cache_path.read_bytes()
    suffix = b"" if corruption == "truncated" else bytes(50) + content[5050:]
    cache_path.write_bytes(content[:5000] + suffix)
    assert torch.equal(load_pixels(examples), expected)
    assert decode_spy.call_count == 2


def test_decode_classes_invalidates_cache_when_image_changes(examples):
    original = load_pixels(examples)
    save_image(create_color_image((0, 0, 0)), examples / "red" / "0.png")
    assert not torch.equal(load_pixels(examples), original)


def test_random_omniglot_split_partitions_characters_and_shares_alphabets():
    split = load_omniglot_random_split()
    assert [len(split[split_name]) for split_name in ("train", "val", "test")] == [1100, 100, 423]
    assert sorted(chain(*split.values())) == sorted(chain(*load_omniglot_split().values()))
    train, test = (
        {name.split("/")[0] for name in split[split_name]} for split_name in ("train", "test")
    )
    assert test <= train
