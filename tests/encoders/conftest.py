import hashlib
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from handful.encoders.backends import loading
from handful.utils import backoff


@pytest.fixture(autouse=True)
def empty_backend_cache():
    loading._open_cached_backend.cache_clear()


@dataclass
class MockHub:
    """The configuration of the mock server, and a log of its requests.

    Attributes:
        error_statuses: The statuses of the next responses. None is a normal response, and 0 closes
            the connection without one.
        truncation_sizes: The byte counts at which the next longer responses are truncated.
        missing_revisions: Requests for these revisions get status 404.
    """

    content: bytes = b""
    error_statuses: list = field(default_factory=list)
    truncation_sizes: list = field(default_factory=list)
    supports_ranges: bool = True
    headers: dict = field(default_factory=dict)
    missing_revisions: tuple = ()
    paths: list = field(default_factory=list)
    bytes_sent: int = 0
    retry_delays: list = field(default_factory=list)


def create_handler_class(hub):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_headers()

        def do_GET(self):
            body = self.send_headers()
            if hub.truncation_sizes and len(body) > hub.truncation_sizes[0]:
                body = body[: hub.truncation_sizes.pop(0)]
            hub.bytes_sent += len(body)
            self.wfile.write(body)

        def send_headers(self):
            hub.paths.append(self.path)
            status, body = 200, hub.content
            error_status = hub.error_statuses.pop(0) if hub.error_statuses else None
            if error_status == 0:
                return b""
            if self.path.split("/")[-2] in hub.missing_revisions:
                error_status = 404
            if error_status:
                status, body = error_status, b""
            elif hub.supports_ranges and (byte_range := self.headers["Range"]):
                first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{hashlib.sha256(hub.content).hexdigest()}"')
            for name, value in ({"X-Repo-Commit": "c" * 40} | hub.headers).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def log_message(self, *arguments):
            pass

    return Handler


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hugging Face Hub on loopback, with empty caches, no token, and no retry delays."""
    hub = MockHub()
    server = ThreadingHTTPServer(("127.0.0.1", 0), create_handler_class(hub))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(backoff, "sleep", hub.retry_delays.append)
    hub.server = server
    yield hub
    server.shutdown()
    server.server_close()
