"""CPU counts, thread limits, GPU detection and allocator settings, without importing torch."""

import ctypes
import os
import platform
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from numbers import Integral
from typing import Any

from handful.utils.errors import require
from handful.utils.openmp import limit_spin_waiting

# The parameter numbers of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Pairs of (trim, mmap) thresholds. glibc cannot report the current values, so the default pair is
# the upper limit of its dynamic adjustment.
_DEFAULT_THRESHOLDS = (2**26, 2**25)
_RAISED_THRESHOLDS = (2**30, 2**30)
_current_thresholds = _DEFAULT_THRESHOLDS

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def get_core_count() -> int:
    """Return the usable core count, within CPU affinity, the cgroup quota and the thread limit."""
    limit = _thread_limit.get() or _read_thread_limit()
    return min(limit, _count_available_cores()) if limit else _count_available_cores()


@cache
def _count_available_cores() -> int:
    import joblib  # Imported late: it takes a tenth of the run time for a single image.

    return int(joblib.cpu_count())


def _read_thread_limit() -> int | None:
    if not (text := os.environ.get("HANDFUL_THREADS")):
        return None
    require(
        text.isdecimal() and int(text) > 0,
        f"HANDFUL_THREADS must be a whole number from 1 up, not '{text}'.",
    )
    return int(text)


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Limit the current context to `count` threads. If it is None, `HANDFUL_THREADS` applies."""
    require(
        count is None or (isinstance(count, Integral) and count > 0),
        f"threads must be a whole number from 1 up, or None for every core; got {count!r}.",
    )
    with ExitStack() as stack:
        if limit := count or _thread_limit.get() or _read_thread_limit():
            stack.callback(_thread_limit.reset, _thread_limit.set(int(limit)))
            stack.enter_context(limit_thread_pools())
        yield


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_chunk_size: int = 16
) -> Iterator[Result]:
    """Yield `function(item)` in order, using one thread per core and a bounded queue of results.

    Each task processes at most `max_chunk_size` items.
    """
    if len(items) == 1 or get_core_count() == 1:
        yield from map(function, items)
        return
    pending: deque[Future[list[Result]]] = deque()
    pool = ThreadPoolExecutor(get_core_count())
    start = 0
    try:
        while start < len(items):
            # Submitting a task costs as much as a small image, so items are chunked. The chunks
            # shrink towards the end, so that all threads finish together.
            chunk_size = min(max_chunk_size, 1 + (len(items) - start) // (8 * get_core_count()))
            pending.append(pool.submit(list, map(function, items[start : start + chunk_size])))
            start += chunk_size
            if len(pending) > 4 * get_core_count():
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def is_first_process() -> bool:
    """Return whether this process has rank 0 under torchrun or Fabric, or is not distributed."""
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def check_device_name(device: str) -> None:
    require(
        re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device) is not None,
        f"Unknown device '{device}'. Choose auto, cpu, cuda, cuda:N or mps.",
    )


@cache
def has_cuda_driver() -> bool:
    """Return whether an NVIDIA driver initializes. This is much faster than importing torch."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) == 0)


@contextmanager
def limit_thread_pools() -> Iterator[None]:
    """Limit the torch and BLAS thread pools to `get_core_count()`, and limit OpenMP spin-waiting.

    By default both start one thread per host core, regardless of a container's CPU quota.
    """
    with ExitStack() as stack:
        if any(
            library.num_threads > get_core_count()
            for library in _get_blas_controller().lib_controllers
        ):
            stack.enter_context(_get_blas_controller().limit(limits=get_core_count()))
        if (torch := sys.modules.get("torch")) and torch.get_num_threads() > get_core_count():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(get_core_count())
        if torch:
            stack.enter_context(limit_spin_waiting(torch))
        yield


@cache
def _get_blas_controller() -> Any:
    import threadpoolctl  # Imported late, for start-up time.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def keep_freed_memory() -> None:
    """Raise glibc's trim and mmap thresholds, so that freed memory is reused without page faults.

    This speeds up a training loop, which otherwise returns memory to the system after each step. It
    lasts until the process exits, and has no effect with another C library or if
    `MALLOC_TRIM_THRESHOLD_` or `MALLOC_MMAP_THRESHOLD_` is set.

    Example:
        >>> import handful
        >>> handful.keep_freed_memory()  # doctest: +SKIP
    """
    _set_malloc_thresholds(_RAISED_THRESHOLDS)


@contextmanager
def keep_freed_memory_temporarily() -> Iterator[None]:
    """Apply `keep_freed_memory`, and restore the thresholds when the outermost block exits."""
    if _current_thresholds == _RAISED_THRESHOLDS:
        yield
        return
    _set_malloc_thresholds(_RAISED_THRESHOLDS)
    try:
        yield
    finally:
        _set_malloc_thresholds(_DEFAULT_THRESHOLDS)


def _set_malloc_thresholds(thresholds: tuple[int, int]) -> None:
    global _current_thresholds
    if os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}:
        return
    if libc := _load_glibc():
        for parameter, value in zip(
            (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD), thresholds, strict=True
        ):
            libc.mallopt(parameter, value)
        _current_thresholds = thresholds


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
