"""Lists and reads images in directories and at addresses such as s3://bucket/photos."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self
from urllib.parse import quote
from urllib.request import url2pathname

from pyarrow import fs

from handful.data.discovery import ImageScan, is_url, is_visible
from handful.data.images.sources import check_byte_count, wrap_image_errors
from handful.distributed import storage_errors
from handful.distributed.addresses import StorageAddress
from handful.distributed.storage_errors import (
    StorageError,
    raise_if_file_system_failed,
    read_local_file,
    retry_storage_errors,
)
from handful.encoders.file_signatures import get_file_state
from handful.pipeline.prediction import batch_images_lazily
from handful.utils.errors import InputError, UnreadableImage

MAX_CONCURRENT_REQUESTS = 16
_PATHS_PER_STAT_TASK = 256
_ARROW_SCHEMES = ("s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss")


class ListedImage(NamedTuple):
    """An image's name in the results, and a version string that changes with its content."""

    path: str
    version: str


class ImageStore(Protocol):
    """A source of images. Its methods retry a storage failure, and then raise `StorageError`."""

    @property
    def name(self) -> str: ...

    @property
    def is_driver_only(self) -> bool:
        """Whether only the driver's node can read the store."""

    def list_images(self, scan: ImageScan) -> Iterator[ListedImage]:
        """Yield the images in order, and record skipped files and missing paths in `scan`."""

    def read_image(self, path: str) -> bytes:
        """Return the content of a listed `path`. Raise `UnreadableImage` if only it is affected."""


def open_stores(locations: Sequence[str]) -> list[ImageStore]:
    """Return a store for each path or URL in `locations`."""
    return [_open_store(location, storage_errors.RETRY_DELAYS) for location in locations]


def _open_store(location: str, retry_delays: Sequence[float]) -> ImageStore:
    if not is_url(location):
        return LocalStore(str(Path(location)), Path(location), Path.cwd(), retry_delays)
    address = StorageAddress.from_string(location)
    if address.scheme not in ("file", "local"):
        return RemoteStore.from_url(location, retry_delays)
    if address.host not in ("", "localhost"):
        raise InputError(
            f"Cannot open {address.public_name}: expected an absolute path, as in "
            "file:///mnt/photos."
        )
    paths = [
        Path(url2pathname(quote(os.fsencode(path)))) for path in address.list_path_candidates()
    ]
    root = next(filter(os.path.lexists, paths), paths[0])
    return LocalStore(address.public_name, root, Path.cwd(), retry_delays, is_driver_only=False)


@dataclass(frozen=True)
class LocalStore:
    """A file or directory, which is scanned exactly as without Ray.

    Attributes:
        name: Replaces `root` in the results.
        root: Absolute, or relative to `working_directory`.
    """

    name: str
    root: Path
    working_directory: Path
    retry_delays: Sequence[float]
    is_driver_only: bool = True

    def list_images(self, scan: ImageScan) -> Iterator[ListedImage]:
        with suppress(OSError):  # `scan` reports a path that does not exist.
            self._call_file_system(os.stat, str(self.root))
        list_directory = scan.list_directory
        scan.list_directory = partial(self._call_file_system, list_directory)
        try:
            with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
                all_paths = scan.iter_image_paths([self.root])
                window_size = _PATHS_PER_STAT_TASK * MAX_CONCURRENT_REQUESTS
                for paths in batch_images_lazily(all_paths, window_size):
                    path_batches = batch_images_lazily(paths, _PATHS_PER_STAT_TASK)
                    for images in pool.map(self._stat_images, path_batches):
                        yield from images
        finally:
            scan.list_directory = list_directory

    def read_image(self, path: str) -> bytes:
        local_path = str(self.working_directory / f"{self.root}{path.removeprefix(self.name)}")
        read_once = partial(read_local_file, local_path, path, was_listed=True)
        return retry_storage_errors(read_once, self.retry_delays)

    def _call_file_system[Result](self, operation: Callable[[str], Result], path: str) -> Result:
        def try_operation() -> Result:
            try:
                return operation(path)
            except OSError as error:
                raise_if_file_system_failed(error, path)
                raise

        return retry_storage_errors(try_operation, self.retry_delays)

    def _stat_images(self, paths: list[str]) -> list[ListedImage]:
        images = []
        for path in paths:
            version = ""
            with suppress(OSError):  # Reading the file reports the cause.
                version = repr(get_file_state(os.stat(path)))  # noqa: PTH116
            images.append(ListedImage(self.name + path.removeprefix(str(self.root)), version))
        return images


@dataclass(frozen=True)
class RemoteStore:
    """A file or directory in one of Arrow's or fsspec's file systems.

    A denied request is a `StorageError`: an object store reports an expired token in the same way
    as a forbidden file.

    Attributes:
        root: The address's path in `file_system`.
    """

    address: StorageAddress
    file_system: Any = field(repr=False)
    root: str = field(repr=False)
    retry_delays: Sequence[float]
    is_driver_only: bool = False

    @classmethod
    def from_url(cls, location: str, retry_delays: Sequence[float]) -> Self:
        """Open the literal path of `location`, unless only its percent-decoded form exists."""
        address = StorageAddress.from_string(location)
        try:
            stores = [
                cls(address, file_system, root.rstrip("/"), retry_delays)
                for file_system, root in _open_file_systems(location, address)
            ]
        except Exception as error:  # Each fsspec implementation raises different types.
            cause = address.redact_secrets(str(error))
            raise InputError(f"Cannot open {address.public_name}: {cause}") from None
        if len(stores) == 1:
            return stores[0]
        return next((store for store in stores if store._has_entry(store.root)), stores[0])

    @property
    def name(self) -> str:
        return self.address.public_name

    def list_images(self, scan: ImageScan) -> Iterator[ListedImage]:
        entry = self._send_request(self.name, partial(self.file_system.get_file_info, self.root))
        if entry.type == fs.FileType.NotFound:
            scan.errors.append(f"{self.name}: no such file or directory")
        elif entry.type == fs.FileType.Directory:
            yield from self._list_directory(self.root, scan)
        else:
            yield self._to_listed_image(entry)

    def read_image(self, path: str) -> bytes:
        remote_path = self.root + path.removeprefix(self.name)

        def read_object() -> bytes | None:
            try:
                with self.file_system.open_input_file(remote_path) as file:
                    size = file.size()
                    with wrap_image_errors(path):
                        check_byte_count(size)
                    content = file.read()
            except FileNotFoundError:
                return None
            if len(content) < size:
                raise OSError(f"received {len(content):,} of {size:,} bytes")
            return content

        if (content := self._send_request(path, read_object)) is not None:
            return content
        if not self._has_entry(remote_path.rpartition("/")[0]):
            raise StorageError(f"{path}: its directory is no longer accessible")
        raise UnreadableImage(f"{path}: no such file or directory")

    def _send_request[Result](self, name: str, operation: Callable[[], Result]) -> Result:
        def try_operation() -> Result:
            try:
                return operation()
            except UnreadableImage:
                raise
            except Exception as error:  # Each fsspec implementation raises different types.
                cause = self.address.redact_secrets(
                    str(error).rstrip(": \n") or type(error).__name__
                )
                raise StorageError(f"{name}: {cause}") from None

        return retry_storage_errors(try_operation, self.retry_delays)

    def _has_entry(self, remote_path: str) -> bool:
        entry = self._send_request(self.name, partial(self.file_system.get_file_info, remote_path))
        return entry.type != fs.FileType.NotFound

    def _list_directory(self, directory: str, scan: ImageScan) -> Iterator[ListedImage]:
        list_entries = partial(self.file_system.get_file_info, fs.FileSelector(directory))
        entries = self._send_request(self._get_public_name(directory), list_entries)
        for entry in sorted(entries, key=lambda entry: entry.base_name):
            if not is_visible(entry.base_name) or entry.path.rstrip("/") == directory:
                continue
            if entry.type == fs.FileType.Directory:
                yield from self._list_directory(entry.path.rstrip("/"), scan)
            elif scan.accept_file(self._get_public_name(entry.path)):
                yield self._to_listed_image(entry)

    def _to_listed_image(self, entry: Any) -> ListedImage:
        # Without a modification time, an earlier prediction cannot be shown to be still valid.
        modification_time = entry.mtime_ns or os.urandom(8).hex()
        return ListedImage(self._get_public_name(entry.path), f"{entry.size} {modification_time}")

    def _get_public_name(self, remote_path: str) -> str:
        return self.name + remote_path.removeprefix(self.root)


def _open_file_systems(location: str, address: StorageAddress) -> list[tuple[Any, str]]:
    """Return a file system and a path per path candidate, preferring Arrow to fsspec."""
    if address.scheme in _ARROW_SCHEMES:
        uris = map(address.build_uri, address.list_path_candidates())
        return [fs.FileSystem.from_uri(uri) for uri in uris]
    import fsspec  # Imported late, for start-up time.

    file_system, root = fsspec.url_to_fs(location)
    return [(fs.PyFileSystem(fs.FSSpecHandler(file_system)), root)]
