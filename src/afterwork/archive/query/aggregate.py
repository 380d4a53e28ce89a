"""Counts matching jobs, in all or by group."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.search import Search
from afterwork.archive.query.tally import count_unread, group_unread
from afterwork.model.error_groups import ENCRYPTED, OTHER, error_group_of
from afterwork.model.errors import MissingKey, SegmentDamaged, TierUnavailable
from afterwork.model.filter import Filter
from afterwork.model.gaps import Gaps
from afterwork.model.ids import as_uuid
from afterwork.model.instants import to_datetime
from afterwork.model.job import Status
from afterwork.model.keyring import Keyring
from afterwork.model.record import Record
from afterwork.model.results import Group
from afterwork.model.schedule import is_schedules
from afterwork.model.tally import Tally, merged
from afterwork.model.text import check_choice
from afterwork.store import catalog, finished, jobs
from afterwork.store.tables import State
from afterwork.store.transaction import Tx

_MOST_GROUPS = 10_000


def count(context: ArchiveContext, wanted: Filter, keyring: Keyring) -> int:
    if replace(wanted, queue=None, status=(), archived=None).is_empty:
        return context.db.snapshot(lambda tx: _count_without_reading(tx, wanted))
    if (total := count_unread(context, wanted)) is not None:
        return total
    search = Search(context, wanted, keyring=keyring)
    total = sum(1 for _ in search)
    search.require_all_read()
    return total


def group(context: ArchiveContext, wanted: Filter, keyring: Keyring, by: str, gaps: Gaps | None = None) -> list[Group]:
    by = check_choice(by, "group", ("error", "task", "queue", "status"))
    found = None
    with suppress(SegmentDamaged, TierUnavailable):  # the search then raises, or notes it in `gaps`
        found = None if by == "error" else group_unread(context, wanted, by)
    found = _group_by_search(context, wanted, keyring, by, gaps) if found is None else found
    ranked = sorted(found.items(), key=lambda pair: (-pair[1][0], pair[0]))
    if rest := [one for _, one in ranked[_MOST_GROUPS:] if OTHER not in found]:
        ranked[_MOST_GROUPS:] = [(OTHER, merged(rest))]
    groups = [
        Group(key, n, to_datetime(first), to_datetime(last), as_uuid(one)) for key, (n, first, last, one) in ranked
    ]
    return sorted(groups, key=lambda one: (-one.count, one.key))


def _group_by_search(
    context: ArchiveContext, wanted: Filter, keyring: Keyring, by: str, gaps: Gaps | None
) -> dict[str, Tally]:
    key_of: Callable[[Record], str | None] = lambda record: getattr(record, by)  # noqa: E731
    if by == "error":
        key_of = lambda record: _error_kind(record, keyring)  # noqa: E731
        wanted = replace(wanted, status=wanted.status or tuple(s.value for s in Status if s != Status.COMPLETED))
    search = Search(context, wanted, keyring=keyring, on_unread=gaps)
    found: dict[str, Tally] = {}
    for record, _, _ in search:
        if (key := key_of(record)) is not None:
            key = key if key in found or len(found) < _MOST_GROUPS else OTHER
            at = record.finished_at or record.created_at
            total, first, last, example = found.get(key, (0, at, at, ""))
            found[key] = total + 1, min(first, at), max(last, at), record.id if at >= last else example
    search.require_all_read()
    return found


def _error_kind(record: Record, keyring: Keyring) -> str | None:
    with suppress(MissingKey):
        return error_group_of(keyring.decrypt(record) if any(one.error for one in record.attempts) else record)
    return ENCRYPTED


def _count_without_reading(tx: Tx, wanted: Filter) -> int:
    counts: list[tuple[str, str, int]] = []
    if wanted.archived is not False:
        counts += [(row.queue, row.status, row.jobs) for row in catalog.totals(tx, with_schedules=True)]
    if wanted.archived is not True:
        counts += [(queue, status, n) for (queue, status), n in finished.counts(tx).items()]
        counts += [
            (queue, "running" if state == State.CLAIMED else "pending", n) for queue, state, n, _ in jobs.depths(tx)
        ]
    return sum(
        n
        for queue, status, n in counts
        if (queue == wanted.queue if wanted.queue else not is_schedules(queue))
        and (not wanted.status or status in wanted.status)
    )
