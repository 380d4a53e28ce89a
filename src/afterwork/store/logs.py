"""Operational logs. What a task logs is kept with its attempt instead."""

import logging
from collections.abc import Sequence
from uuid import UUID

from sqlalchemy import select

from afterwork.model.instants import to_datetime
from afterwork.model.status import LogEntry
from afterwork.store.tables import logs
from afterwork.store.transaction import Tx

Row = tuple[str, int, int, str, str, str | None]
_COLUMNS = ("id", "at", "level", "source", "message", "job_id")


def add(tx: Tx, rows: Sequence[Row]) -> None:
    tx.insert(logs, _COLUMNS, rows)


def find(
    tx: Tx,
    *,
    level: int,
    source: str | None,
    job_id: str | None,
    since: int | None,
    until: int | None,
    text: str | None,
    after: str | None,
    newest_first: bool,
    limit: int,
) -> list[LogEntry]:
    query = select(logs).where(logs.c.level >= level).limit(limit)
    query = query.order_by(*[column.desc() if newest_first else column for column in (logs.c.at, logs.c.id)])
    query = query.where(logs.c.source == source) if source else query
    query = query.where(logs.c.job_id == job_id) if job_id else query
    query = query if since is None else query.where(logs.c.at >= since)
    query = query if until is None else query.where(logs.c.at < until)
    query = query.where(logs.c.message.icontains(text, autoescape=True)) if text else query
    if after:
        # A line that is gone was pruned, so it was older than all that are left.
        at = tx.scalar(select(logs.c.at).where(logs.c.id == after)) or 0
        if newest_first:
            query = query.where(logs.c.at <= at, (logs.c.at < at) | (logs.c.id < after))
        else:
            query = query.where(logs.c.at >= at, (logs.c.at > at) | (logs.c.id > after))
    return [
        LogEntry(
            to_datetime(row.at),
            logging.getLevelName(row.level).lower(),
            row.source,
            row.message,
            row.job_id and UUID(row.job_id),
            UUID(row.id),
        )
        for row in tx.rows(query)
    ]


def delete_some(tx: Tx, before: int, limit: int) -> int:
    return tx.delete(logs, tx.column(select(logs.c.id).where(logs.c.at < before).order_by(logs.c.at).limit(limit)))
