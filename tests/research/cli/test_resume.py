"""Stopping and resuming a run, and sharing its pretraining phase."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from research_helpers import get_small_overrides

from handful import Run, train_recipe
from handful.research.experiments import checkpoints
from handful.research.training import loop

SHORT_RUN = {"train.steps": 4, "train.validate_every": 2, "validation.episodes": 2}


class SimulatedCrash(BaseException):
    pass


def read_untimed_records(run_directory):
    return [record | {"seconds": 0} for record in Run.open(run_directory).read_records()]


def assert_runs_equal(expected_directory, actual_directory):
    for name in ("best.safetensors", "last.safetensors"):
        expected = safetensors.torch.load((expected_directory / name).read_bytes())
        actual = safetensors.torch.load((actual_directory / name).read_bytes())
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert read_untimed_records(actual_directory) == read_untimed_records(expected_directory)


@pytest.fixture
def stopped_run(train, tmp_path):
    """The directory of a run that stopped after its first step."""
    assert train("--stop-after", "0s").status == 0
    return tmp_path / "run"


@pytest.fixture
def train_team(train):
    """A function that trains TEAM for two steps, after three steps of pretraining."""

    def run_training(*options, output, overrides=None):
        settings = {"pretrain.steps": 3, "train.steps": 2, "train.validate_every": 0}
        settings |= overrides or {}
        return train(*options, recipe="team-cifar-fs", output=output, changes=settings)

    return run_training


@pytest.fixture
def source_run(train_team, tmp_path):
    """The directory of a run whose pretraining can be shared."""
    assert train_team(output="source").status == 0
    return tmp_path / "source"


@pytest.mark.parametrize(
    "recipe",
    [
        "team-cifar-fs",  # Pretraining, and a buffer that is computed from the training set.
        "gcr-cifar-fs",  # Frozen modules and random numbers.
        "tadam-fc100",  # Two updates per step.
        "reptile-omniglot",  # Inner optimiser state.
        "mann-omniglot-full",  # A recurrent learner with external memory.
        "metagan-omniglot",  # Two parameter groups.
        "maml-sinusoid",  # Generated tasks.
    ],
)
def test_repeatedly_resumed_run_equals_uninterrupted_run(recipe, data, tmp_path):
    settings = get_small_overrides(recipe, SHORT_RUN)
    if recipe == "team-cifar-fs":
        settings["pretrain.steps"] = 2  # The first stop is then inside the pretraining phase.
    train_recipe(recipe, data, tmp_path / "expected", settings, device="cpu")
    stop = itertools.cycle([True, False]).__next__
    stop_count = 0
    for _ in range(9):
        _, history = train_recipe(
            recipe, data, tmp_path / "resumed", settings, device="cpu", resume=True, stop=stop
        )
        if history.finished:
            break
        stop_count += 1
    assert stop_count >= 2
    assert_runs_equal(tmp_path / "expected", tmp_path / "resumed")


def test_run_resumes_exactly_after_crash_before_any_write(data, tmp_path, monkeypatch):
    overrides = {"train.steps": 2, "train.validate_every": 1, "validation.episodes": 2}
    overrides |= {"pretrain.steps": 1, "pretrain.batch": 8, "data.size": 16}
    settings = get_small_overrides("team-cifar-fs", overrides)
    write_bytes = checkpoints.write_bytes

    def train_until_crash(output_directory, max_writes=None):
        """Return the number of writes. All writes after `max_writes` fail, also during cleanup."""
        write_count = 0

        def write_or_crash(*arguments):
            nonlocal write_count
            if write_count == max_writes:
                raise SimulatedCrash
            write_bytes(*arguments)
            write_count += 1

        monkeypatch.setattr(checkpoints, "write_bytes", write_or_crash)
        train_recipe("team-cifar-fs", data, output_directory, settings, device="cpu", resume=True)
        return write_count

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    total_writes = train_until_crash(tmp_path / "expected")
    assert total_writes > 0
    for max_writes in range(total_writes):
        output_directory = tmp_path / f"crash-{max_writes}"
        with pytest.raises(SimulatedCrash):
            train_until_crash(output_directory, max_writes)
        train_until_crash(output_directory)
        assert_runs_equal(tmp_path / "expected", output_directory)


@pytest.mark.parametrize(("signal_name", "exit_status"), [("SIGKILL", -9), ("SIGTERM", 143)])
def test_run_resumes_exactly_after_signal(handful, data, tmp_path, signal_name, exit_status):
    overrides = SHORT_RUN | {"train.steps": 60, "train.validate_every": 5}
    settings = get_small_overrides("protonet-folder", overrides | {"train.precision": "float32"})
    arguments = ["train", "protonet-folder", f"--data={data}", "--device=cpu"]
    arguments += [f"--set={key}={value}" for key, value in settings.items()]
    with subprocess.Popen(
        [sys.executable, "-m", "handful", *arguments, "-o", tmp_path / "resumed"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    ) as process:
        next(line for line in process.stderr if "Step 5" in line)
        process.send_signal(getattr(signal, signal_name))
        process.communicate()
    assert process.returncode == exit_status
    assert not Run.open(tmp_path / "resumed").is_finished()
    assert handful(*arguments, "-o", tmp_path / "resumed", "--resume").status == 0
    handful(*arguments, "-o", tmp_path / "expected")
    assert_runs_equal(tmp_path / "expected", tmp_path / "resumed")


def test_time_limit_stops_with_usable_weights(train, handful, tmp_path):
    outcome = train("--stop-after", "0s")
    assert outcome.status == 0
    assert "Stopped after step 1" in outcome.err
    assert handful("evaluate", tmp_path / "run", "--queries=3", "--episodes=2").status == 0


def test_time_limit_rejects_invalid_duration(train):
    assert train("--stop-after", "soon").status == 2


def test_resume_reuses_stored_overrides_and_data(handful, stopped_run):
    outcome = handful("train", "protonet-folder", "-o", stopped_run, "--resume", "--device=cpu")
    assert outcome.status == 0
    assert "of 8" in outcome.err


def test_resume_leaves_finished_run_unchanged(train, handful, tmp_path):
    train(changes=SHORT_RUN)
    run_directory = tmp_path / "run"
    expected = read_untimed_records(run_directory)
    assert handful("train", run_directory, "-o", run_directory, "--resume").status == 0
    assert read_untimed_records(run_directory) == expected


def test_resume_rejects_changed_setting(train, stopped_run):
    outcome = train("--resume", changes={"train.learning_rate": 0.5})
    assert outcome.status == 2
    assert "train.learning_rate = 0.5" in outcome.err


def test_resume_rejects_changed_data(train, stopped_run, data, tmp_path):
    changed_data = shutil.copytree(data, tmp_path / "changed")
    (changed_data / "class 0" / "0.png").unlink()
    assert "gained or lost files" in train("--resume", data=changed_data).err


def test_resume_rejects_truncated_checkpoint(train, stopped_run):
    (stopped_run / "checkpoint.safetensors").write_bytes(b"truncated")
    assert "cannot be resumed" in train("--resume").err


def test_resume_without_checkpoint_preserves_weights(train, stopped_run):
    (stopped_run / "checkpoint.safetensors").unlink()
    assert "pass --overwrite instead of --resume" in train("--resume").err
    assert (stopped_run / "best.safetensors").exists()


def test_shared_pretraining_equals_separate_pretraining(train_team, source_run, tmp_path):
    ablation = {"method.bisim": False}
    assert train_team(output="expected", overrides=ablation).status == 0
    outcome = train_team("--share-pretraining", source_run, output="shared", overrides=ablation)
    assert outcome.status == 0
    assert_runs_equal(tmp_path / "expected", tmp_path / "shared")
    # Equal timings show that the record was copied, and pretraining was not repeated.
    assert Run.open(tmp_path / "shared").read_records()[0] == Run.open(source_run).read_records()[0]


@pytest.mark.parametrize(("key", "value"), [("seed", 1), ("data.shift", 0), ("pretrain.steps", 4)])
def test_shared_pretraining_rejects_different_setting(train_team, source_run, tmp_path, key, value):
    outcome = train_team("--share-pretraining", source_run, output="run", overrides={key: value})
    assert outcome.status == 2
    assert f"its {key} is" in outcome.err
    assert not (tmp_path / "run").exists()


def test_shared_pretraining_rejects_truncated_weights(train_team, source_run, tmp_path):
    (source_run / "pretrained.safetensors").write_bytes(b"truncated")
    assert "is damaged" in train_team("--share-pretraining", source_run, output="run").err
    assert not (tmp_path / "run").exists()
