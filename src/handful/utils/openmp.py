"""A workaround that stops torch's OpenMP threads from spin-waiting under CPU contention.

After each parallel region, GNU OpenMP threads spin for several milliseconds before they sleep. That
is fastest on an idle machine. Under contention, a spinning thread occupies the core that another
thread of its team needs, and training takes ten to twenty times as long as on one thread.

The spin count cannot be set once torch is loaded, and using fewer threads would change a run's
weights. But GNU OpenMP spins only briefly while it has more threads than there are cores (see
GOMP_SPINCOUNT in its manual). So during contention, this module creates an extra, idle thread team.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_POLL_INTERVAL_SECONDS = 0.1
# A thread that shares a core is preempted every few milliseconds; otherwise a few times a second.
_MAX_IDLE_PREEMPTIONS_PER_SECOND = 60
_IDLE_TIMEOUT_SECONDS = 5.0
_OMP_PAUSE_SOFT = 1


@contextmanager
def limit_spin_waiting(torch: ModuleType) -> Iterator[None]:
    """Shorten OpenMP's spin-waiting whenever the CPU is contended. Results do not change."""
    if sys.platform != "linux" or torch.get_num_threads() == 1:
        yield
        return
    stop_event = threading.Event()
    unused_core_count = max(len(os.sched_getaffinity(0)) - torch.get_num_threads(), 0)
    # A library handle also resolves the symbols of the library's dependencies.
    openmp = ctypes.CDLL(torch._C.__file__)
    if hasattr(openmp, "omp_pause_resource_all"):
        arguments = (openmp, unused_core_count + 2, stop_event)
        threading.Thread(target=_monitor_contention, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _monitor_contention(openmp: ctypes.CDLL, team_size: int, stop_event: threading.Event) -> None:
    """Maintain an idle team during contention. The team ends with this thread at the latest."""
    last_contention_time: float | None = None
    previous_count = _count_preemptions()
    previous_time = time.monotonic()
    while not stop_event.wait(_POLL_INTERVAL_SECONDS):
        count = _count_preemptions()
        now = time.monotonic()
        if count - previous_count > _MAX_IDLE_PREEMPTIONS_PER_SECOND * (now - previous_time):
            if last_contention_time is None:  # Each thread calls free(NULL), which is a no-op.
                openmp.GOMP_parallel(openmp.free, None, team_size, 0)
            last_contention_time = now
        elif last_contention_time and now - last_contention_time > _IDLE_TIMEOUT_SECONDS:
            openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)  # Ends only this thread's team.
            last_contention_time = None
        previous_count = count
        previous_time = now


def _count_preemptions() -> int:
    import resource  # Not available on Windows.

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
