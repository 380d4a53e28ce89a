"""The keys that have unfinished jobs, and each such job's place in its key.

A key's jobs stand in lanes, one for each task, queue and priority, so that a paused queue holds up no other. An
ordered key has a single lane. Only the job table says which of a key's jobs are running, so no slot can leak.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import BigInteger, Integer, Text, bindparam, select, text, update

from afterwork.model.chunks import chunks
from afterwork.model.clock import Clock
from afterwork.model.record import Record
from afterwork.store.dialects.base import Compiled, Dialect
from afterwork.store.heads import CLAIMED
from afterwork.store.session import Plan
from afterwork.store.statements import Statement
from afterwork.store.tables import jobs, jobs_by_turn, key_places, keys_by_due, limit_keys, places_by_lane
from afterwork.store.transaction import Tx

PLACE_COLUMNS = ("id", "key_id", "lane", "place")

_LANES_PER_QUERY = 400  # SQLite joins at most 500 queries


class Window(Struct, array_like=True, frozen=True, gc=False):
    """How many of a lane's jobs are let into their queue."""

    jobs: int = 1
    counts_running: bool = True


class KeyRow(Struct, gc=False):
    id: str
    name: str | None
    lanes: dict[str, Window]
    next_start: int | None
    due_at: int | None  # when to look at it again, though none of its jobs has moved
    changed: bool = False


_decode_lanes = msgspec.json.Decoder(dict[str, Window]).decode


@lru_cache(1 << 14)
def digest(*parts: object) -> str:
    found = hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()
    return f"{found[:8]}-{found[8:12]}-{found[12:16]}-{found[16:20]}-{found[20:32]}"


def key_of(record: Record) -> str:
    return digest(record.limit_key)


def lane_of(record: Record) -> str:
    return key_of(record) if record.ordered else digest(record.limit_key, record.task, record.queue, record.priority)


def place_row(record: Record, place: int) -> tuple[str, str, str, int]:
    return record.id, key_of(record), lane_of(record), place


def next_place_plan(dialect: Dialect, clock: Clock, ordered: Iterable[Record]) -> Plan[int]:
    """For ordered keys. It comes from one clock, however many machines enqueue. SQLite's one writer can count."""
    if dialect.concurrent_writers:
        return clock.offset + int((yield select(dialect.now), None)[0][0])
    last = f"SELECT MAX(place) FROM {key_places.name} WHERE lane = value"
    lanes = msgspec.json.encode({*map(lane_of, ordered)}).decode()
    rows = yield text(f"SELECT MAX(({last})) FROM json_each(:lanes)"), {"lanes": lanes}
    return max(clock.micros(), int(rows[0][0] or 0) + 1)


def add_places(tx: Tx, records: Sequence[Record], now: int) -> None:
    if records:
        tx.insert(key_places, PLACE_COLUMNS, [place_row(record, max(record.run_at or 0, now)) for record in records])


def move_plan(places: Sequence[tuple[Record, int]]) -> Plan[None]:
    """A job that is due at another time takes another place, unless its key is ordered."""
    moved = [{"job_id": record.id, "at": at} for record, at in places if record.limit_key and not record.ordered]
    if moved:
        statement = update(key_places).where(key_places.c.id == bindparam("job_id"))
        yield statement.values(place=bindparam("at", type_=BigInteger)), moved


def first_places(tx: Tx, job_ids: Collection[str]) -> dict[str, int]:
    """Of these jobs, in each lane."""
    query = select(key_places.c.lane, key_places.c.place).where(tx.among(key_places.c.id, job_ids))
    return dict(sorted(map(tuple, tx.rows(query)), reverse=True)) if job_ids else {}


def remove_places(tx: Tx, job_ids: Iterable[str]) -> None:
    tx.delete(key_places, job_ids)


def lock(tx: Tx, ids: Collection[str]) -> dict[str, KeyRow]:
    """Makes the rows that are missing. It locks in the order of the ids, which keeps workers from deadlocking."""
    rows = _lock(tx, ids)
    while len(rows) < len(ids):
        missing = sorted(set(ids).difference(row[0] for row in rows))
        tx.dialect.add_ids(tx, limit_keys, missing)
        rows = [*rows, *_lock(tx, missing)]
    return {one: KeyRow(one, name, _decode_lanes(lanes or "{}"), *times) for one, name, lanes, *times in rows}


def save(tx: Tx, keys: Sequence[KeyRow]) -> None:
    """The caller holds the locks."""
    encode = msgspec.json.encode
    rows = [
        {"id": k.id, "name": k.name, "lanes": encode(k.lanes).decode(), "next_start": k.next_start, "due_at": k.due_at}
        for k in keys
    ]
    if rows and tx.dialect.name == "postgresql":
        _save_all.run(tx, rows=encode(rows).decode())
    elif rows:
        tx.execute(tx.dialect.upsert(limit_keys, replace=("name", "lanes", "next_start", "due_at")), rows)


def remove(tx: Tx, ids: Iterable[str]) -> None:
    tx.delete(limit_keys, ids)


def due(tx: Tx, now: int, limit: int) -> list[str]:
    return tx.column(
        tx.dialect.using(select(limit_keys.c.id), keys_by_due).where(limit_keys.c.due_at <= now).limit(limit)
    )


def running(tx: Tx, but_for: int = -1) -> dict[str, set[str]]:
    """The claimed jobs of every key, but for those with this token."""
    found: dict[str, set[str]] = {}
    for job_id, key_id in _claimed.run(tx, but_for=but_for):
        if key_id:
            found.setdefault(key_id, set()).add(job_id)
    return found


def fronts(tx: Tx, lanes: Iterable[str], limit: int) -> dict[str, list[str]]:
    """The first jobs of each lane that has any, in their order."""
    found: dict[str, list[str]] = {}
    rows = _fronts(tx, lanes, limit=limit) if tx.dialect.name == "postgresql" else _fronts_one_by_one(tx, lanes, limit)
    for _, job_id, lane in sorted(rows):
        found.setdefault(lane, []).append(job_id)
    return found


def _fronts_one_by_one(tx: Tx, lanes: Iterable[str], limit: int) -> list[Any]:
    """MariaDB and SQLite have no lateral join."""
    hint = f"FORCE INDEX ({places_by_lane.name})" if tx.dialect.name == "mysql" else ""
    front = (
        f"SELECT place, id, lane FROM {key_places.name} {hint} WHERE lane = '{{}}' ORDER BY place, id LIMIT {limit:d}"
    )
    rows: list[Any] = []
    for some in chunks(lanes, _LANES_PER_QUERY):
        sql = " UNION ALL ".join(f"SELECT * FROM ({front.format(lane)}) AS front" for lane in some)
        rows += tx.dialect.fetch(tx, Compiled(sql, {}), {})
    return rows


@Statement
def _fronts(_: Dialect) -> Any:
    front = f"SELECT place, id, lane FROM {key_places.name} WHERE lane = wanted ORDER BY place, id LIMIT :limit"
    query = text(f"SELECT front.* FROM unnest(CAST(:ids AS uuid[])) AS wanted, LATERAL ({front}) AS front")
    return query.bindparams(bindparam("ids", type_=Text), bindparam("limit", type_=Integer))


@Statement
def _save_all(_: Dialect) -> Any:
    rows = f"SELECT * FROM json_populate_recordset(CAST(NULL AS {limit_keys.name}), CAST(:rows AS json))"
    changes = ", ".join(f"{name} = excluded.{name}" for name in limit_keys.c.keys()[1:])
    statement = text(f"INSERT INTO {limit_keys.name} {rows} ON CONFLICT (id) DO UPDATE SET {changes}")
    return statement.bindparams(bindparam("rows", type_=Text))


@Statement
def _lock(dialect: Dialect) -> Any:
    query = dialect.by_id(select(limit_keys)).where(dialect.among_listed(limit_keys.c.id, "ids"))
    return query.order_by(limit_keys.c.id).with_for_update()


@Statement
def _claimed(dialect: Dialect) -> Any:
    # A subquery, because the planner might start a join from the places, of which there may be millions.
    key_id = select(key_places.c.key_id).where(key_places.c.id == jobs.c.id).scalar_subquery()
    return dialect.using(
        select(jobs.c.id, key_id).where(CLAIMED, jobs.c.claim_token != bindparam("but_for", type_=BigInteger)),
        jobs_by_turn,
    )
