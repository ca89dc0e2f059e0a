"""Delays between the attempts of an operation that may fail temporarily."""

from collections.abc import Sequence
from time import sleep


class Backoff:
    """A retry budget: one retry for each of `delays`, in seconds."""

    def __init__(self, delays: Sequence[float]) -> None:
        self._delays = delays
        self._retry_count = 0

    @property
    def next_delay(self) -> float | None:
        """The next delay in seconds, or None if the budget is exhausted."""
        return self._delays[self._retry_count] if self._retry_count < len(self._delays) else None

    def wait(self, seconds: float | None = None) -> None:
        """Consume one retry, and sleep for its delay or for `seconds`."""
        sleep(self._delays[self._retry_count] if seconds is None else seconds)
        self._retry_count += 1

    def reset(self) -> None:
        self._retry_count = 0
