"""The outputs of `classify` and `predict`: result files, verdicts and heat maps."""

import codecs
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import create_color_image, save_image

from handful.cli import display, prediction_outputs
from handful.cli.prediction_tables import write_predictions
from handful.core.predictions import Prediction
from handful.data.examples import read_examples
from handful.data.images.depth import DepthScale
from handful.outputs.heatmaps import write_heatmaps
from handful.outputs.results import ResultBatch
from handful.serialization.storage import load_model

pytestmark = pytest.mark.usefixtures("tiny_encoder")


@pytest.fixture(autouse=True)
def working_directory(examples, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mark_first_row_checked(path):
    header, first_row, *other_rows = Path(path).read_bytes().splitlines()
    Path(path).write_bytes(b"\n".join([header, first_row + b"x", *other_rows]))


def write_blank_heatmap(image_path):
    """Create the image if necessary, write its heat map to "maps", and return any errors."""
    if not Path(image_path).exists():
        save_image(create_color_image((90, 90, 90)), Path(image_path))
    return write_heatmaps(Path("maps"), [image_path], [np.zeros((2, 2))], DepthScale())


def test_result_file_equals_stdout_with_byte_order_mark(handful):
    Path("examples/red").rename("examples/Möwe")
    handful("classify", "examples", "photos", "-o", "labels.csv")
    stdout = handful("classify", "examples", "photos").out
    assert Path("labels.csv").read_bytes() == codecs.BOM_UTF8 + stdout.encode()


@pytest.mark.parametrize("command", [("classify", "examples"), ("predict", "model")])
def test_edited_result_file_is_backed_up_before_replacement(handful, command):
    handful("fit", "examples", "-o", "model")
    handful(*command, "photos", "-o", "labels.csv")
    mark_first_row_checked("labels.csv")
    edited_content = Path("labels.csv").read_bytes()
    assert "labels.edited.csv" in handful(*command, "photos", "-o", "labels.csv").err
    assert Path("labels.edited.csv").read_bytes() == edited_content


def test_unsupported_output_suffix_is_rejected_before_reading_examples(handful):
    result = handful("classify", "absent", "photos", "-o", "labels.xlsx")
    assert result.status == 2
    assert "not an output format" in result.err


def test_result_file_is_written_when_report_fails(handful, monkeypatch):
    monkeypatch.setattr(prediction_outputs, "render_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        handful("classify", "examples", "photos", "-o", "labels.csv", "--report", "report.html")
    assert len(Path("labels.csv").read_bytes().splitlines()) == 7


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems require Unicode file names")
def test_non_utf8_file_name_round_trips_from_predict_to_add(handful):
    path = Path(os.fsdecode(b"new/caf\xe9.png"))
    save_image(create_color_image((200, 30, 30), seed=99), path)
    handful("fit", "examples", "-o", "model")
    assert handful("predict", "model", "new", "-o", "labels.csv").status == 0
    mark_first_row_checked("labels.csv")
    assert handful("add", "model", "labels.csv").status == 0
    assert any(map(path.samefile, load_model(Path("model")).examples.paths))


def test_terminal_table_omits_good_class_label_for_rejected_image(monkeypatch, capsys):
    monkeypatch.setattr(display, "is_terminal", lambda: True)
    prediction = Prediction("a.png", "flawless", None, True, 2.0, ["flawless"], "reject")
    write_predictions([ResultBatch([prediction])], None, ["flawless"], "flawless")
    table = capsys.readouterr().out
    assert "reject" in table
    assert "flawless" not in table


@pytest.mark.parametrize("directory", ["examples", "examples/maps", "examples/red/maps"])
@pytest.mark.parametrize("option", ["--heatmaps", "--copy-to"])
def test_predict_rejects_output_directory_in_examples(handful, option, directory):
    shutil.copytree("photos/blue", "examples/_unknown")
    handful("fit", "examples", "-o", "model")
    result = handful("predict", "model", "photos", option, directory)
    assert result.status == 2
    assert result.err.startswith(f"Error: {option} ")
    assert "would mix with your examples" in result.err


def test_heatmaps_of_images_with_same_name_do_not_collide():
    for image_path in ["day1/0001.png", "day2/0001.png"] * 2:
        write_blank_heatmap(image_path)
    names = {path.name for path in Path("maps").iterdir()}
    assert names == {"0001.png.heatmap.png", "0001.png.day2.heatmap.png"}


def test_heatmaps_support_maximum_file_name_length():
    for last_character in "ab":
        assert write_blank_heatmap(f"{'é' * 125}{last_character}.png") == []
    assert len(list(Path("maps").glob("*.heatmap.png"))) == 2


def test_read_examples_ignores_heatmap_directory():
    write_blank_heatmap("day1/0001.png")
    Path("maps").rename("examples/maps")
    assert read_examples(Path("examples")).classes == ["blue", "green", "red"]
