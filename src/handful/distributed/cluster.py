"""Connects to a Ray cluster, or starts a local one that only the current user can access."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from handful.distributed.ray_patches import (
    NO_TELEMETRY_ENVIRONMENT,
    disable_monitors,
    disable_working_directory_upload,
    restrict_to_loopback,
)
from handful.utils.errors import InputError, require
from handful.utils.hardware import get_core_count

LOCAL_ADDRESS = "local"

# More threads in one process would contend for the GIL. Fewer would need more processes, each with
# a copy of the graphs in memory.
_MAX_THREADS_PER_WORKER = 4
# A local cluster stores little more than the graphs. Ray's default is 30% of the machine's memory.
_LOCAL_OBJECT_STORE_BYTES = 2**30
_CONNECT_TIMEOUT_SECONDS = 10


class WorkerLayout(NamedTuple):
    """A partition of the cluster's CPUs into workers of equal size."""

    worker_count: int
    threads_per_worker: int


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to the running cluster at `address`, or start and stop one for `LOCAL_ADDRESS`."""
    require(
        bool(address) and "://" not in address,
        f"`ray` must be 'local', 'auto', or a cluster's HOST:PORT; got '{address}'. Ray Data does "
        "not work through ray://, so run the command on one of the cluster's machines.",
    )
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, NO_TELEMETRY_ENVIRONMENT))
        # Otherwise Ray Core logs warnings to stderr about how Ray Data starts its actors.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        if address == LOCAL_ADDRESS:
            # Any client of a cluster can run code on it, and all local users can reach loopback.
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
            stack.enter_context(restrict_to_loopback())
            stack.enter_context(disable_monitors())  # One node, and no worker logs are shown.
            options.update(
                include_dashboard=False,
                num_cpus=get_core_count(),
                num_gpus=0,
                object_store_memory=_LOCAL_OBJECT_STORE_BYTES,
            )
        stack.enter_context(disable_working_directory_upload())
        import ray  # It reads the environment variables above on import.

        stack.callback(ray.shutdown)
        # pandas dominates the import time of Ray Data, so load it while `ray.init` is blocked.
        stack.enter_context(ThreadPoolExecutor(1)).submit(import_module, "pandas")
        try:
            _check_reachable(address)
            with _suppress_stderr():  # Ray Core prints its log level there.
                ray.init(address, **options)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot use the Ray cluster '{address}': {error}") from error
        yield


def _check_reachable(address: str) -> None:
    """Raise `OSError` if nothing listens at HOST:PORT. Ray would retry silently for minutes."""
    host, _, port = address.rpartition(":")
    if host and port.isdecimal() and int(port) < 2**16:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to the null device, which also silences native code."""
    original_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)


def get_node_cpu_counts() -> list[int]:
    """Return the CPU count of each live node of the connected cluster."""
    import ray

    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]


def compute_worker_layout(cpu_counts: Sequence[int]) -> WorkerLayout:
    """Return the layout with the largest workers that use every CPU of nodes with `cpu_counts`."""
    min_cpu_count = min((count for count in cpu_counts if count), default=0)
    # With at least two workers per node, one computes while another transfers its batch.
    max_thread_count = max(1, min(_MAX_THREADS_PER_WORKER, min_cpu_count // 2))
    thread_count = max(
        candidate
        for candidate in range(1, max_thread_count + 1)
        if all(count % candidate == 0 for count in cpu_counts)
    )
    return WorkerLayout(max(1, sum(cpu_counts) // thread_count), thread_count)
