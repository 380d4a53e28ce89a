"""Unique keys: one unfinished job holds each, and a transaction that counts on that job keeps it from starting.

Such a transaction locks the key's row in `unique_keys`, never the job's. So it holds up no lease, outcome or other key.
SQLite needs no such rows, since its one writer keeps everything from starting.
"""

import hashlib
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from sqlalchemy import bindparam, cast, delete, func, insert, select, text

from afterwork.model.record import Record, decode_record
from afterwork.store.database import Database
from afterwork.store.dialects.base import Dialect
from afterwork.store.session import Plan
from afterwork.store.tables import State, jobs, unique_keys
from afterwork.store.transaction import Tx

Named = dict[str, Any]  # a row of `jobs`
Holders = dict[str, Record]  # by digest

_HOLDERS = select(jobs.c.unique_key, jobs.c.record, jobs.c.state)
_TAKE_UNUSED = (
    f"WITH made AS (INSERT INTO {unique_keys.name} SELECT unnest(%s::uuid[]) ON CONFLICT DO NOTHING RETURNING id) "
    "SELECT string_agg(uuid_send(id), '') FROM made"
)
# Release 0.1.0 may still be enqueueing, and it makes no row for a key.
_HELD_AMONG = f"SELECT unique_key FROM {jobs.name} WHERE unique_key = ANY(%s::text[])"
_UNLOCK = delete(unique_keys).where(unique_keys.c.id == bindparam("digest"))
_PRUNE_BATCH = 1000


def digest(unique_key: str) -> str:
    return hashlib.sha256(unique_key.encode()).hexdigest()[:32]


def add_plan(dialect: Dialect, rows: Sequence[Named], ours: Database | None) -> Plan[Holders]:
    """Adds the first row of each free key, and returns who holds each key. On a caller's connection, give `ours`."""
    # In key order, so that two batches cannot deadlock.
    first = {row["unique_key"]: row for row in reversed(rows)}
    waiting = dict(sorted(first.items()))
    if dialect.name == "mysql":
        return (yield from _add_under_locks(dialect, waiting, ours))
    holders: Holders = {}
    while waiting:
        yield from _share_locks(dialect, list(waiting))
        yield dialect.upsert(jobs), list(waiting.values())
        found = yield _HOLDERS.where(jobs.c.unique_key.in_(waiting)), None
        # An old snapshot may still show an earlier holder, beside the row that was just added.
        holders |= _decode(sorted(found, key=lambda row: waiting[row[0]]["record"] == bytes(row[1])))
        # A holder that finished between the two statements has freed its key.
        waiting = {key: row for key, row in waiting.items() if key not in holders}
    return holders


def take_unused(tx: Tx, digests: Collection[str], meanwhile: Callable[[], object]) -> set[str]:
    """Locks those keys that nobody has or is taking, whose jobs can then be added like any others. PostgreSQL only."""
    listed = [tx.dialect.id_list(sorted(digests))]  # in key order, as in `add_plan`
    with tx.dialect.pipeline(tx) as send:
        made, held = tx.driver.execute(_TAKE_UNUSED, listed), tx.driver.execute(_HELD_AMONG, listed)
        send()
        meanwhile()
    return set((made.fetchone()[0] or b"").hex(" ", 16).split()).difference(key for (key,) in held)


def lock_plan(dialect: Dialect, keys: Sequence[str], ours: Database | None) -> Plan[list[Record]]:
    """Keeps the holders of these keys from starting and other enqueues waiting, and returns the holders."""
    digests = [*map(digest, keys)]
    if dialect.concurrent_writers:
        yield dialect.upsert(unique_keys, replace=("id",)), [{"id": one} for one in digests]
    return [*(yield from _locked_holders(digests, ours if dialect.name == "mysql" else None)).values()]


def unlock_plan(keys: Sequence[str]) -> Plan[None]:
    """For keys that were locked, and that no job holds."""
    if keys:  # one by one, because for a list MariaDB may scan the table, and wait for others' keys
        yield _UNLOCK, [{"digest": digest(key)} for key in keys]


def commits_each_statement(ours: Database) -> Plan[bool]:
    """Whether the caller's connection does. Work of several statements then needs a transaction of ours."""
    if ours.dialect.name == "postgresql":
        first = yield select(func.txid_current()), None
        return first[0][0] != (yield select(func.txid_current()), None)[0][0]  # type: ignore[no-any-return]
    if ours.dialect.name == "mysql" and not (yield text("SELECT @@autocommit"), None)[0][0]:
        return False
    if ours.dialect.name == "sqlite" and ours.missing_migrations():  # it has just made the tables, and not committed
        return False
    # Neither tells whether a transaction was begun by hand, but others can see whether a row has committed.
    mark = secrets.token_hex(16)
    yield insert(unique_keys).values(id=mark), None
    committed = ours.read(lambda tx: _existing(tx, [mark]))
    yield delete(unique_keys).where(unique_keys.c.id == mark), None
    return bool(committed)


def counted_on(tx: Tx, keys: Iterable[str]) -> set[str]:
    """Those of the keys that an open transaction has met. It locks the others."""
    by_digest = {digest(key): key for key in keys}
    taken = by_digest.keys() - _lock_free(tx, by_digest)
    return {by_digest[one] for one in _existing(tx, taken)} if taken else set()


def free(tx: Tx, keys: Collection[str]) -> None:
    """Removes the rows of jobs that have ended. One that is locked is left for `prune`."""
    if keys and tx.dialect.concurrent_writers:
        tx.delete(unique_keys, _lock_free(tx, map(digest, keys)))


def rebuild(tx: Tx) -> None:
    """Makes the rows for jobs that came from another database."""
    tx.execute(delete(unique_keys))
    if tx.dialect.concurrent_writers:
        keys = select(cast(jobs.c.unique_key, unique_keys.c.id.type)).where(jobs.c.unique_key > "")
        tx.execute(insert(unique_keys).from_select(["id"], keys))


def prune(database: Database) -> None:
    query, after = select(unique_keys.c.id).order_by(unique_keys.c.id).limit(_PRUNE_BATCH), "0" * 32

    def work(tx: Tx) -> list[str]:
        page = _digests(tx.column(query.where(unique_keys.c.id > after)))
        locked = _lock_free(tx, set(page) - _held(tx, page))
        tx.delete(unique_keys, locked - _held(tx, locked))
        return page

    while len(page := database.write(work)) == _PRUNE_BATCH:
        after = page[-1]


def held(tx: Tx, keys: Iterable[str]) -> set[str]:
    by_digest = {digest(key): key for key in keys}
    return {by_digest[one] for one in _held(tx, by_digest)}


def _share_locks(dialect: Dialect, digests: list[str]) -> Plan[None]:
    while digests and dialect.concurrent_writers:
        yield dialect.upsert(unique_keys), [{"id": one} for one in digests]
        query = select(unique_keys.c.id).where(dialect.among(unique_keys.c.id, digests))
        locked = yield query.with_for_update(read=True), None
        digests = sorted(set(digests).difference(_digests(one for (one,) in locked)))


def _add_under_locks(dialect: Dialect, rows: dict[str, Named], ours: Database | None) -> Plan[Holders]:
    """For MySQL, which has no unique index here: the key's lock is what keeps a second job out."""
    holders = yield from _current_holders(list(rows), ours)
    # Only a caller has other rows that the job's run is to see.
    holders = {key: job for key, job in holders.items() if ours is None or job.status == "running"}
    if unsure := [key for key in rows if key not in holders]:
        yield dialect.upsert(unique_keys), [{"id": key} for key in unsure]
        holders |= yield from _locked_holders(unsure, ours)
    if new := [row for key, row in rows.items() if key not in holders]:
        yield insert(jobs), [row | {"key_unchecked": None} for row in new]
    return holders | {row["unique_key"]: decode_record(row["record"]) for row in new}


def _locked_holders(digests: list[str], ours: Database | None) -> Plan[Holders]:
    holders = yield from _current_holders(digests, ours)
    if ours and (unheld := [key for key in digests if key not in holders]):
        holders |= ours.read(lambda tx: _uncommitted_holders(tx, unheld))
    return holders


def _current_holders(digests: list[str], ours: Database | None) -> Plan[Holders]:
    query = _HOLDERS.where(jobs.c.unique_key.in_(digests))
    # Never on a caller's connection: its snapshot may be old, and at SERIALIZABLE a read locks rows and gaps.
    return _decode(ours.read(lambda tx: tx.rows(query)) if ours else (yield query, None))


def _uncommitted_holders(tx: Tx, digests: list[str]) -> Holders:
    """While a caller has the keys' locks, these can only be its own."""
    tx.dialect.run(tx, "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")  # for one statement
    return _decode(tx.rows(_HOLDERS.where(jobs.c.unique_key.in_(digests))))


def _lock_free(tx: Tx, digests: Iterable[str]) -> set[str]:
    query = tx.dialect.by_id(select(unique_keys.c.id).where(tx.among(unique_keys.c.id, digests)))
    return set(_digests(tx.column(query.with_for_update(skip_locked=True))))


def _existing(tx: Tx, digests: Iterable[str]) -> list[str]:
    return _digests(tx.column(select(unique_keys.c.id).where(tx.among(unique_keys.c.id, digests))))


def _held(tx: Tx, digests: Collection[str]) -> set[str]:
    return set(tx.column(select(jobs.c.unique_key).where(jobs.c.unique_key.in_(digests)))) if digests else set()


def _digests(ids: Iterable[object]) -> list[str]:
    return [str(one).replace("-", "") for one in ids]  # PostgreSQL keeps them as UUIDs


def _decode(rows: Iterable[Any]) -> Holders:
    holders = {}
    for key, line, state in rows:
        holders[key] = record = decode_record(bytes(line))
        record.status = "running" if state == State.CLAIMED else record.status
    return holders
