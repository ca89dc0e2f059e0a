"""Data-parallel training in several local processes."""

import json
import os
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
import torch
from research_helpers import get_small_overrides

from handful import Run
from handful.research.training.launching import detect_cluster_environment
from handful.research.training.workers import Workers

# The variables of a SLURM batch script, and of a container scheduler's single-process job.
SINGLE_TASK_JOB = {
    "SLURM_NTASKS": "1",
    "SLURM_JOB_NAME": "job",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "WORLD_SIZE": "1",
    "RANK": "0",
    "LOCAL_RANK": "0",
}

# The entry point that pip appends to its Windows launcher.
ZIP_LAUNCHER_MAIN = """
import sys
from handful.cli.main import main
sys.argv[0] = sys.argv[0].removesuffix(".exe")
main()
"""

# Trains each recipe, and asserts that both processes end with the same state.
TORCHRUN_SCRIPT = """
import json, sys
from unittest import mock
import torch
from handful import train_recipe

module = sys.modules[train_recipe.__module__]
module.train = train_spy = mock.Mock(wraps=module.train)
for recipe, data, output, settings in json.loads(sys.argv[1]):
    train_recipe(recipe, data, output, settings, device="cpu")
    model = train_spy.call_args.args[0]
    state = torch.cat([tensor.flatten().float() for tensor in model.state_dict().values()])
    all_states = [torch.empty_like(state) for _ in range(2)]
    torch.distributed.all_gather(all_states, state)
    assert torch.equal(*all_states), recipe
"""


def run_python(*arguments, environment=None):
    """Run Python in a subprocess, assert that it succeeds, and return its standard error."""
    process = subprocess.run(
        [sys.executable, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {}),
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stderr


@pytest.mark.parametrize("launcher", ["module in single-task job", "zip"])
def test_two_processes_match_one_on_second_order_maml(handful, data, tmp_path, launcher):
    overrides = {
        "train.precision": "float32",
        "train.optimiser": "sgd",
        "train.learning_rate": 0.01,
        "train.validate_every": 0,
        "train.tasks": 3,  # Uneven shards, of one task and two tasks.
        "train.steps": 3,
    }
    settings = get_small_overrides("maml-omniglot", overrides)
    arguments = ["train", "maml-omniglot", f"--data={data}", "--device=cpu"]
    arguments += [f"--set={key}={value}" for key, value in settings.items()]
    handful(*arguments, "-o", tmp_path / "serial")
    arguments += ["-o", tmp_path / "parallel", "--devices=2"]
    if launcher == "zip":
        with zipfile.ZipFile(tmp_path / "handful.exe", "w") as archive:
            archive.writestr("__main__.py", ZIP_LAUNCHER_MAIN)
        stderr = run_python(tmp_path / "handful.exe", *arguments)
    else:
        stderr = run_python("-m", "handful", *arguments, environment=SINGLE_TASK_JOB)
    assert stderr.count("Saved the weights") == 1
    expected = Run.open(tmp_path / "serial")
    actual = Run.open(tmp_path / "parallel")
    torch.testing.assert_close(
        dict(actual.load().named_parameters()),
        dict(expected.load().named_parameters()),
        atol=1e-5,
        rtol=1e-4,
    )
    assert actual.read_records()[0]["loss"] == pytest.approx(
        expected.read_records()[0]["loss"], rel=1e-4
    )


@pytest.mark.parametrize(
    "variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE", "WORLD_SIZE"]
)
def test_devices_is_rejected_inside_multi_process_job(train, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "3")
    outcome = train("--devices=2")
    assert outcome.status == 2
    assert variable in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("started_by_srun", [False, True])
def test_slurm_tasks_are_workers_only_under_srun(started_by_srun):
    rank = int(started_by_srun)
    environment = {"SLURM_NTASKS": "2", "SLURM_NODEID": "0"}
    environment |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
    if started_by_srun:
        environment |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    with mock.patch.dict(os.environ, environment):
        assert detect_cluster_environment(2).creates_processes_externally == started_by_srun
        assert Workers("cpu", 2).rank == rank


def test_torchrun_processes_end_with_identical_state(data, tmp_path):
    recipes = [
        "protonet-omniglot",  # One task for two processes.
        "team-cifar-fs",  # Pretraining, and a buffer that is computed from the training set.
        "gcr-cifar-fs",  # Frozen modules and random numbers.
        "tadam-fc100",  # Two updates per step.
        "metagan-omniglot",  # Two parameter groups.
        "reptile-omniglot",  # Inner optimiser state.
        "maml-navigation",  # Generated tasks with sampled rollouts.
    ]
    overrides = {"train.steps": 2, "train.validate_every": 2, "validation.episodes": 2}
    jobs = [
        (name, str(data), str(tmp_path / name), get_small_overrides(name, overrides))
        for name in recipes
    ]
    (tmp_path / "script.py").write_text(TORCHRUN_SCRIPT)
    run_python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        tmp_path / "script.py",
        json.dumps(jobs),
    )
    assert all(Run.open(tmp_path / name).is_finished() for name in recipes)
    assert Run.open(tmp_path / "protonet-omniglot").recipe.train.tasks == 2
