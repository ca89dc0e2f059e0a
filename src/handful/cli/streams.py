"""Standard streams that report a short write, and that tolerate a broken pipe."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from handful.utils.errors import InputError

_BROKEN_PIPE_ERRORS = {errno.EPIPE, errno.EINVAL} if os.name == "nt" else {errno.EPIPE}


class _FailOnceWriter(io.FileIO):
    """Discards all data after a failed write, so that the failure is reported only once."""

    def __init__(self, descriptor: int, *, raises_errors: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._raises_errors = raises_errors
        self._has_failed = False

    def write(self, content: Any, /) -> int:
        if not self._has_failed:
            try:
                return super().write(content)
            except OSError as error:
                self._has_failed = True
                # A reader such as `head` has closed the pipe, and the remaining work should
                # continue.
                if self._raises_errors and error.errno not in _BROKEN_PIPE_ERRORS:
                    raise InputError(f"Cannot write standard output: {error.strerror}.") from error
        return len(content)


def _wrap_stream(stream: TextIO, *, raises_errors: bool) -> TextIO:
    buffer = getattr(stream, "buffer", None)
    if not isinstance(getattr(buffer, "raw", buffer), io.FileIO) or stream.isatty():
        return stream
    stream.flush()
    # With PYTHONUNBUFFERED, Python drops the rest of a write that the disk accepts only in part.
    # A buffer retries the remainder, and so gets the error.
    writer = io.BufferedWriter(_FailOnceWriter(stream.fileno(), raises_errors=raises_errors))
    return io.TextIOWrapper(writer, stream.encoding, stream.errors, line_buffering=True)


@contextmanager
def guard_stdout() -> Iterator[None]:
    with redirect_stdout(_wrap_stream(sys.stdout, raises_errors=True)) as stream:
        try:
            yield
        finally:
            if stream is not None:
                stream.flush()


def guard_stderr() -> AbstractContextManager[object]:
    return redirect_stderr(_wrap_stream(sys.stderr, raises_errors=False))
