"""Runs long commands on threads of their own, and remembers how far each has got."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal
from uuid import UUID

from fastapi import HTTPException

from afterwork.app import App
from afterwork.model.errors import NotFound
from afterwork.model.ids import as_uuid, new_id, parse_id
from afterwork.web.commands import Command
from afterwork.web.credentials import User
from afterwork.web.problems import log_server_error, problem_of

# Each holds a database connection or two, and other requests must still find one.
MAX_RUNNING = 3
_REMEMBERED = 100


@dataclass
class Progress:
    id: UUID
    kind: str
    by: str
    dry_run: bool
    started_at: datetime
    state: Literal["running", "completed", "failed"] = "running"
    done: int = 0
    total: int = 0  # 0 while it is unknown
    finished_at: datetime | None = None
    result: dict[str, Any] | None = None
    error: str | None = None


class Run:
    def __init__(self, app: App, command: Command, user: User) -> None:
        self.command = command
        self.operation = Progress(as_uuid(new_id()), command.kind, user.name, command.dry_run, app.clock.now())
        self.http_status = 200
        self._app = app
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()

    async def wait(self, seconds: float | None = None) -> None:
        """Holds no thread. A caller that gives up leaves the work running."""
        await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=seconds)

    def work(self) -> None:
        app, operation = self._app, self.operation
        try:
            result = vars(self.command.run(app, operation.by, self._report))
            operation.result = {key: _in_seconds(value) for key, value in result.items()}
            if result.get("errors"):
                self.http_status, operation.error = 503, " ".join(result["errors"])
                app.monitor.log("error", "api", f"A bulk {operation.kind} failed in part.")
        except Exception as error:
            self.http_status, operation.error, _ = problem_of(error)
            if self.http_status >= 500:
                log_server_error(app, f"A bulk {operation.kind}", error)
        finally:
            operation.finished_at = app.clock.now()
            operation.state = "failed" if operation.error else "completed"
            self._ended.set_result(None)

    def _report(self, done: int, total: int) -> None:
        self.operation.done, self.operation.total = done, total


class Operations:
    """Those of this process. What they changed is in the journal, for every process and for good."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._runs: list[Run] = []  # newest first; only the event loop replaces it

    def start(self, command: Command, user: User) -> Run:
        if len(self.running()) >= MAX_RUNNING:
            raise HTTPException(429, f"{MAX_RUNNING} operations are running; wait for one.", {"Retry-After": "5"})
        run = Run(self._app, command, user)
        # Every batch commits whole, so a shutdown need not wait for the thread.
        threading.Thread(target=run.work, name=f"afterwork-{command.kind}", daemon=True).start()
        kept = [old for age, old in enumerate(self._runs, 1) if age < _REMEMBERED or old.operation.state == "running"]
        self._runs = [run, *kept]
        return run

    def list(self) -> tuple[Progress, ...]:
        return tuple(run.operation for run in self._runs)

    def running(self) -> tuple[Progress, ...]:
        return tuple(operation for operation in self.list() if operation.state == "running")

    def get(self, operation_id: str) -> Run:
        wanted = as_uuid(parse_id(operation_id, "bulk operation"))
        for run in self._runs:
            if run.operation.id == wanted:
                return run
        raise NotFound(f"This process knows no operation {wanted}; the journal has those that changed something.")


def _in_seconds(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else value
