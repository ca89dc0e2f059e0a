"""ASGI middleware for token authentication, same-origin checks and security headers."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 32 * 2**20

# Any port is allowed, since a tunnel may change it. Other host names indicate DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_SECURITY_HEADERS = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class AuthMiddleware:
    """Requires every URL path to start with `secret`.

    A cookie is unsuitable, since browsers also send it to the other ports of this host.

    Attributes:
        one_time_token: Redirects to the secret path once. The browser is launched with it, since
            other users can read a process's arguments.
    """

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app = app
        self._secret = secret
        self.one_time_token = secrets.token_urlsafe(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        handler = self._intercept_request(scope) or self._app
        await handler(scope, receive, send_with_headers)

    def _intercept_request(self, scope: Scope) -> Response | None:
        """Return a rejection or a redirect; None if the application should handle the request."""
        headers = Headers(scope=scope)
        token = scope["path"].lstrip("/").partition("/")[0].encode()
        host = headers.get("host", "")
        expected_origin = f"http://{host}"
        if (
            not _LOOPBACK_HOST.fullmatch(host)
            or headers.get("origin", expected_origin) != expected_origin
        ):
            return PlainTextResponse("This server accepts only same-origin loopback requests.", 403)
        if secrets.compare_digest(token, self.one_time_token.encode()):
            self.one_time_token = secrets.token_urlsafe(16)
            return RedirectResponse(f"/{self._secret}/", 303)
        if not secrets.compare_digest(token, self._secret.encode()):
            return PlainTextResponse("Open the full URL that `handful label` printed.", 403)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return PlainTextResponse("The request is too large.", 413)
        return None
