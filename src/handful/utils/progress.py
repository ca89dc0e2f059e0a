"""Progress reporting on standard error: a progress bar on a terminal, else periodic lines."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from handful.utils.hardware import is_first_process

DISPLAY_DELAY_SECONDS = 1.0
LINE_INTERVAL_SECONDS = 15.0

_is_tracking: ContextVar[bool] = ContextVar("is_tracking", default=False)
_parent_meter: "ContextVar[ProgressMeter | None]" = ContextVar("parent_meter", default=None)


class ProgressMeter:
    """Counts completed items, and displays the count after `DISPLAY_DELAY_SECONDS`."""

    def __init__(self, description: str, total: int, *, visible: bool) -> None:
        self._description = description
        self._total = total
        self._completed = 0
        self._next_display_time = (
            time.monotonic() + DISPLAY_DELAY_SECONDS if visible else float("inf")
        )
        self._progress_bar: Any = None
        self._subtask_end = 0
        self._parent = _parent_meter.get()

    @contextmanager
    def track_subtask(self, count: int) -> Iterator[None]:
        """Track a subtask of `count` items. Nested meters advance this one by at most `count`."""
        self._subtask_end = self._completed + count
        token = _parent_meter.set(self)
        try:
            yield
        finally:
            _parent_meter.reset(token)
        self.advance(self._subtask_end - self._completed)

    def advance(self, count: int = 1) -> None:
        self._completed += count
        if parent := self._parent:
            parent.advance(min(count, parent._subtask_end - parent._completed))
        if self._progress_bar is not None:
            self._progress_bar.update(count)
        elif time.monotonic() >= self._next_display_time:
            self._display_progress()

    def _display_progress(self) -> None:
        if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
            print(f"{self._description}: {self._completed:,} of {self._total:,}", file=sys.stderr)
            self._next_display_time = time.monotonic() + LINE_INTERVAL_SECONDS
            return
        from tqdm import tqdm  # Imported late: most tasks finish before it is needed.

        bar_format = "{desc} {bar:30} {n:,}/{total:,} {remaining} left"
        self._progress_bar = tqdm(
            desc=self._description,
            total=self._total,
            initial=self._completed,
            leave=False,
            bar_format=bar_format,
        )

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()


def write_line(message: str) -> None:
    """Print `message` to standard error, above any active progress bar."""
    if tqdm_module := sys.modules.get("tqdm"):
        tqdm_module.tqdm.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr)


@contextmanager
def track_progress(description: str, total: int) -> Iterator[ProgressMeter]:
    """Yield a meter for `total` items. A nested meter, such as validation's, is not displayed."""
    is_enabled = os.environ.get("HANDFUL_PROGRESS") != "0" and is_first_process()
    meter = ProgressMeter(description, total, visible=is_enabled and not _is_tracking.get())
    token = _is_tracking.set(True)
    try:
        yield meter
    finally:
        _is_tracking.reset(token)
        meter.close()
