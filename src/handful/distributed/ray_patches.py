"""All patches of `ray._private`, for behaviour that Ray has no public setting for.

Check them before raising the upper bound on Ray in pyproject.toml. Each one imports `ray`, which
reads its environment variables on import, so set those first.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

NO_TELEMETRY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make nodes that start in this context listen on 127.0.0.1 and contact no other host."""
    with (
        # Despite its name, this variable also applies on Linux. Without it, Ray replaces 127.0.0.1
        # with the machine's public address.
        mock.patch.dict(
            os.environ, NO_TELEMETRY_ENVIRONMENT, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        ),
        # The same setting, in case `ray` is already imported.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reporting disabled, Ray starts their process, which
        # queries the cloud providers' metadata endpoints.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def disable_monitors() -> Iterator[None]:
    """Start nodes without the autoscaler and the log monitor, each of which is a Python process."""
    with (
        mock.patch("ray._private.node.Node.start_monitor"),
        mock.patch("ray._private.node.Node.start_log_monitor"),
    ):
        yield


@contextmanager
def disable_working_directory_upload() -> Iterator[None]:
    """Prevent Ray from uploading the working directory, images included, under `uv run`.

    An explicit `RAY_ENABLE_UV_RUN_RUNTIME_ENV` takes precedence.
    """
    if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" in os.environ:
        yield
        return
    # Setting the variable would have no effect if `ray` is already imported.
    with mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
        yield
