"""Makes, confirms and shows plans."""

import builtins
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import UUID

import msgspec
from msgspec.structs import replace

from afterwork.api import bulk
from afterwork.api.plans.members import Confirmed, PlanScope, Previewed
from afterwork.api.plans.privacy import kept_for, unseal, values_of
from afterwork.api.plans.stored import KEPT, LEASE, Details, details_of, to_plan
from afterwork.api.plans.work import Changes, Work
from afterwork.archive.context import ArchiveContext
from afterwork.context import actor
from afterwork.model import reports
from afterwork.model.async_wrappers import to_async
from afterwork.model.durations import format_duration, in_words, parse_duration, parse_rate
from afterwork.model.errors import Conflict, InvalidInput, MissingKey, NotFound, unknown_name
from afterwork.model.filter import Filter, parse_filter
from afterwork.model.ids import new_id, parse_id
from afterwork.model.instants import to_datetime, to_micros
from afterwork.model.keys import Keys, Parser, keys_of
from afterwork.model.plan import Plan
from afterwork.model.results import ArchiveResult, OnProgress
from afterwork.model.text import MAX_COUNT, check_bool, check_choice, check_int, check_name, check_reason
from afterwork.store import plans
from afterwork.store.plans import Phase, PlanRow
from afterwork.store.transaction import Tx

MOST_PICKED = 1000

PlanId = UUID | str


def _as_written(keys: Keys | Mapping[str, Any], _name: str) -> dict[str, Any]:
    given = keys.given if isinstance(keys, Keys) else keys
    return {name: format_duration(value) if isinstance(value, timedelta) else value for name, value in given.items()}


# What each kind takes beside its filter, each with what checks it and makes it JSON.
_OPTIONS: dict[str, dict[str, Parser]] = {
    "retry": {"rate": lambda *rate: parse_rate(*rate).text},
    "cancel": {},
    "erase": {"redact": check_bool, "reason": check_reason},
    "purge": {
        "older_than": lambda *age: in_words(parse_duration(*age)),
        "before": lambda *instant: to_datetime(to_micros(*instant)).isoformat(),
        "reason": check_reason,
    },
    "archive": {"policy": _as_written, "config": _as_written, "reason": check_reason},
    "import": {"name": check_name},
}
_FILTERS = {"purge": ("queue", "status"), "archive": ("queue",), "import": ()}


class Plans:
    def __init__(self, context: ArchiveContext, changes: Changes) -> None:
        self._context = context
        self._changes = changes

    def preview(self, kind: str, *, by: str | None = None, on_progress: OnProgress | None = None, **asked: Any) -> Plan:
        """Fixes the jobs that a retry, cancel, erase, purge or archive would take. It takes that call's arguments."""
        return self._run(self.begin(kind, by=by, **asked), on_progress)

    def confirm(self, plan_id: PlanId, *, by: str | None = None, on_progress: OnProgress | None = None) -> Plan:
        """Carries a plan out. If it was confirmed before, this does nothing and returns it as it stands."""
        work = self.begin_confirmed(plan_id, by=by)
        return self._run(work, on_progress) if work else self.get(plan_id)

    def preview_again(self, plan_id: PlanId, *, by: str | None = None, on_progress: OnProgress | None = None) -> Plan:
        """A new plan for the same request, as for what a plan has left."""
        return self._run(self.begin_again(plan_id, by=by), on_progress)

    def get(self, plan_id: PlanId, *, decrypt: bool = True) -> Plan:
        """Without `decrypt`, the filter lacks its values."""
        return self._public(self._context.db.read(lambda tx: self._row(tx, plan_id)), decrypt)

    def list(self, *, limit: int = 100, running: bool = False, decrypt: bool = True) -> builtins.list[Plan]:
        """The latest, or those that a process is at work on, newest first."""
        most, clock = check_int(limit, "limit", 0, MAX_COUNT), self._context.clock
        rows = self._context.db.read(lambda tx: plans.latest(tx, clock.micros(), most, at_work=running))
        return [self._public(row, decrypt) for row in rows]

    apreview = to_async(preview)
    aconfirm = to_async(confirm)
    aget = to_async(get)
    alist = to_async(list)

    def begin(
        self,
        kind: str,
        *,
        dry_run: bool = True,
        by: str | None = None,
        ids: Iterable[UUID | str] | None = None,
        **asked: Any,
    ) -> Work:
        """Stores a preview as started, for the caller to run. Without `dry_run`, it is the change itself."""
        kind = check_choice(kind, "kind of plan", _OPTIONS)
        parsers, parts = _OPTIONS[kind], _FILTERS.get(kind, keys_of(Filter))
        given = {name: value for name, value in asked.items() if value is not None}
        for name in given.keys() - {*parsers, *parts}:
            raise InvalidInput(unknown_name(f"{kind} option", name, [*parsers, *parts]))
        options = {name: parse(given.pop(name), name) for name, parse in parsers.items() if name in given}
        wanted, picked = parse_filter(**given), None if ids is None else sorted({*map(parse_id, ids)})
        if picked is not None and not (kind in ("retry", "cancel") and 0 < len(picked) <= MOST_PICKED):
            raise InvalidInput(f"Only a retry or a cancel takes jobs by id, and then 1 to {MOST_PICKED:,} of them.")
        if picked is None and kind not in _FILTERS:
            bulk.required(wanted, kind)
        return self._begin(kind, wanted, options, picked, by, dry_run)

    def begin_again(self, plan_id: PlanId, *, by: str | None = None) -> Work:
        row = self._context.db.read(lambda tx: self._row(tx, plan_id))
        wanted, details = unseal(self._context.keyring, row), details_of(row)
        if wanted is None or not self._public(row, False).can_preview_again:
            raise Conflict(f"Plan {row.id} is still running, or no longer has its filter; make a new preview.")
        return self._begin(details.kind, wanted, details.options, details.ids, by, dry_run=True)

    def begin_confirmed(self, plan_id: PlanId, *, by: str | None = None) -> Work | None:
        """Of all who confirm a plan, only the first gets its work."""
        context = self._context
        row = context.db.read(lambda tx: self._row(tx, plan_id))
        if not self._awaits_confirmation(row):
            return None
        wanted, previewed = unseal(context.keyring, row), details_of(row)
        assert wanted is not None
        details = replace(previewed, by=actor(by), started_at=context.db.now(), finished_at=None, result=None)
        details.error, details.left = None, {}
        scope = (PlanScope if details.kind in _FILTERS else Confirmed)(context, wanted, row.id, details)
        if details.kind in _FILTERS:
            self._require_no_more(scope, previewed)

        def take(tx: Tx) -> bool:
            if first := self._awaits_confirmation(self._row(tx, row.id, lock=True)):
                lives = self._lives(context.clock.micros(), kept_for(details, row.filter))
                progress = {"phase": Phase.RUNNING.value, "done": 0, "total": details.planned}
                plans.change(tx, row.id, details=str(details), **progress, **lives)
            return first

        return Work(self._changes, scope, details, dry_run=False) if context.db.write(take) else None

    def _begin(
        self,
        kind: str,
        wanted: Filter,
        options: dict[str, Any],
        ids: builtins.list[str] | None,
        by: str | None,
        dry_run: bool,
    ) -> Work:
        context = self._context
        context.db.require_queue(kind)
        now, plan_id, phase = context.db.now(), new_id(), Phase.PREVIEWING if dry_run else Phase.RUNNING
        outline = msgspec.to_builtins(wanted.outline())
        details = Details(kind, actor(by), now, now, outline, options, ids, has_values=bool(values_of(wanted)))

        def store(tx: Tx) -> None:
            plans.prune(tx, now)
            plans.add(tx, PlanRow(plan_id, phase.value, 0, 0, details=str(details), filter=None, **self._lives(now)))

        context.db.write(store)
        scope = (Previewed if dry_run else PlanScope)(context, wanted, plan_id, details)
        return Work(self._changes, scope, details, dry_run=dry_run)

    def _awaits_confirmation(self, row: PlanRow) -> bool:
        plan = self._public(row, False)
        if plan.dry_run and not plan.can_confirm:
            if plan.result is None:
                raise Conflict(f"Plan {row.id} cannot be confirmed, because its preview has not ended.")
            if plan.kind == "import":
                raise Conflict("A preview cannot fix the rows of a source; run the import itself.")
            if row.usable_until > self._context.clock.micros():
                raise Conflict(f"Plan {row.id} has nothing to {plan.kind}.")
            raise Conflict(f"Plan {row.id} has expired, or an erasure has touched it; make a new preview.")
        return plan.dry_run

    def _require_no_more(self, scope: PlanScope, previewed: Details) -> None:
        """A purge or an archival lists no jobs. But a tier may be back since the preview, or a policy have changed."""
        shown, fresh = previewed.read_result(), self._changes.perform(scope, previewed, dry_run=True)
        if isinstance(shown, ArchiveResult) and isinstance(fresh, ArchiveResult):
            if fresh.cutoffs != shown.cutoffs:
                raise Conflict("The policy has changed since this preview; make a new preview.")
        elif (jobs := reports.jobs_of(fresh)) > previewed.planned:
            raise Conflict(f"This would now purge {jobs:,} jobs, not {previewed.planned:,}; make a new preview.")

    def _run(self, work: Work, on_progress: OnProgress | None) -> Plan:
        work.run(on_progress)
        return self.get(work.id)

    def _row(self, tx: Tx, plan_id: PlanId, lock: bool = False) -> PlanRow:
        row = plans.get(tx, checked := parse_id(plan_id, "plan"), lock=lock)
        if row is None or row.expires_at <= self._context.clock.micros():
            raise NotFound(f"There is no plan {checked}; one is kept for a week, and the journal has what it changed.")
        return row

    def _public(self, row: PlanRow, decrypt: bool) -> Plan:
        wanted, now = None, self._context.clock.micros()
        with suppress(MissingKey):
            wanted = unseal(self._context.keyring, row) if decrypt and row.usable_until > now else None
        return to_plan(row, wanted, now)

    @staticmethod
    def _lives(now: int, usable: int = KEPT) -> dict[str, int]:
        return {"alive_until": now + LEASE, "usable_until": now + usable, "expires_at": now + KEPT}
