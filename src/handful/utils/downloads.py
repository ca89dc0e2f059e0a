"""HTTP downloads with retries, resumption and progress, for weights and data sets."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import httpx2
from filelock import FileLock
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from handful.utils.backoff import Backoff
from handful.utils.progress import track_progress

logger = logging.getLogger(__name__)

MEGABYTE = 10**6
RETRY_DELAYS = (1, 4, 10)
_MAX_DELAY = 301  # The Hub's rate limit windows last five minutes.


class IncompleteDownloadError(Exception):
    """The server was reachable, but the connection failed before the download was complete."""


class ChecksumError(Exception):
    """The downloaded file failed verification, and has been deleted."""


class RetryPolicy:
    """Decides whether a failed request is repeated, and waits before it is.

    Attributes:
        is_reachable: The server has responded. Until then a connection error is final, so that a
            machine without a network fails immediately.
    """

    def __init__(self) -> None:
        self.is_reachable = False
        self._backoff = Backoff(RETRY_DELAYS)

    def record_progress(self) -> None:
        self._backoff.reset()

    def wait_or_raise(self, error: Exception) -> None:
        delay = self._backoff.next_delay
        if (response := find_response(error)) is not None:
            self.is_reachable = True
            if delay is None or not _is_retryable_status(response.status_code):
                raise error
            delay = min(max(delay, _get_requested_delay(response)), _MAX_DELAY)
            cause = f"the server responded with status {response.status_code}"
        elif self.is_reachable and _is_connection_error(error):
            if delay is None:
                raise IncompleteDownloadError from error
            cause = "the connection was interrupted"
        else:
            raise error
        logger.info("Retrying in %d s, because %s.", delay, cause)
        self._backoff.wait(delay)


class RemoteFile:
    """A file on an HTTP server.

    Attributes:
        size: The size in bytes, or None until a response has reported it.
    """

    def __init__(
        self, client: httpx2.Client, url: str, headers: Mapping[str, str], timeout: float
    ) -> None:
        self._client = client
        self._url = url
        self._headers = {**headers, "Accept-Encoding": "identity"}
        self._timeout = timeout
        self._retry_policy = RetryPolicy()
        self.size: int | None = None

    def read_range(self, start: int, stop: int | None = None) -> Iterator[bytes]:
        """Yield the bytes from `start` to `stop`, resuming after each retryable failure."""
        while stop is None or start < stop:
            try:
                for chunk in self._request_range(start, stop):
                    self._retry_policy.record_progress()
                    start += len(chunk)
                    yield chunk
                return
            except Exception as error:
                self._retry_policy.wait_or_raise(error)

    def _request_range(self, start: int, stop: int | None) -> Iterator[bytes]:
        headers = self._headers | {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}
        with self._client.stream(
            "GET", self._url, headers=headers, timeout=self._timeout
        ) as response:
            self._retry_policy.is_reachable = True
            if stop is None and response.status_code == HTTPStatus.RANGE_NOT_SATISFIABLE:
                return  # `start` is already the end of the file.
            response.raise_for_status()
            # A server may ignore the range, and send the file from its beginning.
            offset = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            if stop is None and (length := response.headers.get("Content-Length", "")).isdecimal():
                self.size = offset + int(length)
            for chunk in response.iter_bytes():
                end = None if stop is None else stop - offset
                if selected := chunk[max(start - offset, 0) : end]:
                    yield selected
                offset += len(chunk)
                if stop is not None and offset >= stop:
                    return
        if stop is not None:
            raise httpx2.ReadError(f"The response ended at byte {offset} of {stop}.")


def download_file(
    path: Path, append_remainder: Callable[[BinaryIO], None], is_valid: Callable[[Path], bool]
) -> None:
    """Create `path` once it is complete and valid, continuing any earlier partial download.

    Args:
        append_remainder: Writes the bytes that follow the current position of its stream.

    Raises:
        ChecksumError: `is_valid` rejected the completed download.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".part")
    with FileLock(path.with_suffix(".lock")):
        if path.is_file() and is_valid(path):  # Another process may have downloaded it.
            return
        try:
            with partial_path.open("ab") as stream:
                append_remainder(stream)
        finally:
            if partial_path.is_file() and not partial_path.stat().st_size:
                partial_path.unlink()
        if not (partial_path.is_file() and is_valid(partial_path)):
            partial_path.unlink(missing_ok=True)
            raise ChecksumError
        partial_path.replace(path)


def write_with_progress(stream: BinaryIO, chunks: Iterable[bytes], total_bytes: int | None) -> None:
    """Append `chunks` to `stream`. `total_bytes` includes what the stream already holds."""
    if total_bytes is None:
        stream.writelines(chunks)
        return
    with track_progress("Megabytes downloaded", round(total_bytes / MEGABYTE)) as meter:
        reported_megabytes = 0
        for chunk in chunks:
            stream.write(chunk)
            megabytes = round(stream.tell() / MEGABYTE)
            meter.advance(megabytes - reported_megabytes)
            reported_megabytes = megabytes


def find_response(error: BaseException) -> httpx2.Response | None:
    """Return the error response, which the Hub's library may have wrapped in other errors."""
    responses = (getattr(cause, "response", None) for cause in iter_causes(error))
    return next((response for response in responses if response is not None), None)


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_connection_error(error: BaseException) -> bool:
    return any(isinstance(cause, httpx2.TransportError) for cause in iter_causes(error))


def _is_retryable_status(status: int) -> bool:
    is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _get_requested_delay(response: httpx2.Response) -> int:
    """Return the seconds that `RateLimit` or `Retry-After` asks for, or 0."""
    # The Hub sends RateLimit with every response; it matters only when no request remains.
    rate_limit = parse_ratelimit_headers(response.headers)
    if rate_limit is not None and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds + 1  # The header is rounded to whole seconds.
    retry_after = response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0
