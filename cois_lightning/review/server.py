"""Serve the review app on the loopback interface, to clients that know a random token."""

import os
import re
import secrets
import socket
import sys
import threading
import webbrowser
from http import HTTPStatus

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Mount
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cois_lightning.errors import UserError
from cois_lightning.review.launch_ticket import LaunchTicket

_LOOPBACK_ADDRESS = "127.0.0.1"
# Any port is accepted, since an SSH tunnel may change it.
_LOCAL_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_TOKEN_BYTES = 16
_SHUTDOWN_TIMEOUT_SECONDS = 2
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class TokenAuthMiddleware:
    """ASGI middleware that accepts only same-origin requests whose path starts with a token.

    It also adds security headers to every response. The token is in the path because a browser
    would send a cookie to the servers on this machine's other ports too.

    Args:
        app: The app to mount at `/{token}/`.
        token: The secret first segment of every path.
        ticket: A single-use path that redirects to the label screen, for launching a browser.
    """

    def __init__(self, app: ASGIApp, token: str, ticket: LaunchTicket | None = None) -> None:
        self._app = Starlette(routes=[Mount(f"/{token}", app)])
        self._path_prefix = f"/{token}/".encode()
        self._ticket = ticket
        # Not the browse screen, whose predictions would unblind a rater.
        self._start_path = f"/{token}/label"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one HTTP request."""

        async def send_with_headers(message: Message) -> None:
            """Send `message`, after adding the security headers that a response lacks."""
            if message["type"] == "http.response.start":
                for name, value in _SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        handler = self._select_handler(scope)
        await handler(scope, receive, send_with_headers)

    def _select_handler(self, scope: Scope) -> ASGIApp:
        """Return the app for a valid token, a redirect for a valid ticket, and otherwise a 403."""
        if _is_same_origin(scope):
            path_prefix = (scope["raw_path"] + b"/")[: len(self._path_prefix)]
            if secrets.compare_digest(path_prefix, self._path_prefix):
                return self._app
            if self._redeem_ticket(scope):
                return RedirectResponse(self._start_path, HTTPStatus.SEE_OTHER)
        return PlainTextResponse("Open the URL that `cois review` printed.", HTTPStatus.FORBIDDEN)

    def _redeem_ticket(self, scope: Scope) -> bool:
        """Return whether the request is the launch ticket's one valid use."""
        if self._ticket is None or scope["method"] != "GET" or not scope["client"]:
            return False
        client_port = scope["client"][1]
        server_port = scope["server"][1]
        return self._ticket.redeem(scope["raw_path"], client_port, server_port)


def create_listener(port: int) -> socket.socket:
    """Open a listening TCP socket on the loopback interface.

    Args:
        port: The port number, or 0 for any free port.

    Returns:
        The socket, which the caller must close.

    Raises:
        UserError: If the port is in use, privileged or out of range.
    """
    try:
        return socket.create_server((_LOOPBACK_ADDRESS, port))
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Port {port} is in use, or not allowed. Choose another --port, or omit it."
        ) from error


def serve_app(app: ASGIApp, listener: socket.socket, open_browser: bool) -> None:
    """Print the app's URLs, which contain a new token, and serve it until Ctrl-C or SIGTERM.

    Args:
        app: The app to serve behind `TokenAuthMiddleware`.
        listener: A socket from `create_listener`.
        open_browser: Whether to open the label screen in a browser, if there is a display.
    """
    token = secrets.token_hex(_TOKEN_BYTES)
    port = listener.getsockname()[1]
    origin = f"http://{_LOOPBACK_ADDRESS}:{port}"
    base_url = f"{origin}/{token}/"
    ticket = LaunchTicket() if open_browser and _has_display() else None
    config = uvicorn.Config(
        TokenAuthMiddleware(app, token, ticket),
        http="h11",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        log_level="error",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    # Nagle's algorithm would delay each response's body by 40 ms. Connections inherit the option.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Browse: {base_url}       (shows the model's predictions)")
    print(f"Label:  {base_url}label  (hides them, so raters start here)")
    print("Press Ctrl-C to stop the server.", flush=True)
    if ticket:
        launch_url = origin + ticket.path
        threading.Thread(target=webbrowser.open, args=[launch_url], daemon=True).start()
    uvicorn.Server(config).run([listener])


def _is_same_origin(scope: Scope) -> bool:
    """Return whether a request is addressed to this machine, and comes from no other site."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    expected_origin = f"http://{host}"
    is_local_host = bool(_LOCAL_HOST_PATTERN.fullmatch(host))
    return is_local_host and headers.get("origin", expected_origin) == expected_origin


def _has_display() -> bool:
    """Return whether a graphical browser can open. A text browser would occupy the terminal."""
    has_display_variable = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    is_desktop_platform = sys.platform in ("darwin", "win32")
    return sys.stdout.isatty() and (has_display_variable or is_desktop_platform)
