"""What a request with an idempotency key has made, so that the same request makes nothing more."""

import hashlib
from uuid import UUID

from sqlalchemy import delete, select, update

from afterwork.model.instants import SECOND
from afterwork.store.tables import request_keys
from afterwork.store.transaction import Tx

_KEPT = 86_400 * SECOND


def claim(tx: Tx, key: str, made: str, now: int) -> str:
    """The id that was first given with this key. A concurrent claim waits for the first one's commit."""
    digest = _digest(key)
    tx.execute(tx.dialect.upsert(request_keys), {"id": digest, "made": made, "expires_at": now + _KEPT})
    return str(tx.scalar(select(request_keys.c.made).where(request_keys.c.id == digest).with_for_update()))


def repoint(tx: Tx, key: str, made: str | None) -> None:
    """For a request that has changed something else, or with None nothing, so that it may be sent again."""
    same = request_keys.c.id == _digest(key)
    tx.execute(update(request_keys).where(same).values(made=made) if made else delete(request_keys).where(same))


def withdraw(tx: Tx, made: str) -> None:
    tx.delete(request_keys, tx.column(select(request_keys.c.id).where(request_keys.c.made == made)))


def prune(tx: Tx, now: int) -> None:
    tx.execute(delete(request_keys).where(request_keys.c.expires_at <= now))


def _digest(key: str) -> str:
    return str(UUID(bytes=hashlib.sha256(key.encode(errors="backslashreplace")).digest()[:16]))
