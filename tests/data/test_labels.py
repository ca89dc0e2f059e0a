import numpy as np
import pytest

from handful.data.labels import unify_labels
from handful.utils.errors import InputError

FULL_WIDTH = "".join(chr(ord(letter) + 0xFEE0) for letter in "beach")


@pytest.mark.parametrize(
    "spelling", ["Beach", "BEACH", "beach.", " beach ", "beach。", "beach\u200b", FULL_WIDTH]
)
def test_variant_spelling_maps_to_known_class(spelling, caplog):
    caplog.set_level("INFO")
    assert unify_labels([spelling, "city"], ["beach", "city"]) == ["beach", "city"]
    assert f"'{spelling}' as 'beach'" in caplog.text
    assert unify_labels(["beach", spelling, "beach"]) == ["beach"] * 3


def test_normalized_then_most_frequent_spelling_is_preferred():
    assert unify_labels(["sea  lion", "sea  lion", "sea lion"]) == ["sea lion"] * 3
    assert unify_labels(["cat", "Cat", "Cat"]) == ["Cat"] * 3
    assert unify_labels(["rose\u0301"], ["rosé"]) == ["rosé"]


@pytest.mark.parametrize(
    "names",
    [
        ["C", "C+", "C++", "C#", "C-", "C*"],
        ["1.5", "15", "1,5", "1 5", "-15"],
        ["7", "007"],
        ["x²", "x2"],
        ["Maße", "Masse"],
        ["rose", "rosé"],
        [".", "?", "!"],
        ["a", "A"],
    ],
)
def test_distinct_names_are_not_merged(names):
    assert unify_labels(names) == names
    assert unify_labels(names, names[:1]) == names
    assert unify_labels(names[1:], names) == names[1:]


def test_numeric_labels_keep_type_and_leading_zeros():
    assert unify_labels(["7", 7.0, "12"], [7, 8]) == [7, 7, "12"]
    assert unify_labels([7, "8"], ["007", "008"]) == ["007", "008"]
    assert unify_labels(np.array([3, 0, 3])) == [3, 0, 3]


def test_directory_names_stay_distinct_but_match_known_class(caplog):
    assert unify_labels(["Co", "CO"], ["Co"], from_directories=True) == ["Co", "CO"]
    assert "separate classes" in caplog.text
    assert unify_labels(["Beach"], ["beach"], from_directories=True) == ["beach"]


def test_ambiguous_label_error_names_candidates():
    with pytest.raises(InputError, match=r"'a' differs from the class 'A'"):
        unify_labels(["a"], ["A", "B"])
    with pytest.raises(InputError, match=r"'co' could be any of 'Co', 'CO'"):
        unify_labels(["co"], ["Co", "CO"])
    assert unify_labels(["Co."], ["Co", "CO"]) == ["Co"]


@pytest.mark.parametrize("missing", [None, float("nan"), np.float32("nan"), "", "  ", "nan"])
def test_missing_label_error_lists_indices(missing):
    with pytest.raises(InputError, match=r"NaN: 1, 3\."):
        unify_labels(["a", missing, "None", missing])
