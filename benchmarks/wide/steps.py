"""Does a step through one interface, and times it.

Commands and requests run in this process, so that what they add shows. `start_up` times the start of a command.
"""

import asyncio
import os
import shlex
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from urllib.parse import urlencode

from fastapi.testclient import TestClient

from afterwork import App
from afterwork.cli import main
from afterwork.web import create_app
from benchmarks.harness import seconds

INTERFACES = ("Python", "async", "Command", "HTTP")
_TOKEN = "only-for-this-benchmark"

app = None  # the one that commands find with --app


class Site:
    """A step has a form for each interface that offers it.

    `python` is a function, `awaited` returns a coroutine, `command` has the words after `afterwork`, and `http` is
    "METHOD /path", or that and a body.
    """

    def __init__(self, stack, folder, kind, new_database, readers, changer):
        """It times every read through each of `readers`, and every change through `changer`."""
        self.folder, self.kind, self.new_database = folder, kind, new_database
        self._stack, self._readers, self._changer = stack, readers, changer
        self._runner = stack.enter_context(asyncio.Runner())
        self._nowhere = stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        self.times, self.linear = {}, {}

    def open(self, **options):
        global app
        app = self._stack.enter_context(App(self.new_database(), **options))
        app.migrate()
        if "HTTP" in (*self._readers, self._changer):
            client = TestClient(create_app(app, token=_TOKEN), headers={"Authorization": f"Bearer {_TOKEN}"})
            self._client = self._stack.enter_context(client)
            client.get("/api/logs?limit=1")  # the first query makes the OpenAPI description
        return app

    def read(self, step, python=None, *, each=False, **forms):
        """`each` says that the step has work to do for each job. Any other is timed at its best of two."""
        self.linear[step] = each
        for interface in self._readers:
            if work := self._work(interface, python, **forms):
                self.times[step, interface] = 1000 * min(seconds(work) for _ in range(1 if each else 2))

    def change(self, step, python, *, each=False, **forms):
        """Python makes the change where the interface cannot, since later steps need it."""
        self.linear[step] = each
        if work := self._work(self._changer, python, **forms):
            self.times[step, self._changer] = 1000 * seconds(work)
        else:
            python()

    def _work(self, interface, python, awaited=None, command=None, http=None):
        return {
            "Python": python,
            "async": awaited and (lambda: self._runner.run(awaited())),
            "Command": command and partial(self._command, command),
            "HTTP": http and partial(self._request, *[http] if isinstance(http, str) else http),
        }[interface]

    def _command(self, words):
        with redirect_stdout(self._nowhere), redirect_stderr(self._nowhere):
            try:
                main([*shlex.split(words), "--app", f"{__name__}:app"])
            except SystemExit as ending:
                assert not ending.code or (words == "status" and ending.code == 1), words

    def _request(self, line, body=None):
        reply = self._client.request(*line.split(), json=body)
        assert reply.is_success, (line, reply.text)


def drain(site, app, step):
    site.change(step, lambda: app.run_worker(drain=True), each=True)
    assert not any(queue.ready for queue in app.queues.list())


def search(site, app, step, *, each=False, **wanted):
    """The first page of 50."""
    texts = dict(wanted)
    for path, value in wanted.get("where", {}).items():
        texts["where"] = f"{path}={value}"
    options = shlex.join(f"--{key.replace('_', '-')}={text}" for key, text in texts.items())
    site.read(
        step,
        lambda: app.jobs.page(newest_first=True, **wanted),
        each=each,
        awaited=lambda: app.jobs.apage(newest_first=True, **wanted),
        command=f"jobs list --limit 50 {options}",
        http=f"GET /api/jobs?{urlencode(texts)}",
    )
