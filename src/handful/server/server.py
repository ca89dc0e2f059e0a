"""The HTTP server of the labelling page. It listens on the loopback interface only."""

import errno
import secrets
import socket
import threading
import webbrowser

import uvicorn
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount

from handful.server.auth_middleware import AuthMiddleware
from handful.utils.errors import InputError

_LOOPBACK = "127.0.0.1"


def create_listener(port: int) -> socket.socket:
    """Return a listening socket on the loopback interface. `port` 0 selects a free port."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else "cannot be bound"
        raise InputError(
            f"Port {port} {cause}. Pass another `port`, or omit it to select a free one."
        ) from error
    # With Nagle's algorithm, a response body waits up to 40 ms for the headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class PageServer:
    """Serves `routes` on `listener`, under a random secret path prefix that `url` includes."""

    def __init__(self, routes: list[BaseRoute], listener: socket.socket) -> None:
        self._listener = listener
        secret = secrets.token_urlsafe(16)
        self._app = AuthMiddleware(Starlette(routes=[Mount(f"/{secret}", routes=routes)]), secret)
        self._origin = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
        self.url = f"{self._origin}/{secret}/"
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._app,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                log_config=None,
                log_level="error",
                access_log=False,
                timeout_graceful_shutdown=3,
            )
        )

    def open_browser(self) -> None:
        """Open the page from a background thread, since some browsers block until they exit."""
        url = f"{self._origin}/{self._app.one_time_token}"
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    def run(self) -> None:
        """Serve until `stop` is called or a signal arrives, which is re-raised after shutdown."""
        self._server.run([self._listener])

    def stop(self) -> None:
        self._server.should_exit = True
