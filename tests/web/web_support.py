"""Clients and servers for the web tests."""

import html
import re
import socket
import subprocess
import threading
from contextlib import contextmanager

import uvicorn
from fastapi.testclient import TestClient

from afterwork.web import create_app
from support import wait_until

ADMIN, READER = "admin-secret-0123456789", "reader-secret-0123456789"
BIG = 3889108265204450030
FUTURE = "2999-01-01T00:00:00Z"


def site_for(app, **options):
    return create_app(app, token=ADMIN, read_token=READER, **options)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def client_for(app, token=ADMIN):
    return TestClient(site_for(app), headers=bearer(token) if token else {})


def log_in(client, token=ADMIN, prefix=""):
    """Starts a session, and returns its CSRF token."""
    return csrf_of(client.get(f"{prefix}/login", params={"token": token}))


def csrf_of(page):
    return re.search(r'name="csrf" value="([^"]+)"', page.text)[1]


def actions_on(page, containing):
    """Where the page's forms are sent."""
    return [one for one in map(html.unescape, re.findall(r' action="([^"]+)"', page.text)) if containing in one]


def confirm(client, preview, **fields):
    [action] = actions_on(preview, "/confirm")
    return client.post(action, data=fields)


def finished(client, page):
    """An operation's page, once its work has ended."""
    return wait_until(lambda: "<progress" not in (fresh := client.get(page.url)).text and fresh)


def carry_out(client, preview):
    return finished(client, confirm(client, finished(client, preview)))


def listed(client, path="/api/jobs", **query):
    reply = client.get(path, params=query)
    assert reply.status_code == 200, reply.text
    return [item["id"] for item in reply.json()["items"]]


def add_echo(app, **options):
    @app.task(name="echo", **options)
    async def echo(value: int | str) -> int | str:
        return value

    return echo


@contextmanager
def serving(processes, *arguments, **options):
    """Runs a command that serves on a free port. Yields its process, and the link that it printed."""
    server = processes.afterwork(
        *arguments, "--port", "0", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    with server.stdout:
        seen = ""
        while not (link := re.search(r"http://\S+", seen)):
            seen += (line := server.stdout.readline())
            assert line, seen
        yield server, link[0]


@contextmanager
def serving_on_a_thread(app):
    """Yields an admin's login link."""
    server = uvicorn.Server(uvicorn.Config(site_for(app), log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}/login?token={ADMIN}"
        finally:
            server.should_exit = True
            thread.join()


def part(page, id):
    """The text of the element with this id."""
    found = re.search(rf'<(\w+) [^>]*id="{re.escape(id)}".*?</\1>', page.text, re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", found[0])).split())


def rows(page, kind):
    return re.findall(rf'<tr id="{kind}-([^"]+)"', page.text)


def follow(client, page, rel):
    link = re.search(rf'rel="{rel}" href="([^"]+)"', page.text)
    return link and client.get(html.unescape(link[1]))


def walk(client, page, rel, kind):
    """The rows of each page in one direction, and the last page."""
    seen = [rows(page, kind)]
    while further := follow(client, page, rel):
        seen.append(rows(page := further, kind))
    return seen, page
