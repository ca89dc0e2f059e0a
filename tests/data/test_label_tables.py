"""Label tables and result files in every format, and as spreadsheets alter them."""

import csv
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pytest
from helpers import write_classes

from handful.data.examples import read_classes
from handful.data.tabular.label_table import read_label_frame
from handful.outputs.results import ResultBatch, write_label_template, write_results
from handful.outputs.sorted_copies import sort_copies
from handful.utils.errors import InputError, SettingError


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png", "c.png", "d;e.png"):
        Path(name).write_text(name)


def read_labels(path, content=None, **options):
    """Return the label by file name, with None for a negative example."""
    if content is not None:
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    examples = read_classes(Path(path), **options)
    labels = dict(zip(examples.paths, examples.labels, strict=True))
    labels |= dict.fromkeys(examples.negatives)
    return {Path(image_path).name: label for image_path, label in labels.items()}


def write_predictions(path, names=("a.png", "b.png"), labels=("cat", "dog")):
    fields = {"label": labels[0], "confidence": 0.75, "unknown": False, "novelty": 0.25}
    rows = [SimpleNamespace(path=name, candidates=list(labels), **fields) for name in names]
    write_results(Path(path), [ResultBatch([row]) for row in rows], list(labels))


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def test_table_may_contain_only_negative_examples():
    assert read_labels("t.csv", "path,label\na.png,Unknown\n") == {"a.png": None}


def test_known_class_named_unknown_is_not_negative_example():
    labels = read_labels("t.csv", "path,label\na.png,unknown\n", known_classes=["unknown"])
    assert labels == {"a.png": "unknown"}


@pytest.mark.parametrize("names", [False, True])
@pytest.mark.parametrize("classes", [[], ["red"]])
def test_unknown_directory_yields_negative_examples(names, classes):
    write_classes(Path("set"), dict.fromkeys([*classes, "_unknown"], (9, 9, 9)), count=2)
    examples = read_classes(Path("set"), names=names)
    assert examples.classes == classes
    assert [Path(path).parent.name for path in examples.negatives] == ["_unknown"] * 2


def test_copy_moved_to_unknown_directory_is_negative_example():
    sort_copies([("a.png", "cat"), ("b.png", "cat"), ("c.png", None)], ["cat"], Path("sorted"))
    Path("sorted/cat/a.png").rename("sorted/_unknown/a.png")
    assert read_labels("sorted") == {"a.png": None}
    assert read_labels("sorted", all_rows=True) == {"a.png": None, "b.png": "cat", "c.png": None}


@pytest.mark.parametrize("prefix", ["", "\n", "My photos\n\n"])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_txt_file_with_header_is_read_as_table(prefix, delimiter):
    content = prefix + "path,label\na.png,cat\n".replace(",", delimiter)
    assert read_labels("t.txt", content) == {"a.png": "cat"}


@pytest.mark.parametrize("content", ["a.png,cat\n", "cat\ta.png\n", "a.png 0\n", "a.png: cat\n"])
def test_txt_table_without_header_is_rejected(content):
    with pytest.raises(InputError, match="no header row"):
        read_labels("t.txt", content)


@pytest.mark.parametrize(
    "rows",
    [
        'b.png,"dog\nc.png,dog\n',
        'b.png,"dog',
        'b.png,"dog\nc.png,"dog"\n',
        'b.png,"dog\nc.png,dog"\n',
        'b.png,dog,"a note\nc.png,dog\n',
        'b.png,"dog\n' + "c.png,dog\n" * 20_000,
    ],
    ids=lambda rows: rows[:24],
)
def test_unclosed_quote_error_names_line(rows):
    with pytest.raises(InputError, match=r"line 3: .*quote"):
        read_labels("t.csv", f"path,label,note\na.png,cat\n{rows}")


def test_quoted_cell_may_span_lines():
    content = 'path,label,note\na.png,cat,"one\ntwo"\nb.png,dog\n'
    assert read_labels("t.csv", content) == {"a.png": "cat", "b.png": "dog"}


@pytest.mark.parametrize("label", ["?????", "??? ????", "M?we", "class ??", "M\ufffdwe"])
def test_label_with_replacement_characters_is_rejected(label):
    with pytest.raises(InputError, match=r"line 2: .*lost characters.*CSV UTF-8"):
        read_labels("t.csv", f"path,label\na.png,{label}\n")


@pytest.mark.parametrize("extra_cells", [[], [""]])
def test_result_file_saved_by_excel_as_one_column_is_read(extra_cells):
    write_predictions("t.csv", ["a.png", "b.png", "d;e.png"])
    lines = Path("t.csv").read_text("utf-8-sig").splitlines()
    lines[1] = lines[1].replace("a.png,cat", "a.png,dog")
    rows = [line.split(";") + extra_cells for line in lines]
    rows[3].append("x")
    with Path("t.csv").open("w", newline="") as stream:
        csv.writer(stream, delimiter=";").writerows(rows)
    assert read_labels("t.csv") == {"a.png": "dog", "d;e.png": "cat"}


def test_workbook_is_read_from_sheet_with_header():
    rows = [["Title"], [], ["Photo", "Species"], ["a.png", 7], ["b.png", "кот"], ["c.png", None]]
    write_workbook("t.xlsx", notes=[["text"]], labels=rows)
    assert read_labels("t.xlsx") == {"a.png": "7", "b.png": "кот"}


def test_workbook_with_two_tables_is_rejected():
    rows = [["path", "label"], ["a.png", "cat"]]
    write_workbook("t.xlsx", train=rows, test=rows)
    with pytest.raises(InputError, match="more than one sheet: train, test"):
        read_labels("t.xlsx")


def test_truncated_workbook_is_reported_as_damaged():
    write_workbook("t.xlsx", labels=[["path", "label"]])
    with pytest.raises(InputError, match="damaged"):
        read_labels("t.xlsx", Path("t.xlsx").read_bytes()[:900])


@pytest.mark.parametrize("columns", ["x,y", "X_min,Y_min"])
def test_region_coordinates_are_rejected(columns):
    with pytest.raises(InputError, match="region coordinates"):
        read_labels("t.csv", f"path,{columns},label\na.png,3,4,cat\n")


def test_image_dimensions_are_not_region_coordinates():
    assert read_labels("t.csv", "path,width,height,label\na.png,3,4,cat\n") == {"a.png": "cat"}


def test_data_frame_is_parsed_like_csv():
    frame = pd.DataFrame({"photo": [b"1", b"2", b"3"], "species": [7, "unknown", None]}, [5, 3, 1])
    assert read_label_frame(frame) == ([b"1"], [7], [b"2"])


def test_result_data_frame_yields_only_corrections():
    write_predictions("t.csv")
    frame = pd.read_csv("t.csv")
    frame.loc[1, "label"] = "dog"
    assert read_label_frame(frame) == (["b.png"], ["dog"], [])


@pytest.mark.parametrize(
    ("suffix", "read_frame"),
    [
        (".csv", pd.read_csv),
        (".tsv", pd.read_table),
        (".JSON", pd.read_json),
        (".jsonl", lambda path: pd.read_json(path, lines=True)),
        (".parquet", pd.read_parquet),
    ],
)
def test_suffix_selects_output_format(suffix, read_frame):
    write_predictions(f"t{suffix}")
    frame = read_frame(f"t{suffix}")[["path", "label", "confidence", "unknown"]]
    assert frame.to_numpy().tolist() == [[name, "cat", 0.75, False] for name in ("a.png", "b.png")]


def test_json_result_file_yields_corrections():
    write_predictions("t.json", labels=(7, 8))
    rows = json.loads(Path("t.json").read_text())
    rows[0]["label"] = 8
    rows[1]["unknown"] = True
    assert read_labels("t.json", json.dumps(rows)) == {"a.png": "8", "b.png": None}


@pytest.mark.parametrize("name", ["t.xlsx", "t.csv.gz", "t.html"])
def test_unsupported_output_suffix_is_rejected(name):
    with pytest.raises(SettingError, match="not an output format"):
        write_label_template(Path(name), ["a.png"])


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems require Unicode file names")
@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl", ".parquet"])
def test_non_utf8_file_name_round_trips_through_result_file(suffix):
    name = os.fsdecode(b"caf\xe9.png")
    Path(name).touch()
    write_predictions(f"t{suffix}", [name])
    assert read_labels(f"t{suffix}", all_rows=True) == {name: "cat"}


@pytest.mark.parametrize("row", ["a.png,Möwe", "Möwe.png,gull"])
def test_legacy_encoding_is_rejected(row):
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        read_labels("t.csv", f"path,label\n{row}\n".encode("cp1252"))
