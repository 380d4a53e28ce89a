"""Brings a database to the schema that this release uses, and tells whether this release may use it.

A migration has `apply`, and names the oldest schema version and release that can work beside it. MySQL commits each
statement alone, so every step must be repeatable after a crash.
"""

from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import select, update

from afterwork.model.errors import ConfigError, Conflict, NotMigrated, UnsupportedFormat
from afterwork.model.status import WorkerInfo
from afterwork.store.dialects.base import Dialect
from afterwork.store.migrations import version1, version2
from afterwork.store.session import Plan
from afterwork.store.tables import finished, jobs, meta, schedules, segments, workers
from afterwork.store.transaction import Tx

Role = Literal["queue", "archive"]

MIGRATIONS = [version1, version2]
VERSION = len(MIGRATIONS)

_NO_QUEUE = {
    "moving": "is being moved to another database (`afterwork move` ends or cancels that)",
    "moved": "has handed its queue to another database",
    "arriving": "is the target of an `afterwork move` that has not ended",
}


class Identity(NamedTuple):
    version: int
    role: str
    name: str  # unique to this database; the names of its objects in other tiers begin with it
    oldest_version: int
    oldest_release: str

    def require_queue(self, label: str, action: str) -> None:
        if self.role != "queue":
            raise Conflict(f"{label} {_NO_QUEUE.get(self.role, 'is an archive database')}, so it refuses to {action}.")


def read_identity(dialect: Dialect) -> Plan[Identity | None]:
    if not (yield dialect.find_column(meta.name, "name"), None):
        return None
    rows = yield select(meta.c.name, meta.c.value).where(meta.c.name.in_(Identity._fields)), None
    if not (values := dict(map(tuple, rows))):
        return None
    version, oldest = int(values["version"]), int(values.get("oldest_version") or values["version"])
    return Identity(version, values["role"], values["name"], oldest, values.get("oldest_release", "a newer release"))


def not_migrated(label: str) -> NotMigrated:
    return NotMigrated(f"{label} does not have Afterwork's current tables; run `afterwork migrate`.")


def require_current(identity: Identity | None, label: str) -> Identity:
    refuse_newer(identity, label)
    if identity is None or identity.version < VERSION:
        raise not_migrated(label)
    return identity


def upgrade(dialect: Dialect, role: str, label: str) -> Plan[int]:
    """Applies the missing migrations, and returns how many there were."""
    identity = yield from read_identity(dialect)
    refuse_newer(identity, label)
    done = identity.version if identity else 0
    if 0 < done < VERSION and (names := (yield from outdated_workers(dialect))):
        raise NotMigrated(
            f"{label} cannot be migrated beside workers of an older release ({', '.join(names[:5])}); stop them, "
            "and run `afterwork migrate`. A killed worker counts as alive until 10 seconds after its lease."
        )
    for version, migration in enumerate(MIGRATIONS[done:], done + 1):
        yield from migration.apply(dialect, role)
        yield from _store(dialect, version=str(version))
    return max(0, VERSION - done)


def announce(dialect: Dialect) -> Plan[bool]:
    """Tells the processes that cannot work beside the coming schema to stop. Returns whether there may be any."""
    identity, last = (yield from read_identity(dialect)), MIGRATIONS[-1]
    if identity is None or not 1 < identity.version < last.OLDEST_VERSION:  # version 1 never looks
        return False
    yield from _store(dialect)
    return True


def outdated_workers(dialect: Dialect) -> Plan[list[str]]:
    rows = yield select(workers.c.details).where(workers.c.expires_at >= dialect.now), None
    alive = [msgspec.json.decode(details, type=WorkerInfo) for (details,) in rows]
    return [worker.name for worker in alive if worker.schema_version < MIGRATIONS[-1].OLDEST_VERSION]


def _store(dialect: Dialect, **more: str) -> Plan[None]:
    oldest = {"oldest_version": str(MIGRATIONS[-1].OLDEST_VERSION), "oldest_release": MIGRATIONS[-1].OLDEST_RELEASE}
    for name, value in (oldest | more).items():
        yield dialect.upsert(meta, replace=("value",)), [{"name": name, "value": value}]


def migrate(tx: Tx, role: Role, label: str) -> int:
    with tx.dialect.migration_lock(tx):
        identity, steps = tx.run(read_identity(tx.dialect)), tx.run(upgrade(tx.dialect, role, label))
        if identity and identity.role == "queue" and role == "archive":
            refuse_live_work(tx, label)
            if any(tx.rows(select(table.c.id).limit(1)) for table in (finished, segments)):
                raise ConfigError(f"{label} is the database of another queue, so it cannot be an archive.")
            tx.execute(update(meta).where(meta.c.name == "role").values(value=role))
        return steps


def refuse_live_work(tx: Tx, label: str) -> None:
    if tx.rows(select(jobs.c.id).limit(1)):
        raise ConfigError(f"{label} holds unfinished jobs, so it cannot be an archive.")
    if tx.rows(select(schedules.c.name).where(schedules.c.terminated.is_(None)).limit(1)):
        raise ConfigError(f"{label} holds active schedules, so it cannot be an archive.")


def refuse_newer(identity: Identity | None, label: str) -> None:
    if identity and identity.oldest_version > VERSION:
        raise UnsupportedFormat(
            f"{label} needs schema version {identity.oldest_version}, but this release knows up to {VERSION}; "
            f"upgrade Afterwork to {identity.oldest_release}."
        )
