"""Jobs on real Ray clusters, on loopback.

Every job starts several Python processes, so each test here checks several behaviours. Those that
do not depend on Ray belong in test_job.py.
"""

import ipaddress
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import read_rows
from pyarrow import parquet

from handful.distributed import execution
from handful.distributed.checkpoint import JobCheckpoint
from handful.distributed.cluster import (
    compute_worker_layout,
    connect_to_cluster,
    get_node_cpu_counts,
)
from handful.distributed.ray_patches import disable_monitors, restrict_to_loopback

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "guides" / "ray.md"


@pytest.fixture(scope="module")
def cluster_address(tmp_path_factory):
    """The address of a cluster of two one-CPU nodes without weights, graphs or Hub access."""
    cache_directory = tmp_path_factory.mktemp("workers")
    with pytest.MonkeyPatch.context() as patch, restrict_to_loopback(), disable_monitors():
        from ray.cluster_utils import Cluster

        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("HANDFUL_CACHE", str(cache_directory))
        patch.setenv("HF_HOME", str(cache_directory))
        patch.setenv("HF_HUB_OFFLINE", "1")
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False)
            yield cluster.address
        finally:
            cluster.shutdown()
    assert not list(cache_directory.iterdir())


@pytest.fixture
def psutil():
    """The copy of psutil that Ray bundles, which is importable only after `ray`."""
    import ray  # noqa: F401

    import psutil  # isort: skip

    return psutil


def kill_prediction_actors(psutil):
    """Kill the `PredictionStage` actors among this process's descendants, and return their PIDs."""
    process_ids = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "PredictionStage" in " ".join(process.cmdline()):
                process.kill()
                process_ids.append(process.pid)
    return process_ids


def test_local_cluster_uses_only_loopback_and_leaves_no_process(handful, model, psutil):
    arguments = ("predict", str(model), "photos/red")
    driver = psutil.Popen(
        [sys.executable, "-m", "handful", *arguments, "--ray", "local", "-o", "labels.csv"],
        stderr=subprocess.PIPE,
    )
    processes = set()
    hosts = set()
    program_names = set()
    while driver.poll() is None:
        with suppress(psutil.Error):
            for process in [driver, *driver.children(recursive=True)]:
                processes.add(process)
                program_names.update(Path(argument).name for argument in process.cmdline()[:3])
                for connection in process.net_connections():
                    endpoints = filter(None, (connection.laddr, connection.raddr))
                    hosts.update(endpoint.ip.removeprefix("::ffff:") for endpoint in endpoints)
        with suppress(psutil.TimeoutExpired):
            driver.wait(0.3)
    stderr = driver.communicate()[1].decode()
    assert Path("labels.csv").exists(), stderr
    assert read_rows(Path("labels.csv").read_text("utf-8")) == handful(*arguments).rows
    assert {ipaddress.ip_address(host).is_loopback for host in hosts} == {True}
    assert "raylet" in program_names
    assert "dashboard.py" not in program_names
    assert "ray" not in stderr.lower()
    _, remaining_processes = psutil.wait_procs(processes, timeout=10)
    assert {process.status() for process in remaining_processes} <= {psutil.STATUS_ZOMBIE}


def test_job_survives_killed_workers_and_resumes_after_interrupt(
    handful, cluster_address, model, psutil, monkeypatch
):
    recorded_ids = []
    killed_process_ids = []
    record_prediction = JobCheckpoint.record_prediction

    def record_with_faults(checkpoint, image_id, serialized_prediction):
        record_prediction(checkpoint, image_id, serialized_prediction)
        recorded_ids.append(image_id)
        if len(recorded_ids) == 1:
            killed_process_ids.extend(kill_prediction_actors(psutil))
        if len(recorded_ids) == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(JobCheckpoint, "record_prediction", record_with_faults)
    # With one image per task, most tasks are still pending when the workers are killed.
    monkeypatch.setattr(execution, "MAX_TASK_IMAGES_PER_THREAD", 1)
    Path("photos/green/broken.png").unlink()  # Nothing is left to retry, so one Ray job suffices.
    arguments = ("predict", model, "photos", "--probabilities")
    interrupted = handful(*arguments, "--ray", cluster_address, "-o", "labels.csv")
    assert interrupted.status == 130, interrupted.err
    assert killed_process_ids
    assert len(set(recorded_ids)) == 20
    assert "same command" in interrupted.err
    assert not Path("labels.csv").exists()

    resumed = handful(*arguments, "--ray", cluster_address, "-o", "labels.csv")
    assert "Resuming: 20 of the 20" in resumed.err
    handful(*arguments, "-o", "expected.csv")
    assert Path("labels.csv").read_bytes() == Path("expected.csv").read_bytes()


def test_s3_job_with_anomaly_model_matches_single_process_parquet(
    handful, cluster_address, anomaly_model, photos, s3
):
    s3.upload_images(photos)
    addresses = (s3.build_address("photos"), s3.build_address("absent"))
    result = handful(
        "predict", anomaly_model, *addresses, "--ray", cluster_address, "-o", "s3.parquet"
    )
    assert result.status == 1
    assert "s3://album/photos/green/broken.png: damaged" in result.err
    assert "s3://album/absent: no such" in result.err
    assert "s3cr" not in result.err

    handful("predict", anomaly_model, photos, "-o", "expected.parquet")
    rows = parquet.read_table("s3.parquet").to_pylist()
    expected_rows = parquet.read_table("expected.parquet").to_pylist()
    for row, expected in zip(rows, expected_rows, strict=True):
        scores = {name: pytest.approx(expected[name]) for name in ("confidence", "novelty")}
        assert row == expected | scores | {"path": f"s3://album/{expected['path']}"}
    assert {row["verdict"] for row in rows} == {"pass", "reject"}
    assert {row["unknown"] for row in rows if "/blue/" in row["path"]} == {True}


def test_guide_pipeline_matches_single_process_rows(handful, cluster_address, model):
    [source] = re.findall(r"```python\n(.*?)```", GUIDE_PATH.read_text("utf-8"), re.DOTALL)
    with connect_to_cluster(cluster_address):
        exec(source.replace("/shared/", f"{Path.cwd()}/"), {})
    rows = {os.path.relpath(row["path"]): row for row in parquet.read_table("labels").to_pylist()}
    unreadable_row = rows["photos/green/broken.png"]
    assert unreadable_row["label"] is None
    assert "bytes" not in unreadable_row
    assert "broken.png: damaged" in unreadable_row["error"]
    for expected in handful("predict", model, "photos").rows:
        row = rows[expected["path"]]
        assert (row["label"], row["error"]) == (expected["label"], None)
        assert row["novelty"] == pytest.approx(float(expected["novelty"]), abs=1e-6)


def test_connection_does_not_upload_working_directory_under_uv_run(
    cluster_address, tmp_path, monkeypatch
):
    import ray

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)
    monkeypatch.setattr(
        "ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline",
        lambda: ["uv", "run", "handful", "predict"],
    )
    with connect_to_cluster(cluster_address):
        assert "working_dir" not in ray.get_runtime_context().runtime_env
        assert get_node_cpu_counts() == [1, 1]


def test_predict_rejects_unreachable_cluster(handful, model):
    with socket.socket() as unused_socket, restrict_to_loopback():
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        result = handful("predict", model, "photos", "--ray", address, "-o", "labels.csv")
    assert result.status == 1
    assert "Cannot use the Ray cluster" in result.err
    assert not list(Path().glob("labels*"))


@pytest.mark.parametrize(
    ("cpu_counts", "expected_layout"),
    [([1, 1], (2, 1)), ([4], (2, 2)), ([0, 16, 8], (6, 4)), ([6, 8], (7, 2)), ([0], (1, 1))],
)
def test_worker_layout_uses_every_cpu(cpu_counts, expected_layout):
    assert compute_worker_layout(cpu_counts) == expected_layout
