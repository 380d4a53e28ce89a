"""What a request with an idempotency key has made, so that the same request makes nothing more."""

import hashlib
from uuid import UUID

from sqlalchemy import delete, select

from afterwork.model.instants import SECOND
from afterwork.store.tables import request_keys
from afterwork.store.transaction import Tx

_KEPT = 86_400 * SECOND


def claim(tx: Tx, key: str, made: str, now: int) -> str:
    """The id that was first given with this key. A concurrent claim waits for the first one's commit."""
    digest = str(UUID(bytes=hashlib.sha256(key.encode(errors="backslashreplace")).digest()[:16]))
    tx.execute(tx.dialect.upsert(request_keys), {"id": digest, "made": made, "expires_at": now + _KEPT})
    return str(tx.scalar(select(request_keys.c.made).where(request_keys.c.id == digest).with_for_update()))


def withdraw(tx: Tx, made: str) -> None:
    tx.delete(request_keys, tx.column(select(request_keys.c.id).where(request_keys.c.made == made)))


def prune(tx: Tx, now: int) -> None:
    tx.execute(delete(request_keys).where(request_keys.c.expires_at <= now))
