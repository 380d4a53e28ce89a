"""The statements that add jobs, with the rows that say what they wait for. They run on any connection."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from msgspec.structs import astuple, replace
from sqlalchemy import Table

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.get import get_jobs
from afterwork.model.errors import Conflict, JobNotFound
from afterwork.model.ids import new_id
from afterwork.model.record import Record
from afterwork.queue import circles, debounce
from afterwork.store import batches, dependencies, jobs, limit_keys, parked, tables, unique_keys
from afterwork.store.batches import BatchRow
from afterwork.store.dependencies import Edge, Target
from afterwork.store.session import Plan, insert_plan
from afterwork.store.tables import State
from afterwork.store.transaction import Tx
from afterwork.store.waits import waits_of

_T = TypeVar("_T")
# PostgreSQL indexes copied rows 1,000 at a time. With a few more behind them, it need not wait for the end.
_ROWS_AT_ONCE = 2150
_KEY = jobs.COLUMNS.index("unique_key")
_UNFINISHED = Target(None)


def is_plain(record: Record) -> bool:
    """Whether one row is all that the job needs."""
    return not (record.limit_key or record.batch_id or record.debounce or _may_wait(record))


class Insertion:
    """For one transaction: ours, or without `tx` the caller's. `now` is given for jobs that run again."""

    def __init__(self, context: ArchiveContext, tx: Tx | None, now: int | None = None) -> None:
        self._context, self._tx, self._now = context, tx, now
        self._dialect, self._ours = context.db.dialect, None if tx else context.db
        self._targets: dict[str, Target] = {}
        self._joined: set[str] = set()  # batches that are stored already
        self._waiting: list[Record] = []
        self._placed: list[Record] = []  # in their keys
        self._announced: set[str] = set()  # lanes

    def add(self, records: Sequence[Record], new_batches: Sequence[BatchRow] = ()) -> Plan[Sequence[Record]]:
        """Returns what is stored for each: the new record, or the one that holds its unique key."""
        yield from self._find_targets(records, new_batches)
        self._check_members(records, new_batches)
        holders = yield from self._add_unique([one for one in records if one.unique_key and not one.debounce])
        yield from self._refuse_outside_holders(records, holders, bool(new_batches))
        for chunk in debounce.in_chunks(one for one in records if one.debounce):
            answers, new = yield from debounce.meet_plan(self._context, chunk, self._ours)
            met = yield from self._add_unique(new)
            holders |= {given: met.get(answer.id, answer) for given, answer in answers.items()}
        yield from self.stream([record for record in records if not record.unique_key])
        yield from self._count([one for one in records if one.batch_id and one.id not in holders], new_batches)
        return [
            self._as_stored(holders.get(one.id, one), one) if one.id in holders or _may_wait(one) else one
            for one in records
        ]

    def revive(self, records: Sequence[Record]) -> Plan[bool]:
        """Returns whether every unique key was free. A job that never started waits again for what it waited for."""
        holders = yield from self._add_unique([record for record in records if record.unique_key])
        yield from self.stream([record for record in records if not record.unique_key])
        return not holders

    def stream(self, records: Iterable[Record]) -> Plan[None]:
        """Adds jobs without unique keys as they are made, so that the database works meanwhile."""
        if records:
            yield from self._insert(tables.jobs, jobs.COLUMNS, self._rows(records))
        yield from self._link()

    def stream_unique(self, records: Iterable[Record]) -> Plan[dict[str, Record]]:
        """The same for jobs with unique keys. Returns what `_add_unique` does."""
        holders = yield from self._add_unique(records)
        yield from self._link()
        return holders

    def _find_targets(self, records: Sequence[Record], new_batches: Sequence[BatchRow]) -> Plan[None]:
        if not (wanted := {target for record in records for target in record.depends_on}):
            return
        found = dict.fromkeys(wanted.intersection([record.id for record in records]), _UNFINISHED)
        found |= {batch.id: Target(None, is_batch=True) for batch in new_batches}
        found |= yield from self._find_live(wanted - found.keys())
        if elsewhere := sorted(wanted - found.keys()):
            for job_id, (record, *_) in get_jobs(self._context, elsewhere).items():
                found[job_id] = Target(record.status if record.finished_at else None)
        for unknown in sorted(wanted - found.keys()):
            raise JobNotFound(f"There is no job or batch {unknown} to wait for, so nothing was enqueued.")
        self._targets = found

    def _find_live(self, ids: set[str]) -> Plan[dict[str, Target]]:
        # At SERIALIZABLE, MySQL would keep the rows and gaps that a caller reads locked.
        reads_lock = self._ours and self._dialect.name == "mysql"
        found = {} if reads_lock else (yield from dependencies.find_plan(self._dialect, ids))
        if self._ours and (unseen := ids - found.keys()):  # the caller's snapshot may be old
            found |= self._read(lambda tx: tx.run(dependencies.find_plan(tx.dialect, unseen)))
        if reads_lock and (unseen := ids - found.keys()):
            found |= self._read(lambda tx: dependencies.find_uncommitted(tx, unseen))
        return found

    def _check_members(self, records: Sequence[Record], new_batches: Sequence[BatchRow]) -> None:
        joined = {record.batch_id for record in records if record.batch_id} - {batch.id for batch in new_batches}
        for batch_id in self._read(lambda tx: batches.cancelled(tx, joined)) if joined else ():
            raise Conflict(f"Batch {batch_id} was cancelled, so it takes no more jobs.")
        # A single block has checked its own jobs.
        if (joined or len(new_batches) > 1) and any(record.batch_id and record.depends_on for record in records):
            circles.refuse_circle(records, self._read(lambda tx: {one: circles.followers(tx, [one]) for one in joined}))
        self._joined = joined

    def _read(self, work: Callable[[Tx], _T]) -> _T:
        """Never on the caller's connection."""
        return work(self._tx) if self._tx else self._context.db.read(work)

    def _add_unique(self, records: Iterable[Record]) -> Plan[dict[str, Record]]:
        """Returns the holder of each key that was met, by the id of the job that was left out."""
        holders: dict[str, Record] = {}
        chunks = _Chunks(self._rows(records))
        while chunk := chunks.take():
            rows = [dict(zip(jobs.COLUMNS, row, strict=True)) for row in self._add_with_unused_keys(chunk, chunks)]
            found = yield from unique_keys.add_plan(self._dialect, rows, self._ours)
            holders |= {row["id"]: holder for row in rows if (holder := found[row["unique_key"]]).id != row["id"]}
        for added in (self._waiting, self._placed):
            added[:] = [record for record in added if record.id not in holders]
        return holders

    def _add_with_unused_keys(self, rows: list[jobs.Row], following: "_Chunks") -> list[jobs.Row]:
        """A quicker way for the usual case. Returns the rows that it left."""
        if not self._tx or self._dialect.name != "postgresql" or len(rows) == 1:
            return rows
        unused = unique_keys.take_unused(self._tx, [row[_KEY] for row in rows], following.make_half)
        left: list[jobs.Row] = []

        def new() -> Iterator[jobs.Row]:
            for row in rows:
                if row[_KEY] in unused:
                    unused.remove(row[_KEY])
                    yield row
                else:
                    left.append(row)
            following.make_half()

        if not unused:
            return rows
        self._tx.insert(tables.jobs, jobs.COLUMNS, new())
        return left

    def _refuse_outside_holders(
        self, records: Sequence[Record], holders: dict[str, Record], in_block: bool
    ) -> Plan[None]:
        """A batch that left such a job out could finish before that work is done."""
        for record in [record for record in records if record.id in holders] if holders else ():
            if in_block or record.batch_id not in (None, holders[record.id].batch_id):
                if self._ours:  # the caller may yet commit
                    yield from jobs.remove_plan([one.id for one in records if one.unique_key and one.id not in holders])
                raise Conflict(
                    f"Job {holders[record.id].id}, which is not in the batch, holds the unique key "
                    f"{record.unique_key!r}, so nothing was enqueued."
                )

    def _rows(self, records: Iterable[Record]) -> Iterator[jobs.Row]:
        to_row, revived_at, joined = jobs.to_row, self._now, self._joined
        for place, record in enumerate(records):
            now = revived_at or record.created_at
            row = to_row(record, now, place)
            if record.limit_key or record.batch_id in joined or _may_wait(record):
                row = self._park(record, row, now)
            yield row

    def _park(self, record: Record, row: jobs.Row, now: int) -> jobs.Row:
        held = self._unmet(record) or record.lacks_approval or record.starts_when == "failed"
        # A batch may be cancelled before its new member has committed, so a worker looks at that first.
        if (held and not record.attempts) or record.batch_id in self._joined:
            self._waiting.append(record)
            self._placed += [record] if record.ordered else []
            return parked.park(row, State.WAITING, now)
        if not record.limit_key:
            return row
        self._placed.append(record)
        # One job announces its whole lane, unless its unique key may yet keep it out.
        if (lane := limit_keys.lane_of(record)) in self._announced:
            return parked.park(row, State.BLOCKED, None)
        self._announced.update(() if record.unique_key else [lane])
        return parked.park(row, State.BLOCKED, now)

    def _link(self) -> Plan[None]:
        edges = [
            Edge(new_id(), record.id, target_id, target.outcome)
            for record in self._waiting
            for target_id, target in self._unmet(record).items()
        ]
        if edges:
            yield from self._insert(tables.dependencies, Edge._fields, edges)
        if self._placed:
            places = [
                limit_keys.place_row(one, one.run_at or one.created_at) for one in self._placed if not one.ordered
            ]
            places += yield from self._places_in_order([record for record in self._placed if record.ordered])
            yield from self._insert(tables.key_places, limit_keys.PLACE_COLUMNS, places)

    def _places_in_order(self, records: Sequence[Record]) -> Plan[list[tuple[str, str, str, int]]]:
        """At the back of the key, unless that is behind a job which waits for them."""
        if not records:
            return []
        back, rows = (yield from limit_keys.next_place_plan(self._dialect, self._context.clock, records)), []
        awaited = {one.id: one for one in records if self._now or one.batch_id in self._joined}
        ahead = self._read(lambda tx: circles.places_ahead(tx, [*awaited.values()])) if awaited else {}
        for record in records:
            back += bool(record.depends_on)  # so that there is a place just before it
            place = ahead.get(limit_keys.lane_of(record), back) if record.id in awaited else back
            rows.append(limit_keys.place_row(record, place))
        return rows

    def _count(self, members: Sequence[Record], new_batches: Sequence[BatchRow]) -> Plan[None]:
        totals = Counter([record.batch_id for record in members])
        if rows := [replace(batch, total=totals.pop(batch.id, 0)) for batch in new_batches]:
            for row in rows:
                row.conclude(row.created_at)
            yield from self._insert(tables.batches, batches.COLUMNS, [*map(astuple, rows)])
        if additions := [(new_id(), batch_id, added) for batch_id, added in totals.items()]:
            yield from self._insert(tables.batch_additions, batches.ADDITION_COLUMNS, additions)

    def _unmet(self, record: Record) -> dict[str, Target]:
        targets = {target_id: self._targets.get(target_id, _UNFINISHED) for target_id in record.depends_on}
        return {target_id: target for target_id, target in targets.items() if target.outcome != "completed"}

    def _as_stored(self, stored: Record, given: Record) -> Record:
        return replace(stored, waiting_for=waits_of(stored, self._unmet(stored))) if stored.id == given.id else stored

    def _insert(self, table: Table, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Plan[None]:
        if self._tx:
            self._tx.insert(table, columns, rows)
        else:
            yield from insert_plan(table, columns, rows)


class _Chunks:
    """Rows in lists, of which the next can be made while the database works on the last."""

    def __init__(self, rows: Iterator[jobs.Row]) -> None:
        self._rows = rows
        self._next: list[jobs.Row] = []

    def make_half(self) -> None:
        self._next += islice(self._rows, _ROWS_AT_ONCE // 2)

    def take(self) -> list[jobs.Row]:
        chunk, self._next = self._next, []
        return [*chunk, *islice(self._rows, _ROWS_AT_ONCE - len(chunk))]


def _may_wait(record: Record) -> bool:
    return bool(record.depends_on or record.needs_approval or record.starts_when == "failed")
