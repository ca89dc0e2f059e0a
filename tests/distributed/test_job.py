"""`predict --ray` with the real stages and checkpoint, on an in-process executor."""

import errno
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from helpers import COLORS, create_color_image, read_rows, save_image

from handful.distributed import job, storage_errors
from handful.distributed.execution import JobConfig, build_input_blocks
from handful.distributed.stages import PredictionStage, TaskResult, read_files
from handful.distributed.worker import put_model
from handful.pipeline.editing import add_examples, rename_class
from handful.serialization.storage import load_model

CLUSTER_ADDRESS = "127.0.0.1:6379"  # The tests never connect to it.
CHECKPOINT_PATH = Path("labels.csv.progress")


class InProcessExecutor:
    """Runs a job's stages on blocks of four images. A `local` job has no read stage.

    Attributes:
        interrupt_after: The number of tasks after which it raises `KeyboardInterrupt`, if any.
        pending_paths: The images that the last job submitted.
    """

    def __init__(self):
        self.interrupt_after = None
        self.pending_paths = []

    def execute_tasks(self, config, stores, images, image_count):
        images = list(images)
        assert len(images) == image_count
        self.pending_paths = [os.fsdecode(image.path) for image in images]
        shared_model = put_model(config.model, use_cache=False)
        stage = PredictionStage(shared_model, config.coverage, config.with_probabilities, stores)
        for index, block in enumerate(build_input_blocks(images, 4)):
            if index == self.interrupt_after:
                raise KeyboardInterrupt
            for batch in [block] if config.address == "local" else read_files(block, stores):
                yield TaskResult.from_json(stage(batch)["result"][0].as_py())


@pytest.fixture(autouse=True)
def executor(fake_object_store, monkeypatch):
    executor = InProcessExecutor()
    monkeypatch.setattr(job, "connect_to_cluster", nullcontext)
    monkeypatch.setattr(job, "execute_tasks", executor.execute_tasks)
    monkeypatch.setattr(storage_errors, "RETRY_DELAYS", (0, 0))
    return executor


@pytest.fixture
def interrupted_command(handful, model, executor):
    """The arguments of a job that was interrupted after 8 of its 21 images."""
    command = ("predict", model, "photos", "--ray", CLUSTER_ADDRESS, "-o", "labels.csv")
    executor.interrupt_after = 2
    assert handful(*command).status == 130
    executor.interrupt_after = None
    return command


def read_output_rows():
    return read_rows(Path("labels.csv").read_text("utf-8"))


def compute_digest(model, coverage=0.9):
    return job.compute_job_digest(JobConfig(model, coverage, False, "local"))


def test_resumed_job_predicts_only_pending_and_modified_images(
    handful, model, executor, interrupted_command
):
    expected_paths = ["photos/blue/0.png", *executor.pending_paths[8:]]
    save_image(create_color_image(COLORS["green"]), Path("photos/blue/0.png"))
    resumed = handful(*interrupted_command)
    assert "Resuming: 7 of the 21" in resumed.err
    assert executor.pending_paths == expected_paths

    expected = handful("predict", model, "photos", "-o", "expected.csv")
    assert Path("labels.csv").read_bytes() == Path("expected.csv").read_bytes()
    assert resumed.status == expected.status == 1
    assert resumed.err.endswith(expected.err.replace("expected.csv", "labels.csv"))
    assert not CHECKPOINT_PATH.exists()


def test_job_restarts_when_options_change(handful, executor, interrupted_command):
    assert "Resuming" not in handful(*interrupted_command, "--probabilities").err
    assert len(executor.pending_paths) == 21


def test_job_rejects_locked_checkpoint(handful, interrupted_command):
    with closing(sqlite3.connect(CHECKPOINT_PATH)) as other_connection:
        other_connection.execute("BEGIN EXCLUSIVE")
        result = handful(*interrupted_command)
    assert re.search("Another job.*another --output", result.err)
    assert CHECKPOINT_PATH.exists()


def test_job_rejects_corrupt_checkpoint(handful, model):
    CHECKPOINT_PATH.write_text("not a database")
    result = handful("predict", model, "photos", "--ray", "local", "-o", "labels.csv")
    assert result.status == 1
    assert "labels.csv.progress is corrupt" in result.err


def test_expired_token_stops_job_and_preserves_checkpoint_and_output(handful, model, photos, s3):
    s3.upload_images(photos)
    Path("labels.csv").write_text("previous results")
    address = s3.build_address("photos")
    command = ("predict", model, address, "--ray", CLUSTER_ADDRESS, "-o", "labels.csv")
    s3.should_fail = lambda method, path: method != "HEAD" and path.endswith("/red/5.png")
    result = handful(*command)
    assert result.status == 1
    assert Path("labels.csv").read_text() == "previous results"
    assert re.search("The storage failed.*red/5.png.*status 400", result.err)
    assert "s3cr" not in result.err

    s3.should_fail = lambda method, path: False
    assert "Resuming: " in handful(*command).err
    assert len(read_output_rows()) == 20


def test_file_url_rows_match_single_process_rows(handful, model):
    directory = Path("photos/red").rename("batch#2 Möwe 100%").absolute()
    (directory / "loop").symlink_to(directory)
    rows = handful("predict", model, f"file://{directory}", "--ray", CLUSTER_ADDRESS).rows
    expected_rows = handful("predict", model, directory).rows
    assert len(rows) == 6
    assert rows == [row | {"path": f"file://{row['path']}"} for row in expected_rows]


def test_worker_recovers_from_transient_file_system_error(handful, model, inject_read_errors):
    inject_read_errors(errno.EIO, 2)
    result = handful("predict", model, "photos/red", "--ray", "local")
    assert result.status == 0
    assert len(result.rows) == 6


def test_worker_reports_persistent_file_system_error_as_storage_error(
    handful, model, inject_read_errors, monkeypatch
):
    command = ("predict", model, "photos/red", "--ray", "local", "-o", "labels.csv")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", Path.open)  # Removes the injected errors on exit.
        inject_read_errors(errno.EIO, 100)
        result = handful(*command)
    assert f"Cannot read photos/red/1.png: {os.strerror(errno.EIO)}" in result.err
    assert not Path("labels.csv").exists()
    assert "Resuming: 3 of the 6" in handful(*command).err


def test_job_digest_is_deterministic(model):
    assert compute_digest(load_model(model)) == compute_digest(load_model(model))


def test_job_digest_depends_on_coverage(model):
    loaded_model = load_model(model)
    assert compute_digest(loaded_model, 0.9) != compute_digest(loaded_model, 0.8)


def test_job_digest_depends_on_false_positive_rate(anomaly_model):
    original = load_model(anomaly_model)
    assert compute_digest(original.with_decision_options(None, 0.2)) != compute_digest(original)


def test_job_digest_depends_on_class_names(model):
    original = load_model(model)
    assert compute_digest(rename_class(original, "red", "rust")) != compute_digest(original)


def test_job_digest_depends_on_negative_examples(model):
    original = load_model(model)
    updated = add_examples(original, [], [], negatives=[create_color_image((0, 0, 0))])
    assert compute_digest(updated) != compute_digest(original)


def test_predict_command_imports_no_distributed_dependency():
    script = "import sys, handful.cli.commands.predict; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"handful.distributed", "ray", "pyarrow", "fsspec"}.isdisjoint(modules)
