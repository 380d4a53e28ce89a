"""Which workers are alive."""

import msgspec
from sqlalchemy import delete, select

from afterwork.model.results import WorkerInfo
from afterwork.store.tables import workers
from afterwork.store.transaction import Tx


def check_in(tx: Tx, worker: WorkerInfo, valid_for: int) -> None:
    row = {"name": worker.name, "details": msgspec.json.encode(worker).decode()}
    statement = tx.dialect.upsert(workers, replace=("expires_at", "details"))
    tx.execute(statement.values(expires_at=tx.dialect.now + valid_for), row)  # type: ignore[attr-defined]


def check_out(tx: Tx, name: str) -> None:
    tx.execute(delete(workers).where((workers.c.name == name) | (workers.c.expires_at < tx.dialect.now)))


def alive(tx: Tx) -> list[WorkerInfo]:
    query = select(workers.c.details).where(workers.c.expires_at >= tx.dialect.now).order_by(workers.c.name)
    return [msgspec.json.decode(details, type=WorkerInfo) for details in tx.column(query)]
