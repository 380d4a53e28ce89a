"""Runs the steps of plans on threads of their own. Their state is in the database, for every process to show."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fastapi import HTTPException

from afterwork.api.plans.work import Work
from afterwork.app import App
from afterwork.model.plan import Plan
from afterwork.web.problems import log_server_error, problem_of

# Each holds a database connection or two, and other requests must still find one.
MAX_RUNNING = 3


@dataclass
class Operation(Plan):
    """A plan. A `duration` in its result is in seconds."""

    result: dict[str, Any] | None  # type: ignore[assignment]

    @classmethod
    def of(cls, plan: Plan) -> "Operation":
        result = plan.result and {name: _in_seconds(value) for name, value in vars(plan.result).items()}
        fields: dict[str, Any] = vars(plan) | {"result": result}
        return cls(**fields)


class Run:
    def __init__(self, plan_id: str) -> None:
        self.plan_id = plan_id
        self.ended: Future[Exception | None] = Future()  # with what stopped it
        self.ended.set_running_or_notify_cancel()

    async def wait(self) -> Exception | None:
        """Holds no thread. A caller that gives up leaves the work running."""
        return await asyncio.wrap_future(self.ended)


class Operations:
    def __init__(self, app: App) -> None:
        self._app = app
        self._slots = threading.Semaphore(MAX_RUNNING)

    def start(self, begin: Callable[[], Work | None]) -> Run | None:
        """`begin` is called only if there is room, so that a refusal uses up no confirmation."""
        if not self._slots.acquire(blocking=False):
            raise HTTPException(429, f"{MAX_RUNNING} operations are running; wait for one.", {"Retry-After": "5"})
        run = None
        try:
            if work := begin():
                started = Run(work.id)
                # Every batch commits whole, so a shutdown need not wait for the thread.
                threading.Thread(target=self._work, args=(work, started), name="afterwork-plan", daemon=True).start()
                run = started
        finally:
            if run is None:
                self._slots.release()
        return run

    def running(self) -> list[Plan]:
        """In any process."""
        return self._app.plans.list(running=True, decrypt=False)

    def _work(self, work: Work, run: Run) -> None:
        app, failure = self._app, None
        try:
            work.run()
            if (plan := app.plans.get(work.id)).error and not plan.dry_run:
                app.monitor.log("error", "api", f"A bulk {plan.kind} failed in part.")
        except Exception as error:
            failure = error
            if problem_of(error).status >= 500:
                log_server_error(app, f"A bulk {work.kind}", error)
        finally:
            self._slots.release()
            run.ended.set_result(failure)


def _in_seconds(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else value
