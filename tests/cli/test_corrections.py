"""Corrected result files and sorted directories, passed back to the commands as examples."""

import csv
from collections import Counter
from pathlib import Path

import pytest
from helpers import COLORS, read_rows, write_classes

from handful.serialization.storage import read_model

RESULT_FILE = Path("out/labels.csv")


@pytest.fixture(autouse=True)
def model(handful, tiny_encoder, examples, photos, tmp_path, monkeypatch):
    """The directory "model" in the working directory, with three examples of each color."""
    monkeypatch.chdir(tmp_path)
    assert handful("fit", "examples", "-o", "model").status == 0


@pytest.fixture
def result_rows(handful):
    """The rows of `RESULT_FILE`: two each of blue, green and red."""
    assert handful("predict", "model", "photos", "-o", RESULT_FILE).status == 0
    return read_rows(RESULT_FILE.read_text("utf-8-sig"))


@pytest.fixture
def partly_checked_file(result_rows):
    """A result file in which one blue and one green row are checked, and one red is unknown."""
    for index, row in enumerate(result_rows):
        row["checked"] = "x" if index in (0, 2) else ""
        row["unknown"] = str(index == 5)
        row["model_outcome"] = "unknown" if index == 5 else "known"
    write_result_file(result_rows)
    return RESULT_FILE


def write_result_file(rows):
    with RESULT_FILE.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def count_examples_per_class(model_directory="model"):
    return Counter(read_model(Path(model_directory)).examples.labels.tolist())


def test_add_rejects_unedited_result_file(handful, result_rows):
    result = handful("add", "model", RESULT_FILE)
    assert result.status == 1
    assert "--all-rows" in result.err


def test_add_uses_only_corrected_or_checked_rows(handful, result_rows):
    result_rows[0]["label"] = "Red."
    result_rows[1]["label"] = "unknown"
    result_rows[2]["checked"] = "x"
    write_result_file(result_rows)
    assert "Using 3 of the 6 rows" in handful("add", "model", RESULT_FILE).err
    assert count_examples_per_class() == {"blue": 3, "green": 4, "red": 4}


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], {"blue": 1, "green": 1}), (["--all-rows"], {"blue": 2, "green": 2, "red": 1})],
)
def test_fit_uses_unchecked_rows_only_with_all_rows(
    handful, partly_checked_file, options, expected
):
    handful("fit", partly_checked_file, "-o", "new", *options)
    assert count_examples_per_class("new") == expected


@pytest.mark.parametrize(("options", "class_count"), [([], 2), (["--all-rows"], 3)])
def test_classify_uses_unchecked_rows_only_with_all_rows(
    handful, partly_checked_file, options, class_count
):
    rows = handful("classify", partly_checked_file, "examples", *options).rows
    assert len({row["label"] for row in rows}) == class_count


def test_add_matches_directory_name_case_insensitively(handful):
    write_classes(Path("more"), {"RED": COLORS["red"]}, first_seed=50)
    assert "'RED' as 'red'" in handful("add", "model", "more").err
    assert count_examples_per_class() == {"blue": 3, "green": 3, "red": 6}


def test_add_rejects_unedited_sorted_directory(handful):
    handful("predict", "model", "photos", "--copy-to", "sorted")
    assert handful("add", "model", "sorted").status == 1


def test_add_uses_moved_copy_as_correction(handful):
    handful("predict", "model", "photos", "--copy-to", "sorted")
    Path("sorted/pink").mkdir()
    min(Path("sorted").glob("*/*.png")).rename("sorted/pink/renamed.png")
    assert handful("add", "model", "sorted").status == 0
    assert count_examples_per_class() == {"blue": 3, "green": 3, "red": 3, "pink": 1}
    assert handful("predict", "model", "photos", "--copy-to", "sorted").status == 0
    assert len(list(Path("sorted").glob("*/*.png"))) == 6
