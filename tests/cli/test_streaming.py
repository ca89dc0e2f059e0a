"""`predict` processes images in batches, with the same results as `classify`."""

import os
import tracemalloc
from pathlib import Path

import pytest
from helpers import COLORS, create_color_image, read_rows, save_image

from handful.cli.commands import predict
from handful.utils import progress


@pytest.fixture
def model(handful, tiny_encoder, examples, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "IMAGES_PER_BATCH", 2)
    assert handful("fit", examples, "-o", tmp_path / "model").status == 0
    return tmp_path / "model"


@pytest.fixture
def interrupted_third_batch(monkeypatch):
    """A KeyboardInterrupt at the red images of `photos`, after two complete batches."""
    original_predict_images = predict.predict_images

    def predict_or_interrupt(model, paths, *arguments):
        if Path(paths[0]).parent.name == "red":
            raise KeyboardInterrupt
        return original_predict_images(model, paths, *arguments)

    monkeypatch.setattr(predict, "predict_images", predict_or_interrupt)


def test_streamed_rows_and_messages_equal_classify(handful, model, examples, photos, tmp_path):
    save_image(create_color_image((255, 255, 255)), photos / "white" / "Möwe.png")
    (photos / "green" / "broken.png").write_text("no image")
    (photos / "notes.txt").touch()
    save_image(create_color_image((9, 9, 9)), photos / "red" / "0.png.heatmap.png")
    arguments = (photos, examples / "red", photos / "red", "--probabilities", "--cost=red=3")
    output = tmp_path / "labels.csv"
    unbatched = handful("classify", examples, *arguments, "-o", output)
    expected = output.read_bytes()
    output.unlink()

    streamed = handful("predict", model, *arguments, "-o", output)
    assert output.read_bytes() == expected
    assert streamed.status == unbatched.status == 1
    assert sorted(streamed.err.splitlines()) == sorted(unbatched.err.splitlines())
    assert handful("predict", model, *arguments).out == expected.decode("utf-8-sig")


def test_parquet_rows_equal_csv_rows(handful, model, photos, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    handful("predict", model, photos, "-o", tmp_path / "labels.parquet")
    parquet_rows = parquet.read_table(tmp_path / "labels.parquet").to_pylist()
    for row, csv_row in zip(parquet_rows, handful("predict", model, photos).rows, strict=True):
        assert (row["path"], row["candidates"][0]) == (csv_row["path"], csv_row["label"])
        assert f"{row['confidence']:.6f}" == csv_row["confidence"]
        assert row["unknown"] is (csv_row["unknown"] == "true")


@pytest.mark.usefixtures("interrupted_third_batch")
def test_interrupt_preserves_existing_output_file(handful, model, photos, tmp_path):
    output = tmp_path / "labels.csv"
    output.write_text("old")
    assert handful("predict", model, photos, "-o", output).status == 130
    assert output.read_text() == "old"


@pytest.mark.usefixtures("interrupted_third_batch")
def test_stdout_has_batches_completed_before_interrupt(handful, model, photos):
    assert len(handful("predict", model, photos).rows) == 4


def test_progress_counts_images_of_all_batches(handful, model, photos, monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0)
    messages = handful("predict", model, photos).err
    assert "Classifying images: 6 of 6" in messages
    assert "Encoding" not in messages


def test_peak_memory_is_independent_of_image_count(handful, model, tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "IMAGES_PER_BATCH", 50)
    image = save_image(create_color_image(COLORS["red"]), tmp_path / "image.png")
    output = tmp_path / "labels.csv"
    images = tmp_path / "images"
    for index in range(2000):
        subdirectory = images / str(index // 200)
        subdirectory.mkdir(parents=True, exist_ok=True)
        os.link(image, subdirectory / f"{index}.png")

    def measure_peak_bytes(directory):
        tracemalloc.start()
        try:
            handful("predict", model, directory, "-o", output)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    handful("predict", model, image)  # Exclude imports and the loading of the encoder.
    # Retaining only the features of the 1,800 additional images would take 256 bytes each.
    max_bytes = measure_peak_bytes(images / "0") + 1800 * 200
    # Retry once, because Python's table of interned strings may be resized during one run.
    assert measure_peak_bytes(images) < max_bytes or measure_peak_bytes(images) < max_bytes
    assert len(read_rows(output.read_text("utf-8-sig"))) == 2000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["s3://bucket/photos"], "Add --ray local"),
        (["-o", "s3://bucket/labels.csv"], "on this machine"),
        (["--ray", "local", "--report", "report.html"], "neither --report"),
    ],
)
def test_predict_rejects_invalid_remote_options(handful, model, photos, options, message):
    result = handful("predict", model, photos, *options)
    assert result.status == 2
    assert message in result.err


def test_predict_rejects_ray_client_address(handful, model, photos, monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))
    result = handful("predict", model, photos, "--ray", "ray://127.0.0.1:10001")
    assert result.status == 2
    assert "one of the cluster's machines" in result.err
