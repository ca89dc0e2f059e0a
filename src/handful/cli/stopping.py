"""Graceful shutdown of training after the current step, at a time limit or on a signal."""

import math
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from handful.utils.errors import SettingError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass
class StopCondition:
    """The condition that the training loop polls.

    Attributes:
        deadline: The `time.monotonic()` value at which training stops.
        signal_number: The last signal received, or None.
        is_training: True once the training loop has polled the condition.
    """

    deadline: float
    signal_number: int | None = None
    is_training: bool = False

    def __call__(self) -> bool:
        """Return whether training should save a checkpoint and stop."""
        self.is_training = True
        return self.signal_number is not None or time.monotonic() >= self.deadline

    def handle_signal(self, signal_number: int, _frame: object) -> None:
        """Defer the first signal during training; exit immediately on any other."""
        should_defer = self.is_training and self.signal_number is None
        self.signal_number = signal_number
        if not should_defer:
            self.exit_if_signalled()

    def exit_if_signalled(self) -> None:
        """Exit with status 128 plus the signal number, if a signal was received."""
        if self.signal_number is not None:
            raise SystemExit(128 + self.signal_number)


@contextmanager
def handle_stop_signals(time_limit: str | None) -> Iterator[StopCondition]:
    """Yield a condition that is met after `time_limit`, such as "20m", or on SIGINT or SIGTERM."""
    duration = _parse_duration(time_limit) if time_limit else math.inf
    condition = StopCondition(time.monotonic() + duration)
    previous_handlers = {
        signal_number: signal.signal(signal_number, condition.handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield condition
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _parse_duration(text: str) -> float:
    """Convert a number with the suffix s, m, h or d to seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text)
    if not match:
        raise SettingError(f"--stop-after takes a duration such as 90s, 20m or 12h; got '{text}'.")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
