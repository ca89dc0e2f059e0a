"""`--copy-to`, which copies each image into the directory of its predicted label."""

import errno
import os

import pytest
from helpers import COLORS, create_color_image, save_image

pytestmark = pytest.mark.usefixtures("tiny_encoder")


@pytest.fixture
def model(handful, examples, tmp_path):
    assert handful("fit", examples, "-o", tmp_path / "model").status == 0
    return tmp_path / "model"


@pytest.fixture
def outlier(photos):
    """An image in `photos` that `model` marks as unknown."""
    return save_image(create_color_image((255, 255, 255)), photos / "outlier.png")


def read_image_files(directory):
    """Return the content of each PNG file, by its path relative to `directory`."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*.png")
    }


def test_copy_to_sorts_by_label_and_preserves_sources(handful, examples, photos, tmp_path):
    sources = read_image_files(photos)
    result = handful("classify", examples, photos, "--copy-to", tmp_path / "sorted")
    assert "Copied 6 images" in result.err
    assert read_image_files(tmp_path / "sorted") == sources
    assert read_image_files(photos) == sources


def test_copy_to_resolves_name_collisions_once(handful, examples, photos, tmp_path):
    save_image(create_color_image(COLORS["red"], 7), photos / "other" / "0.png")
    destination = tmp_path / "sorted"
    (destination / "red").mkdir(parents=True)
    (destination / "red" / "0.png").write_text("user content")
    for expected in ("Copied 7 images", "7 already present"):
        assert expected in handful("classify", examples, photos, "--copy-to", destination).err
    copies = read_image_files(destination)
    assert copies.pop("red/0.png") == b"user content"
    assert sorted(copies.values()) == sorted(read_image_files(photos).values())
    red_names = sorted(name for name in copies if name.startswith("red"))
    assert red_names == ["red/0 (2).png", "red/0 (3).png", "red/1.png"]


def test_copy_to_prevents_path_traversal_by_label(handful, examples, photos, tmp_path):
    (examples / "labels.csv").write_text("path,label\nred/0.png,../../out\nblue/0.png,..\n")
    destination = tmp_path / "a" / "b"
    handful("classify", examples / "labels.csv", photos, "--copy-to", destination)
    assert {path.parent.parent for path in (tmp_path / "a").rglob("*.png")} == {destination}
    assert not (tmp_path / "out").exists()


def test_classify_rejects_destination_in_examples(handful, examples, photos):
    original_files = read_image_files(examples)
    assert handful("classify", examples, photos, "--copy-to", examples).status == 2
    assert read_image_files(examples) == original_files


@pytest.mark.parametrize("subdirectory", [".", "red", "sorted"])
def test_predict_rejects_destination_in_examples(handful, model, examples, photos, subdirectory):
    original_files = read_image_files(examples)
    assert handful("predict", model, photos, "--copy-to", examples / subdirectory).status == 2
    assert read_image_files(examples) == original_files


def test_classify_rejects_destination_in_examples_of_label_table(
    handful, examples, photos, tmp_path
):
    table = tmp_path / "labels.csv"
    table.write_text("path,label\nexamples/red/0.png,red\nexamples/blue/0.png,blue\n")
    assert handful("classify", table, photos, "--copy-to", examples).status == 2


def test_predict_skips_copies_inside_input_directory(handful, model, photos):
    for _ in range(3):
        assert len(handful("predict", model, photos, "--copy-to", photos / "sorted").rows) == 6
    assert len(handful("predict", model, photos).rows) == 6


def test_predict_accepts_copy_directory_as_input(handful, model, photos):
    handful("predict", model, photos, "--copy-to", photos / "sorted")
    assert len(handful("predict", model, photos / "sorted").rows) == 6


def test_unknown_image_is_copied_to_unknown_directory(handful, model, photos, outlier):
    handful("predict", model, photos, "--copy-to", photos / "sorted")
    assert read_image_files(photos / "sorted")["_unknown/outlier.png"] == outlier.read_bytes()


def test_copy_moves_when_its_predicted_label_changes(handful, model, photos, outlier):
    destination = photos / "sorted"
    handful("predict", model, photos, "--copy-to", destination)
    (photos / "corrections.csv").write_text("path,label\noutlier.png,white\n")
    assert handful("add", model, photos / "corrections.csv").status == 0
    assert handful("predict", model, photos, "--copy-to", destination).status == 0
    copies = read_image_files(destination)
    assert len(copies) == 7
    assert copies["white/outlier.png"] == outlier.read_bytes()


def test_copies_and_report_are_written_after_broken_pipe(
    handful, model, photos, tmp_path, monkeypatch
):
    reader, writer = os.pipe()
    os.close(reader)
    options = ("--copy-to", tmp_path / "sorted", "--report", tmp_path / "report.html")
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        assert handful("predict", model, photos, *options).status == 0
    assert len(read_image_files(tmp_path / "sorted")) == 6
    assert (tmp_path / "report.html").exists()


def test_rows_are_printed_when_copying_fails(handful, model, photos, tmp_path, monkeypatch):
    def raise_disk_full(source, destination):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("shutil.copyfile", raise_disk_full)
    result = handful("predict", model, photos, "--copy-to", tmp_path / "sorted")
    assert (result.status, len(result.rows)) == (1, 6)
    assert "No space left" in result.err
