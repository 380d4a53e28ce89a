"""`afterwork web`"""

import ipaddress
import logging
import os
import secrets
import signal
import socket
import sys
import webbrowser
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from afterwork.app import App
from afterwork.cli.options import command
from afterwork.cli.output import complain, fail, say
from afterwork.model.errors import needs_extra
from afterwork.web import create_app
from afterwork.web.credentials import TOKEN_VARIABLES

LOOPBACK = "127.0.0.1"
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")]

_SHUTDOWN_SECONDS = 5


@command()
def web(
    app: App,
    host: Annotated[str, Option(help="The address to listen on.")] = LOOPBACK,
    port: Port = 8080,
    max_lag: Annotated[str, Option(help="How far retention may be behind before /health fails.")] = "6h",
) -> None:
    server = Server(app, host, port, max_lag=max_lag)
    app.queues.list()  # a database that is missing or not migrated is reported now, not on the first page
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    server.run()


class Server:
    """Making one finds whatever is wrong with the installation, the tokens or the address."""

    def __init__(self, app: App, host: str, port: int, **options: Any) -> None:
        with needs_extra("web", "The web app"):
            import uvicorn
        configured = any(map(os.environ.get, TOKEN_VARIABLES))
        self._made_token = None if configured else secrets.token_urlsafe(24)
        site = create_app(app, token=self._made_token, **options)
        # An access log would hold the login link, and whatever people search for.
        config = uvicorn.Config(
            site, access_log=False, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        self._server = uvicorn.Server(config)
        try:
            family, _, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listening = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            fail(f"Cannot listen on {host!r}, port {port}: {error}.")
        # asyncio turns Nagle's algorithm off only where the socket names its protocol.
        self._socket = socket.socket(family, socket.SOCK_STREAM, protocol, listening.detach())

    def run(self, *, open_browser: bool = False) -> None:
        host, port = self._socket.getsockname()[:2]
        link = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        link += f"login?token={self._made_token}" if self._made_token else ""
        if not ipaddress.ip_address(host).is_loopback:
            complain("Warning: other machines can reach this address, and tokens cross plain HTTP; put TLS in front.")
        say(f"Afterwork is at {link}\nPress Ctrl-C to stop.")
        sys.stdout.flush()
        if open_browser:
            webbrowser.open(link)
        # Uvicorn raises the signal again once it has stopped, which would skip the caller's clean-up.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            self._server.run([self._socket])
