"""Which keys have the most unfinished jobs. It counts in the index of lanes, and reads one job for each key."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import func, select

from afterwork.model.status import KeyInfo
from afterwork.store import limit_keys, lookup, tables
from afterwork.store.tables import key_places, places_by_lane
from afterwork.store.transaction import Tx

# A key may have several lanes, so more of them are ranked than there are keys to list.
_SPARE_LANES = 200


def fullest(tx: Tx, limit: int) -> list[KeyInfo]:
    size = func.count().label("size")
    sizes = tx.dialect.using(select(key_places.c.lane, size), places_by_lane).group_by(key_places.c.lane)
    lanes = dict(tx.rows(sizes.order_by(size.desc(), key_places.c.lane).limit(limit + _SPARE_LANES)))
    if not lanes:
        return []
    firsts = [ids[0] for ids in limit_keys.fronts(tx, lanes, 1).values()]
    jobs, examples = Counter[str](), {}
    for job_id, key_id, lane in _by_ids(tx, key_places, firsts, "key_id", "lane"):
        jobs[key_id] += lanes[lane]
        examples[key_id] = job_id
    keys = _by_ids(tx, tables.limit_keys, jobs, "lanes")
    small = {lane: key_id for key_id, its in keys for lane in msgspec.json.decode(its or "{}") if lane not in lanes}
    for lane, count in tx.rows(sizes.where(tx.among(key_places.c.lane, small))) if small else ():
        jobs[small[lane]] += count
    chosen = sorted(jobs, key=lambda key_id: (-jobs[key_id], key_id))[:limit]
    # From a job, because a key has no row until a worker has seen it.
    names = {record.id: record.limit_key for record, _ in lookup.rows_by_id(tx, [examples[one] for one in chosen])}
    busy = Counter({key_id: len(ids) for key_id, ids in limit_keys.running(tx).items()})
    return [KeyInfo(str(names[examples[one]]), jobs[one] - busy[one], busy[one]) for one in chosen]


def _by_ids(tx: Tx, table: Any, ids: Iterable[str], *columns: str) -> list[Any]:
    return list(tx.rows(select(table.c.id, *table.c[columns]).where(tx.among(table.c.id, ids))))
