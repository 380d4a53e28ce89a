"""Does one step of a plan, its preview or the change itself, and keeps its row up to date."""

import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from afterwork.api import bulk
from afterwork.api.archive import Archive
from afterwork.api.plans.members import PlanScope
from afterwork.api.plans.privacy import kept_for, seal
from afterwork.api.plans.stored import CONFIRMABLE, KEPT, LEASE, Details
from afterwork.api.sources import Sources
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.model import reports
from afterwork.model.errors import AfterworkError
from afterwork.model.filter import Filter
from afterwork.model.instants import SECOND, to_datetime
from afterwork.model.plan import Result
from afterwork.model.results import OnProgress, SourcesReport
from afterwork.model.text import storable
from afterwork.queue.retry import Tasks
from afterwork.store import plans
from afterwork.store.plans import Phase
from afterwork.store.transaction import Tx

# In seconds: how often progress is stored, and how often the lease is renewed without any.
_REPORT, _RENEW = 0.5, LEASE / SECOND / 5


class Changes(NamedTuple):
    """What carries plans out."""

    tasks: Tasks
    archive: Archive
    sources: Sources

    def perform(
        self, scope: PlanScope, details: Details, dry_run: bool, on_progress: OnProgress | None = None
    ) -> Result:
        options: dict[str, Any] = dict(details.options, dry_run=dry_run, by=details.by, on_progress=on_progress)
        match details.kind:
            case "retry":
                return bulk.retry(scope, tasks=self.tasks, **options)
            case "cancel":
                return bulk.cancel(scope, **options)
            case "erase":
                return bulk.erase(scope, **options)
            case "import":
                results = self.sources.run(**options)
                return SourcesReport(dry_run, results, [one.error for one in results if one.error])
        options["as_of"] = to_datetime(details.as_of)
        if details.kind == "purge":
            return bulk.purge(scope, **options)
        for name, keys in (("policy", ArchivalPolicy), ("config", ArchivalConfig)):
            options[name] = keys(**options[name]) if name in options else None
        if not dry_run:
            return self.archive.run(queue=scope.wanted.queue, **options)
        del options["dry_run"], options["on_progress"]
        archiver = bulk.archiver_of(scope, **options)
        archiver.show(scope)
        return archiver.dry_run(None)


class Work:
    """The plan's row already says that this step is under way, so `run` must follow at once, on any thread."""

    def __init__(self, changes: Changes, scope: PlanScope, details: Details, *, dry_run: bool) -> None:
        self.id = str(scope.plan_id)
        self.kind = details.kind
        self._changes = changes
        self._scope = scope
        self._context = scope.context
        self._details = details
        self._dry_run = dry_run
        self._progress = 0, 0 if dry_run else details.planned

    def run(self, on_progress: OnProgress | None = None) -> None:
        """An error is stored with the plan, and raised."""
        details, ended = self._details, threading.Event()

        def report(done: int, total: int) -> None:
            self._progress = done, total or self._progress[1]
            if on_progress:
                on_progress(*self._progress)

        beating = threading.Thread(target=self._beat, args=[ended], name="afterwork-plan", daemon=True)
        beating.start()
        result = None
        try:
            result = self._changes.perform(self._scope, details, self._dry_run, report)
            details.result, details.left = msgspec.to_builtins(result), self._scope.left()
            details.error = " ".join([*getattr(result, "errors", ()), *self._scope.gaps.errors]) or None
        except BaseException as error:
            # The text of any other error may quote a payload.
            known = isinstance(error, AfterworkError)
            details.error = storable(str(error), 2000) if known else f"It was stopped by {type(error).__name__}."
            raise
        finally:
            ended.set()
            beating.join()
            self._context.db.write(partial(self._end, result=result))

    def _beat(self, ended: threading.Event) -> None:
        stored, stored_at = self._progress, time.monotonic()
        while not ended.wait(_REPORT):
            if (progress := self._progress) != stored or time.monotonic() > stored_at + _RENEW:
                values: Any = {"done": progress[0], "total": progress[1], "alive_until": self._now() + LEASE}
                with suppress(AfterworkError):  # the work itself finds out whether the database is gone
                    self._context.db.write(partial(plans.change, plan_id=self.id, **values))
                    stored, stored_at = progress, time.monotonic()

    def _end(self, tx: Tx, result: Result | None) -> None:
        row, details, now = plans.get(tx, self.id, lock=True), self._details, self._now()
        details.finished_at = now
        if self._dry_run and result is not None:
            details.planned = reports.jobs_of(result)
        undone = details.error or reports.is_incomplete(result)
        if row and row.usable_until and (self._dry_run or undone):
            sealed = row.filter or seal(self._context.keyring, self.id, self._storable_filter())
            kept = CONFIRMABLE if self._dry_run else kept_for(details, sealed)
            plans.change(tx, self.id, filter=sealed, usable_until=now + kept)
        else:
            plans.forget(tx, self.id)
        if not self._dry_run:
            plans.drop_members(tx, self.id)
        phase = Phase.PREVIEWED if self._dry_run else Phase.ENDED
        ending = {"done": self._progress[0], "total": self._progress[1], "alive_until": 0, "expires_at": now + KEPT}
        plans.change(tx, self.id, phase=phase.value, details=str(details), **ending)

    def _storable_filter(self) -> Filter:
        """Without a key, a value that an encrypted job may hold cannot be stored. The fixed jobs are then enough."""
        wanted, search = self._scope.wanted, self._scope.last_search
        is_safe = search is not None and self._details.result is not None and not search.unreadable
        if is_safe or self._context.keyring.ids or not wanted.reads_contents:
            return wanted
        self._details.unsearched = {"unreadable": search.unreadable} if search else {}
        finished = wanted.finished_after or 0
        return replace(wanted, where=(), error_contains=None, error_group=None, finished_after=finished)

    def _now(self) -> int:
        return self._context.clock.micros()
