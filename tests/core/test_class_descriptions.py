import numpy as np
import pytest
from zero_shot_helpers import CLASSES, NAME_VECTORS, embed_by_last_word

from handful.core.class_descriptions import ClassDescriptions, convert_to_words


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mountain_lion", "mountain lion"),
        ("RiverLake", "River Lake"),
        ("001.Sooty_Albatross", "Sooty Albatross"),
        ("02_cat", "cat"),
        ("30_mph", "30 mph"),
        ("1.5 litre bottle", "1.5 litre bottle"),
        ("t-shirt", "t-shirt"),
        ("iPhone", "iPhone"),
        ("_", "_"),
        (7, "7"),
    ],
)
def test_convert_to_words_splits_name_and_drops_numbering(name, expected):
    assert convert_to_words(name) == expected


def test_edits_keep_texts_and_vectors_aligned_with_classes():
    original = ClassDescriptions(CLASSES[:3], ["one", "two", "three"], NAME_VECTORS[:3])
    update = ClassDescriptions(np.array(["b", "long name"]), ["new", "four"], NAME_VECTORS[4:])
    edited = original.merge_classes(update).rename_class("a", "z")
    edited = edited.select_classes(["z", "b", "long name"])
    assert edited.classes.tolist() == ["b", "long name", "z"]
    assert edited.texts == ["new", "four", "one"]
    np.testing.assert_equal(edited.vectors, NAME_VECTORS[[4, 5, 0]])


@pytest.mark.parametrize(
    "texts_by_class",
    [
        {"aaa": "", "x": "no aaas"},
        {"aaa": "", "x": "without an aaa"},
        {"Aaas": "", "x": "non-aaa"},
        {"aaa": "", "x": "nonaaa"},
        {"aaa": "", "x": "aaa-free"},
        {"aaa": "", "x": "anything but an aaa"},
        {"aaa": "", "x": "a forest with no aaa"},
        {"aaa": "", "x": "neither a bbb nor an aaa"},
        {"w": "a photo of an aaa", "x": "a photo with no aaa"},
        {"w": "a worker with an aaa", "x": "no aaa"},
        {"aaa": "a large bbb", "not_aaa": ""},
        {"aaa": "", "NoAaa": "an empty ccc"},
    ],
    ids=str,
)
def test_find_complements_pairs_negation_with_positive_class(texts_by_class):
    descriptions = embed_by_last_word(texts_by_class)
    [complement] = descriptions.find_complements()
    pair = descriptions.classes[[complement.positive_index, complement.class_index]]
    assert pair.tolist() == list(texts_by_class)


@pytest.mark.parametrize(
    "names",
    [
        ("no aaa", "bbb"),
        ("no aaa", "no aaa for lorries"),
        ("no aaa", "main aaa"),
        ("knot aaa", "aaa"),
    ],
)
def test_find_complements_ignores_name_without_positive_class(names):
    assert embed_by_last_word(dict.fromkeys(names, "")).find_complements() == []
