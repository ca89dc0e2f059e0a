"""ONNX Runtime sessions. Only this module imports the library, so that its telemetry stays off."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

# Official builds send events and a device identifier to Microsoft unless this variable is set at
# import time. A value that the user has set takes precedence, and the environment is restored.
_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_is_set_by_user = _TELEMETRY_VARIABLE in os.environ
os.environ.setdefault(_TELEMETRY_VARIABLE, "1")
try:
    import onnxruntime
finally:
    if not _is_set_by_user:
        del os.environ[_TELEMETRY_VARIABLE]
if os.environ.get(_TELEMETRY_VARIABLE) != "0":
    onnxruntime.disable_telemetry_events()  # Windows event tracing ignores the variable.

OPSET = 23  # The first opset with the Attention operator.

PROBE_PATH = Path(__file__).with_name("saturation_probe.onnx")
PROBE_SIZE = 16  # Height and width of the probe's input, in pixels.


def open_session(
    graph: Path | bytes, threads: int = 1, *, use_arena: bool = True, may_saturate: bool = True
) -> Any:
    """Open a CPU session that computes int8 products exactly, with the fastest kernel that does.

    Args:
        use_arena: Reuse buffers between calls, which is faster.
        may_saturate: Pass False if the graph has no int8 weight outside [-64, 64]. Its products
            are then exact with every kernel, so neither the probe nor a weight conversion runs.
    """
    use_uint8_weights = may_saturate and detect_int8_saturation()
    return _create_session(graph, threads, use_arena, use_uint8_weights=use_uint8_weights)


@cache
def detect_int8_saturation() -> bool:
    """Return whether ONNX Runtime's uint8 x int8 kernel saturates on this processor.

    Without VNNI, the x86 kernels add pairs of products in 16 bits, which 2 * 255 * 127 exceeds.
    ONNX Runtime's own check, `MlasPlatformU8S8Overflow`, is also true with VNNI, where its uint8 x
    uint8 fallback is needlessly slow. MLAS selects its GEMM kernel once for each process, by
    operand types and not by matrix size, so a small product represents all of them.
    """
    session = _create_session(PROBE_PATH, threads=1, use_arena=False, use_uint8_weights=False)
    pixels = np.full((1, PROBE_SIZE, PROBE_SIZE, 3), 255, np.uint8)
    [row_sums] = session.run(None, {"pixels": pixels})
    # Saturation halves the sums; the tolerance covers the float32 scales.
    return bool(np.abs(row_sums / (255 * 3 * PROBE_SIZE) - 1).max() > 0.01)


def _create_session(
    graph: Path | bytes, threads: int, use_arena: bool, *, use_uint8_weights: bool
) -> Any:
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = use_arena
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle between calls.
    options.add_session_config_entry("session.x64quantprecision", str(int(use_uint8_weights)))
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class ThreadedSession:
    """A session with intra-op parallelism. In a forked child it delegates to `fallback`."""

    def __init__(self, graph: Path | bytes, threads: int, fallback: Any) -> None:
        self.current = open_session(graph, threads)
        self._fallback = fallback
        _threaded_sessions.add(self)

    def run(self, *arguments: Any) -> Any:
        return self.current.run(*arguments)

    def switch_to_fallback(self) -> None:
        """Switch to the fallback and leak the session, whose destructor would join dead threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.current))
        self.current = self._fallback


_threaded_sessions: WeakSet[ThreadedSession] = WeakSet()


def _reset_sessions_after_fork() -> None:
    for session in _threaded_sessions:
        session.switch_to_fallback()
    _threaded_sessions.clear()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_reset_sessions_after_fork)
