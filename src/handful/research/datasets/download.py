"""Download, checksum verification and extraction of the public data sets."""

import filecmp
import hashlib
import logging
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import httpx2

from handful.registry import DATASETS
from handful.research.datasets.origins import ORIGINS
from handful.utils.downloads import (
    ChecksumError,
    IncompleteDownloadError,
    RemoteFile,
    download_file,
    find_response,
    write_with_progress,
)
from handful.utils.errors import InputError, SettingError, create_unknown_name_error
from handful.utils.storage import check_writable

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30


def download_dataset(name: str, output_directory: Path, mirror: str | None = None) -> None:
    """Download the archives of data set `name` and extract them into `output_directory`.

    The archives are retained, so a repeated call restores missing or corrupt files.

    Args:
        mirror: Base URL of a server with the same archives.
    """
    if name in DATASETS and name not in ORIGINS:
        raise SettingError(f"There is nothing to download for {name}. {DATASETS[name].summary}")
    if name not in ORIGINS:
        raise create_unknown_name_error("data set", name, ORIGINS)
    origin = ORIGINS[name]
    if not origin.archives:
        raise InputError(f"{name} cannot be downloaded automatically. {origin.instructions}")
    for archive_name, checksum in origin.archives.items():
        archive_path = output_directory / archive_name
        check_writable(archive_path)
        url = f"{(mirror or origin.base_url).rstrip('/')}/{archive_name}"
        logger.info("Fetching and unpacking %s.", url)
        _download_archive(url, checksum, archive_path)
        # A hidden directory, so that image discovery skips a partially extracted archive.
        with tempfile.TemporaryDirectory(dir=output_directory, prefix=".") as staging_directory:
            shutil.unpack_archive(archive_path, staging_directory)
            for path in list(Path(staging_directory).rglob("*")):
                if path.is_file():
                    _restore_file(path, output_directory / path.relative_to(staging_directory))


def _download_archive(url: str, checksum: str, path: Path) -> None:
    """Download `url` to `path` and verify `checksum`, which has the form `algorithm:hex digest`."""
    try:
        download_file(path, partial(_append_remainder, url), partial(_has_checksum, checksum))
    except ChecksumError as error:
        raise InputError(
            f"Cannot use {url}: its checksum does not match {checksum}, so it was deleted. Try "
            "again, or pass another `mirror`."
        ) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, IncompleteDownloadError) as error:
        if (response := find_response(error)) is not None:
            cause = f"status {response.status_code}"
        elif isinstance(error, IncompleteDownloadError):
            cause = "the connection was interrupted"
        else:
            cause = str(error) or type(error).__name__
        raise InputError(
            f"Cannot fetch {url} ({cause}). Repeat this command to resume, or get it elsewhere, "
            f"save it as {path} and then repeat the command."
        ) from error
    finally:
        with suppress(OSError):  # Do not leave a lock file in the user's directory.
            path.with_suffix(".lock").unlink()


def _append_remainder(url: str, stream: BinaryIO) -> None:
    # Not the Hub's client, whose token and offline setting concern another server.
    with httpx2.Client(follow_redirects=True) as client:
        remote_file = RemoteFile(client, url, {}, _TIMEOUT_SECONDS)
        chunks = remote_file.read_range(stream.tell())
        first_chunk = next(chunks, b"")  # The first response states the size.
        write_with_progress(stream, chain([first_chunk], chunks), remote_file.size)


def _has_checksum(checksum: str, path: Path) -> bool:
    algorithm, _, expected_digest = checksum.partition(":")
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest() == expected_digest


def _restore_file(source: Path, destination: Path) -> None:
    if destination.is_file() and filecmp.cmp(source, destination, shallow=False):
        return
    if destination.exists():
        logger.info("Replacing %s, which differs from the published file.", destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
