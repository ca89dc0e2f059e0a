"""Distinguishes a failure of the storage, which stops a job, from one unreadable image."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from handful.data.images.sources import open_image_file
from handful.utils.backoff import Backoff
from handful.utils.errors import HandfulError, UnreadableImage

RETRY_DELAYS = (1, 4, 10)

# These describe one path. Any other code, such as EIO or ESTALE, describes the file system.
_PATH_ERROR_CODES = frozenset(
    {
        errno.EACCES,
        errno.EINVAL,
        errno.EISDIR,
        errno.ELOOP,
        errno.ENAMETOOLONG,
        errno.ENOENT,
        errno.ENOTDIR,
        errno.EPERM,
    }
)


class StorageError(HandfulError):
    """A storage failure while reading a file or a listing. The message is `path: cause`."""


def retry_storage_errors[Result](
    operation: Callable[[], Result], delays: Sequence[float]
) -> Result:
    """Call `operation`, and again after each of `delays` while it raises `StorageError`."""
    backoff = Backoff(delays)
    while True:
        try:
            return operation()
        except StorageError:
            if backoff.next_delay is None:
                raise
        backoff.wait()


def raise_if_file_system_failed(error: BaseException | None, name: str) -> None:
    """Raise `StorageError` if `error` concerns the file system rather than the path `name`."""
    if isinstance(error, OSError) and error.errno and error.errno not in _PATH_ERROR_CODES:
        raise StorageError(f"{name}: {error.strerror}") from error


def read_local_file(path: str, name: str, *, was_listed: bool) -> bytes:
    """Return the content of the file at `path`, using `name` for it in error messages.

    Args:
        was_listed: Whether a directory listing contained the file. If that directory is now empty
            or inaccessible, the volume has been unmounted or its credentials have expired.

    Raises:
        UnreadableImage: Only this file is affected.
        StorageError: The file system has failed.
    """
    try:
        with open_image_file(path) as stream:
            return stream.read()
    except UnreadableImage as error:
        cause = error.__cause__
        raise_if_file_system_failed(cause, name)
        if was_listed and isinstance(cause, OSError) and not _has_entries(Path(path).parent):
            raise StorageError(f"{name}: its directory is no longer accessible") from error
        raise UnreadableImage(name + str(error).removeprefix(path)) from error


def _has_entries(directory: Path) -> bool:
    with suppress(OSError), os.scandir(directory) as entries:
        return any(entries)
    return False
