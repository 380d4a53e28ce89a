"""Single values that belong to the whole database."""

import msgspec
from sqlalchemy import delete, select, update

from afterwork.store.tables import meta
from afterwork.store.transaction import Tx

# These describe one database. Every other value goes with the queue when that moves.
_OF_THE_DATABASE = meta.c.name.in_(("role", "version", "oldest_version", "oldest_release", "moved_to", "moved_from"))


def get(tx: Tx, name: str) -> str | None:
    return tx.scalar(select(meta.c.value).where(meta.c.name == name))  # type: ignore[no-any-return]


def put(tx: Tx, name: str, value: str) -> None:
    tx.execute(tx.dialect.upsert(meta, replace=("value",)), {"name": name, "value": value})


def of_the_queue(tx: Tx) -> dict[str, str]:
    return dict(tx.rows(select(meta.c.name, meta.c.value).where(~_OF_THE_DATABASE)))


def replace_of_the_queue(tx: Tx, values: dict[str, str]) -> None:
    tx.execute(delete(meta).where(~_OF_THE_DATABASE))
    tx.insert(meta, ("name", "value"), values.items())


def returned(tx: Tx) -> dict[str, int]:
    """By tier, the latest `archived_at` of a job that came back from there to be rewritten."""
    return msgspec.json.decode(get(tx, "returned") or "{}", type=dict[str, int])


def note_returned(tx: Tx, tier: str, archived_at: int) -> None:
    if returned(tx).get(tier, archived_at - 1) < archived_at:
        lock_for_adding_history(tx)
        marks = returned(tx)
        marks[tier] = max(archived_at, marks.get(tier, archived_at))
        put(tx, "returned", msgspec.json.encode(marks).decode())


def lock_for_adding_history(tx: Tx) -> None:
    """Imports and reconciles take turns, so that two of them cannot both add one job."""
    tx.execute(update(meta).where(meta.c.name == "role").values(value=meta.c.value))
