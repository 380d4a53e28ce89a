"""The files in which an archive database keeps copies of the ledgers of the queues that use it."""

from sqlalchemy import delete, select

from afterwork.store.tables import ledger_copies as copies
from afterwork.store.transaction import Tx


def names(tx: Tx, prefix: str) -> list[str]:
    return tx.column(select(copies.c.name).where(copies.c.name > prefix, copies.c.name < prefix + "~"))


def read(tx: Tx, name: str) -> bytes | None:
    return tx.scalar(select(copies.c.content).where(copies.c.name == name))  # type: ignore[no-any-return]


def add(tx: Tx, name: str, content: bytes) -> None:
    tx.insert(copies, ("name", "content"), [(name, content)])


def remove(tx: Tx, name: str) -> None:
    tx.execute(delete(copies).where(copies.c.name == name))
