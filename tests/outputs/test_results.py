"""Round trips of result files: written, edited as in a spreadsheet, and read as examples."""

import codecs
import csv
import io
from pathlib import Path
from types import SimpleNamespace

import pytest

from handful.data.examples import read_examples
from handful.outputs.results import ResultBatch, write_results
from handful.utils.errors import InputError

FIRST_COLUMNS = ["path", "label", "confidence", "unknown", "novelty", "candidates"]


def make_prediction(
    path, label, other_candidates=(), *, unknown=False, confidence=0.75, verdict=None
):
    fields = (path, label, confidence, unknown, 0.25, [label, *other_candidates])
    return SimpleNamespace(**dict(zip(FIRST_COLUMNS, fields, strict=True)), verdict=verdict)


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def encode_results(batch, good_class=None):
    classes = [row.label for row in batch.predictions]
    write_results(Path("original.csv"), [batch], classes, good_class)
    return Path("original.csv").read_bytes()


def create_result_rows(*labels, unknown=(), good_class=None, checked=None):
    """Create photos/0.png, photos/1.png and so on, and return the rows of their result file."""
    Path("photos").mkdir(exist_ok=True)
    predictions = []
    for index, label in enumerate(labels):
        Path(f"photos/{index}.png").write_text(f"image {index}")
        is_unknown = index in unknown
        verdict = "pass" if label == good_class and not is_unknown else "reject"
        predictions.append(
            make_prediction(f"photos/{index}.png", label, unknown=is_unknown, verdict=verdict)
        )
    return parse_csv(encode_results(ResultBatch(predictions, checked=checked), good_class))


def write_csv(rows, columns=None, path="labels.csv", delimiter=","):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, columns or rows[0], "", "ignore", delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def read_labels(table, **options):
    """Return the label by image number, with None for a negative example."""
    examples = read_examples(table, 1, **options)
    pairs = [*zip(examples.paths, examples.labels, strict=True)]
    pairs += [(path, None) for path in examples.negatives]
    return {int(Path(path).stem): label for path, label in pairs}


def test_csv_has_stable_columns_and_escapes_formulas():
    first = make_prediction("-a.png", "=1+1", ["b"], confidence=None, verdict="reject")
    first.candidates.reverse()
    content = encode_results(ResultBatch([first], {"=p": [0.5]}, [True]), "b")
    assert content.decode("utf-8-sig").splitlines() == [
        "path,label,confidence,unknown,novelty,candidates,verdict,'=p,model_outcome,good_class,checked",
        './-a.png,\'=1+1,,false,0.250000,"[""=1+1"", ""b""]",reject,0.500000,known,b,x',
    ]


@pytest.mark.parametrize("label", ["Möwe", "gull"])
def test_csv_starts_with_byte_order_mark(label):
    content = encode_results(ResultBatch([make_prediction("a.png", label)]))
    assert content.startswith(codecs.BOM_UTF8)
    assert parse_csv(content)[0]["label"] == label


@pytest.mark.parametrize(
    ("label", "is_unknown", "good_class", "edits", "expected"),
    [
        ("cat", True, None, {"checked": "x"}, None),
        ("cat", True, None, {"unknown": "FALSE"}, "cat"),
        ("cat", True, None, {"unknown": ""}, "cat"),
        ("cat", True, None, {"label": "dog"}, "dog"),
        ("cat", False, None, {"unknown": "true"}, None),
        ("cat", False, None, {"label": "Unknown"}, None),
        ("cat", False, None, {"label": "", "unknown": "x"}, None),
        ("ok", True, "ok", {"checked": "x"}, None),
        ("ok", True, "ok", {"verdict": "Pass"}, "ok"),
        ("ok", True, "ok", {"unknown": "false"}, "ok"),
        ("ok", True, "ok", {"unknown": "false", "verdict": "pass", "checked": "x"}, "ok"),
        ("ok", True, "ok", {"label": "crack"}, "crack"),
        ("ok", False, "ok", {"checked": "x"}, "ok"),
        ("ok", False, "ok", {"verdict": "reject"}, None),
        ("ok", False, "ok", {"unknown": "true"}, None),
        ("ok", False, "ok", {"label": "crack"}, "crack"),
        ("ok", False, "ok", {"label": "crack", "verdict": "reject", "unknown": "true"}, "crack"),
        ("crack", False, "ok", {"checked": "x"}, "crack"),
        ("crack", False, "ok", {"verdict": "pass"}, "ok"),
        ("crack", False, "ok", {"label": "OK"}, "ok"),
        ("crack", True, "ok", {"unknown": "false"}, "crack"),
        ("007", True, "007", {"label": "7", "good_class": "7", "verdict": "pass"}, "007"),
    ],
)
def test_edited_cell_overrides_unedited_cells(label, is_unknown, good_class, edits, expected):
    rows = create_result_rows(
        label, label, unknown=[0, 1] if is_unknown else [], good_class=good_class
    )
    rows[0].update(edits)
    if "good_class" in edits:  # A spreadsheet converts the whole column.
        rows[1].update(label=edits["label"], good_class=edits["good_class"])
    assert read_labels(write_csv(rows)) == {0: expected}


@pytest.mark.parametrize(
    ("label", "is_unknown", "good_class", "edits"),
    [
        ("cat", False, None, {"label": "dog", "unknown": "true"}),
        ("cat", True, None, {"label": "unknown", "unknown": "false"}),
        ("ok", True, "ok", {"label": "crack", "verdict": "pass"}),
        ("ok", True, "ok", {"label": "unknown", "verdict": "pass"}),
        ("crack", False, "ok", {"unknown": "true", "verdict": "pass"}),
        ("crack", False, "ok", {"label": "ok", "unknown": "true"}),
    ],
)
def test_contradictory_edits_error_names_line(label, is_unknown, good_class, edits):
    rows = create_result_rows(
        label, label, unknown=[1] if is_unknown else [], good_class=good_class
    )
    rows[1].update(edits)
    with pytest.raises(InputError, match=r"line 3: .* contradicts"):
        read_labels(write_csv(rows))


def test_invalid_verdict_error_names_line():
    rows = create_result_rows("ok", good_class="ok")
    rows[0]["verdict"] = "maybe"
    with pytest.raises(InputError, match="line 2: 'maybe' under 'verdict'"):
        read_labels(write_csv(rows))


def test_version_0_5_0_file_keeps_outcome_of_checked_rows():
    rows = create_result_rows("ok", "ok", "ok", "ok", unknown=[0, 1])
    rows[0]["checked"] = rows[2]["checked"] = "x"
    assert read_labels(write_csv(rows, [*FIRST_COLUMNS, "checked"])) == {0: None, 2: "ok"}


def test_verdict_edit_without_model_outcome_is_rejected():
    rows = create_result_rows("ok", "ok", unknown=[1], good_class="ok")
    rows[1]["verdict"] = "pass"
    with pytest.raises(InputError, match="line 3: verdict 'pass' contradicts"):
        read_labels(write_csv(rows, [*FIRST_COLUMNS, "verdict"]))


def test_rejected_good_class_row_is_negative_example():
    rows = create_result_rows("ok", "ok", "crack", unknown=[1], good_class="ok")
    assert read_labels(write_csv(rows, ["path", "label", "verdict"])) == {
        0: "ok",
        1: None,
        2: "crack",
    }


@pytest.mark.parametrize("other_class", ["dog", "unknown"])
def test_confirmed_unknown_row_is_negative_example(other_class):
    rows = create_result_rows("cat", other_class, unknown=[0], checked=[True, True])
    assert read_labels(write_csv(rows)) == {0: None, 1: other_class}


@pytest.mark.parametrize(
    "columns",
    [None, ["checked", "candidates", "note", "label", "path"], [*FIRST_COLUMNS[::-1], "checked"]],
)
def test_only_corrected_and_checked_rows_are_selected(columns, caplog):
    caplog.set_level("INFO")
    rows = create_result_rows("cat", "cat", "dog", "dog", "=1+1", "cat", "dog", unknown=[5])
    rows[0]["label"], rows[2]["checked"], rows[3]["label"] = "Dog.", "x", "DOG"
    rows[5]["label"], rows[6]["label"] = "owl", "unknown"
    Path("photos/1.png").unlink()
    assert read_labels(write_csv(rows, columns, delimiter=";")) == {
        0: "dog",
        2: "dog",
        5: "owl",
        6: None,
    }
    assert "Using 4 of the 7 rows" in caplog.text


def test_file_without_checked_column_requires_correction():
    rows = create_result_rows("cat", "dog")
    with pytest.raises(InputError, match=r"no row that was corrected or checked.*`all_rows=True`"):
        read_labels(write_csv(rows, FIRST_COLUMNS))


def test_file_without_checked_column_yields_corrections():
    rows = create_result_rows("cat", "dog")
    rows[1]["label"] = "cat"
    assert read_labels(write_csv(rows, FIRST_COLUMNS)) == {1: "cat"}


def test_checked_column_parses_boolean_marks():
    true_marks = ["x", "X", "yes", "TRUE", "WAHR", "1", "1.0", "✓", "✔️", "ok"]
    false_marks = ["", "no", "FALSE", "FALSCH", "0", "0.0", "-", "☐"]
    rows = create_result_rows(*["cat"] * len(true_marks + false_marks))
    for row, mark in zip(rows, true_marks + false_marks, strict=True):
        row["checked"] = mark
    assert list(read_labels(write_csv(rows))) == list(range(len(true_marks)))


def test_invalid_checked_mark_error_names_line():
    rows = create_result_rows("cat")
    rows[0]["checked"] = "wrong"
    with pytest.raises(InputError, match="line 2: 'wrong' under 'checked' is not a boolean"):
        read_labels(write_csv(rows))


def test_all_rows_selects_unknown_rows_as_negative_examples():
    rows = create_result_rows("cat", "dog", "dog", "dog", unknown=[1, 2, 3])
    rows[2]["label"], rows[3]["unknown"] = "owl", "VRAI"
    assert read_labels(write_csv(rows), all_rows=True) == {0: "cat", 1: None, 2: "owl", 3: None}


@pytest.mark.parametrize("kept_column", ["confidence", "unknown", "novelty", "checked"])
def test_file_without_candidates_requires_all_rows(kept_column):
    table = write_csv(create_result_rows("cat", "dog"), ["path", "label", kept_column])
    with pytest.raises(InputError, match="no 'candidates'"):
        read_labels(table)
    assert len(read_labels(table, all_rows=True)) == 2


def test_file_without_candidates_yields_checked_rows(caplog):
    rows = create_result_rows("cat", "dog")
    rows[1]["checked"] = "x"
    assert read_labels(write_csv(rows, ["path", "label", "checked"])) == {1: "dog"}
    assert "Only the rows marked" in caplog.text


def test_added_row_is_selected():
    rows = create_result_rows("cat", "dog", "dog")
    rows[2] = {"path": "photos/2.png", "label": "owl"}
    assert read_labels(write_csv(rows)) == {2: "owl"}


@pytest.mark.parametrize("invalid_cell", ["", '["dog'])
def test_invalid_candidates_error_names_line(invalid_cell):
    rows = create_result_rows("cat", "dog")
    rows[1]["candidates"] = invalid_cell
    with pytest.raises(InputError, match="line 3: its candidates"):
        read_labels(write_csv(rows))


def test_class_named_unknown_is_valid_correction():
    rows = create_result_rows("cat", "unknown")
    rows[0]["label"] = "unknown"
    assert read_labels(write_csv(rows)) == {0: "unknown"}


@pytest.mark.parametrize(
    ("label", "converted"),
    [
        ("007", "7"),
        ("true", "TRUE"),
        ("false", "FALSCH"),
        ("1.50", "1,5"),
        ("+1", "1"),
        ("1e5", "1.00E+05"),
        ("4006381333931", "4.00638E+12"),
        ("10%", "10.00%"),
        ("1-2", "02-Jan"),
        ("MARCH1", "1-Mar"),
        ("2024-01-05", "1/5/2024"),
        ("12:30", "12:30:00 PM"),
        ("=1+1", "=1+1"),
    ],
)
def test_spreadsheet_conversion_is_not_correction(label, converted):
    rows = create_result_rows(label, label, "cat", "cat")
    for row in rows[:3]:
        row["label"] = converted
    rows[1]["checked"] = "x"
    assert read_labels(write_csv(rows)) == {1: label, 2: label}


@pytest.mark.parametrize(
    ("labels", "converted"),
    [
        (["007", "7"], "7"),
        (["1-2", "2-1"], "02-Jan"),
        (["1-10", "cat"], "01. Okt"),
        (["1.5", "cat"], "01. Mai"),
        (["1-2", "cat"], "45659"),
        (["(1)", "cat"], "-1"),
    ],
)
def test_irreversible_spreadsheet_conversion_is_rejected(labels, converted):
    rows = create_result_rows(*labels)
    rows[0]["label"] = converted
    with pytest.raises(InputError, match="line 2: a spreadsheet may have produced"):
        read_labels(write_csv(rows))


def test_retyped_label_does_not_turn_conversions_into_corrections():
    rows = create_result_rows("007", "007", "cat")
    rows[0]["label"], rows[1]["label"], rows[2]["label"] = "7", "7", "007"
    assert read_labels(write_csv(rows)) == {2: "007"}


def test_numeric_classes_can_be_corrected():
    rows = create_result_rows("007", "007", "7", "3", "1-2", "1-2")
    rows[0]["label"], rows[3]["label"], rows[4]["label"] = "7", "9", "11-20"
    assert read_labels(write_csv(rows)) == {0: "7", 3: "9", 4: "11-20"}


@pytest.mark.parametrize("table_path", ["labels.csv", "out/deep/labels.csv", "../other/labels.csv"])
def test_relative_paths_resolve_from_any_table_directory(table_path, monkeypatch):
    table, image = (
        write_csv(create_result_rows("cat"), path=table_path).resolve(),
        Path("photos/0.png").resolve(),
    )
    assert image.samefile(*read_examples(table, 1, all_rows=True).paths)
    monkeypatch.chdir(table.parent)
    if table_path.startswith(".."):
        with pytest.raises(InputError, match=r"(?s)there is no file.*directory where"):
            read_labels(table, all_rows=True)
    else:
        assert image.samefile(*read_examples(Path(table.name), 1, all_rows=True).paths)


def test_same_relative_path_in_other_directory_is_not_substituted():
    rows = create_result_rows("cat", "cat", "cat")
    rows[0]["label"] = "dog"
    table = write_csv(rows, path="out/labels.csv")
    Path("out/photos").mkdir()
    Path("out/photos/0.png").write_text("image 0")
    assert read_labels(table) == {0: "dog"}
    Path("out/photos/0.png").write_text("another image")
    with pytest.raises(InputError, match="is ambiguous"):
        read_labels(table)
    Path("photos/0.png").unlink()
    with pytest.raises(InputError, match="there is no file"):
        read_labels(table)


def test_good_class_cell_is_case_insensitive():
    rows = create_result_rows("ok", "ok", "crack", good_class="ok")
    rows[2].update(good_class="OK", verdict="pass")
    assert read_labels(write_csv(rows)) == {2: "ok"}
