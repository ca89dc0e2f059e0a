"""Downloads from the Hugging Face Hub, and the messages for their failures."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import HfFileMetadata, constants
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from handful.utils.downloads import (
    MEGABYTE,
    IncompleteDownloadError,
    RemoteFile,
    RetryPolicy,
    find_response,
    iter_causes,
)
from handful.utils.errors import InputError

logger = logging.getLogger(__name__)

_MAX_TIMEOUT = 86_400


def download_hub_file(
    repository: str, file_name: str, revision: str, description: str, sha256: str | None = None
) -> Path:
    """Download a whole file into the Hub's cache. The library resumes an interrupted transfer.

    Args:
        description: Names the file in the log message.
        sha256: If a mirror lacks `revision`, its main branch is used if the file has this digest.
    """
    retry_policy = RetryPolicy()
    while True:
        try:
            available_revision, metadata = _find_revision(repository, file_name, revision, sha256)
            retry_policy.is_reachable = True
            log_download(description, metadata.size or 0)
            return Path(
                huggingface_hub.hf_hub_download(repository, file_name, revision=available_revision)
            )
        except Exception as error:
            retry_policy.wait_or_raise(error)


def open_hub_file(repository: str, file_name: str, revision: str) -> RemoteFile:
    """Open a file with the Hub's client, which applies the proxy, token and offline settings."""
    return RemoteFile(
        huggingface_hub.get_session(),
        huggingface_hub.hf_hub_url(repository, file_name, revision=revision),
        build_hf_headers(),
        constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )


def log_download(description: str, size: int) -> None:
    logger.info("Downloading %s (%s MB), once.", description, f"{round(size / MEGABYTE):,}")


@contextmanager
def explain_download_errors(name: str, url: str, manual_path: Path) -> Iterator[None]:
    """Convert a failure to an `InputError` that says how to save `url` as `manual_path`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Includes whatever the Hub's HTTP client raises.
        cause, advice = _explain_error(error)
        raise InputError(
            f"Cannot download the weights of {name}: {cause}. {advice}, or download\n"
            f"  {url}\nelsewhere and save it as\n  {manual_path}"
        ) from error


def _find_revision(
    repository: str, file_name: str, revision: str, sha256: str | None
) -> tuple[str, HfFileMetadata]:
    """Return an available revision of the file, and its metadata.

    Without a network this fails immediately, whereas a download would retry for half a minute.
    """
    # Behind a mirror this may be set to decades, which overflows the HTTP client's timer.
    timeout = constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)

    def get_metadata(revision: str) -> HfFileMetadata:
        url = huggingface_hub.hf_hub_url(repository, file_name, revision=revision)
        return huggingface_hub.get_hf_file_metadata(url, timeout=timeout)

    try:
        return revision, get_metadata(revision)
    except HfHubHTTPError as error:
        is_absent = error.response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN)
        # The ETag of a large file is its SHA-256.
        if sha256 and is_absent and (metadata := get_metadata("main")).etag == sha256:
            return "main", metadata
        raise


def _explain_error(error: BaseException) -> tuple[str, str]:
    """Return the cause of `error` and the suggested action, for the error message."""
    if (response := find_response(error)) is not None:
        return _explain_status(response.status_code)
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in iter_causes(error)):
        return "HF_HUB_OFFLINE is set", "Unset it"
    if isinstance(error, IncompleteDownloadError):
        return "the connection was interrupted", "Run the command again"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return (
            f"they cannot be saved ({error.strerror})",
            "Set HF_HOME to a writable directory with free space",
        )
    detail = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{constants.ENDPOINT} cannot be reached ({detail})", "Connect to the internet"


def _explain_status(status: int) -> tuple[str, str]:
    server = constants.ENDPOINT
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"{server} refused access ({status})",
            "If you have a token (HF_TOKEN, or `hf auth login`), check that it is still valid; if "
            "the model's page has terms, accept them and log in. Then try again",
        )
    if status == HTTPStatus.NOT_FOUND:
        return f"{server} does not have the file ({status})", "If HF_ENDPOINT is set, unset it"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"{server} is rate-limiting: too many requests ({status})", "Wait a few minutes"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"{server} is out of service ({status})", "Try again later"
    return f"{server} responded with status {status}", "Try again later"
