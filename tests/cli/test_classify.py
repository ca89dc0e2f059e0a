"""The commands `classify`, `embed`, `cache` and `demo`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    COLORS,
    build_png_bytes,
    create_color_image,
    read_rows,
    save_image,
    write_classes,
)

from handful.cli import display
from handful.utils import cache

pytestmark = pytest.mark.usefixtures("tiny_encoder")


@pytest.mark.parametrize("method", ["kernel-ridge", "ridge"])
def test_classify_predicts_correct_labels(handful, examples, photos, method):
    result = handful("classify", examples, photos, "--method", method)
    assert result.status == 0
    assert len(result.rows) == 6
    for row in result.rows:
        assert row["label"] == Path(row["path"]).parent.name
        assert 1 / 3 < float(row["confidence"]) <= 1
    assert "uncalibrated" not in result.err


def test_classify_prints_documented_columns(handful, examples, photos):
    header = handful("classify", examples, photos).out.splitlines()[0]
    assert header == "path,label,confidence,unknown,novelty,candidates,model_outcome,checked"


def test_output_option_creates_parent_directory_and_prints_no_rows(
    handful, examples, photos, tmp_path
):
    output = tmp_path / "new" / "labels.csv"
    result = handful("classify", examples, photos, "--output", output)
    assert (result.status, result.out) == (0, "")
    assert len(read_rows(output.read_text("utf-8-sig"))) == 6


def test_feature_cache_does_not_change_predictions(handful, examples, photos):
    uncached = handful("classify", examples, photos, "--no-cache")
    assert uncached.rows
    assert not cache.list_files("features")
    assert handful("classify", examples, photos).out == uncached.out
    assert cache.list_files("features")
    assert handful("classify", examples, photos).out == uncached.out


def test_terminal_table_does_not_interpret_markup_in_labels(handful, examples, photos, monkeypatch):
    monkeypatch.setattr(display, "is_terminal", lambda: True)
    monkeypatch.setenv("COLUMNS", "300")
    (examples / "red").rename(examples / "[bold]red")
    table = handful("classify", examples, photos).out
    assert table.count("[bold]red ") >= 2
    assert table.count("%") == 6


def test_classify_preserves_unicode_and_numeric_class_names(handful, photos, tmp_path):
    colors = dict(zip(["café au lait", "绿色", "007"], COLORS.values(), strict=True))
    result = handful("classify", write_classes(tmp_path / "named", colors), photos)
    assert [row["label"] for row in result.rows[::2]] == ["007", "绿色", "café au lait"]


def test_escaped_formula_cells_round_trip_as_examples(handful, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("examples"), dict(zip(["=1+1", "@sum", "-5"], COLORS.values(), strict=True)))
    names = ["=2+2.png", "+a.png", "plain.png"]
    for name, color in zip(names, COLORS.values(), strict=True):
        save_image(create_color_image(color, 50), Path(name))
    expected = [("./=2+2.png", "'=1+1"), ("./+a.png", "'@sum"), ("plain.png", "-5")]

    assert handful("classify", "examples", *names, "--output", "out.csv").status == 0
    rows = read_rows(Path("out.csv").read_text("utf-8-sig"))
    assert [(row["path"], row["label"]) for row in rows] == expected
    rows = handful("classify", "out.csv", *names, "--all-rows").rows
    assert [(row["path"], row["label"]) for row in rows] == expected


def test_classify_detects_image_format_from_content(handful, examples, tmp_path):
    directory = tmp_path / "misnamed"
    for name in ("a.JPG", "b.jpeg", "c"):
        save_image(create_color_image(COLORS["red"]), directory / name, format="PNG")
    result = handful("classify", examples, directory, directory / "c")
    assert [row["label"] for row in result.rows] == ["red"] * 3


def test_classify_reports_unreadable_images_and_writes_other_rows(
    handful, examples, photos, tmp_path
):
    (photos / "empty.jpg").touch()
    (photos / "truncated.png").write_bytes((photos / "red" / "0.png").read_bytes()[:300])
    (photos / "huge.png").write_bytes(build_png_bytes((15000, 15000), 8, 0))
    output = tmp_path / "labels.csv"
    result = handful("classify", examples, photos, tmp_path / "absent.jpg", "--output", output)
    assert result.status == 1
    assert len(read_rows(output.read_text("utf-8-sig"))) == 6
    assert "empty.jpg: the file is empty" in result.err
    assert "truncated.png: image file is truncated" in result.err
    assert "absent.jpg" in result.err
    assert "huge.png: 15000 x 15000 pixels is outside the limit of 210 megapixels" in result.err


def test_classify_lists_all_unreadable_examples_and_writes_nothing(
    handful, examples, photos, tmp_path
):
    (examples / "red" / "a.jpg").touch()
    (examples / "blue" / "b.jpg").write_text("text")
    output = tmp_path / "labels.csv"
    output.write_text("old")
    result = handful("classify", examples, photos, "--output", output)
    assert result.status == 1
    assert "a.jpg" in result.err
    assert "b.jpg" in result.err
    assert output.read_text() == "old"


def test_classify_reports_duplicate_image_in_two_classes(handful, examples, photos):
    duplicate = save_image(create_color_image(COLORS["red"], 1), examples / "blue" / "copy.bmp")
    message = handful("classify", examples, photos).err
    assert str(duplicate) in message
    assert str(examples / "red" / "1.png") in message


@pytest.mark.parametrize("input_name", ["examples/labels.csv", "photos/red/0.png"])
def test_classify_rejects_output_that_is_an_input(handful, examples, photos, tmp_path, input_name):
    table = examples / "labels.csv"
    table.write_text("path,label\nred/0.png,a\nblue/0.png,b\n")
    output = tmp_path / input_name
    original_content = output.read_bytes()
    assert handful("classify", table, photos, "--output", output).status == 2
    assert output.read_bytes() == original_content


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--method=rigde", "Did you mean 'ridge'"),
        ("--method=ridge:penalty=-1", "penalty must be positive"),
        ("--precision=int4", "auto or float32"),
    ],
)
def test_classify_rejects_invalid_option(handful, examples, photos, option, message):
    result = handful("classify", examples, photos, option)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Requires /dev/full")
def test_classify_reports_full_disk(handful, examples, photos):
    result = handful("classify", examples, photos, "--output", "/dev/full")
    assert result.status == 1
    assert "No space left" in result.err
    assert Path("/dev/full").is_char_device()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Requires named pipes")
def test_classify_skips_named_pipe_without_blocking(handful, examples, photos):
    os.mkfifo(photos / "pipe.jpg")
    assert "pipe.jpg: not a regular file" in handful("classify", examples, photos).err


def test_embed_writes_features_labels_and_paths_without_pickle(handful, examples, tmp_path):
    unlabelled = shutil.copy(examples / "red" / "0.png", examples / "loose.png")
    assert handful("embed", examples, "--output", tmp_path / "features.npz").status == 0
    with np.load(tmp_path / "features.npz", allow_pickle=False) as arrays:
        assert arrays["labels"].tolist() == ["blue"] * 3 + ["green"] * 3 + [""] + ["red"] * 3
        assert arrays["paths"][6] == str(unlabelled)
        assert arrays["features"].shape == (10, 64)
        np.testing.assert_allclose(arrays["features"][6], arrays["features"][7], atol=1e-6)


def test_embed_reports_unreadable_image_and_writes_other_rows(handful, examples, tmp_path):
    (examples / "red" / "empty.png").touch()
    result = handful("embed", examples, "--output", tmp_path / "features.npz")
    assert result.status == 1
    assert "empty.png" in result.err
    with np.load(tmp_path / "features.npz") as arrays:
        assert len(arrays["features"]) == len(arrays["labels"]) == len(arrays["paths"]) == 9


def test_cache_shows_feature_directory(handful, cache_root):
    assert handful("cache").rows[0]["folder"] == str(cache_root / "features")


def test_cache_clear_deletes_everything_except_weights(handful, examples, photos, cache_root):
    handful("classify", examples, photos)
    assert {row["megabytes"] for row in handful("cache", "clear").rows} == {"0.0"}
    assert [path.parent.name for path in cache_root.rglob("*.*")] == ["weights"]


def test_demo_runs_twice_in_one_directory(handful, tmp_path):
    for _ in range(2):
        assert "of 20 right" in handful("demo", tmp_path).err


def test_demo_does_not_overwrite_user_file(handful, tmp_path):
    user_file = tmp_path / "examples" / "one" / "1.png"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user content")
    assert handful("demo", tmp_path).status == 1
    assert user_file.read_text() == "user content"
