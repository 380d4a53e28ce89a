"""Tiers that are databases: the queue's own, and archive databases."""

from collections.abc import Iterable
from typing import ClassVar

from msgspec.structs import replace

from afterwork.archive.format.segment import Sealed
from afterwork.archive.tiers.base import Tier
from afterwork.model.errors import ConfigError, DatabaseError
from afterwork.model.job import LOCAL
from afterwork.model.segment import Segment
from afterwork.store import catalog, ledger_copies, migrations
from afterwork.store.database import Database
from afterwork.store.transaction import Tx


class ArchiveDatabase(Tier):
    """It keeps a catalog of what it holds, as any Afterwork database does, so it can be read alone."""

    failures: ClassVar[tuple[type[Exception], ...]] = (DatabaseError,)

    def __init__(self, name: str, database: Database, source: Database) -> None:
        super().__init__(name, database.label)
        self._database = database
        self._source = source

    def migrate(self, check_only: bool) -> int:
        with self.reaching():
            identity = self._stored_identity()
            if not check_only:
                return self._database.migrate("archive")
        return self._database.missing_migrations() if identity and identity.role == "archive" else 1

    def is_new(self) -> bool:
        with self.reaching():
            return self._stored_identity() is None

    def identify(self) -> str:
        self._require_file()
        with self.reaching():
            identity = self._stored_identity()
            if identity:
                self._database.read(lambda tx: migrations.refuse_live_work(tx, f"Tier {self.name} ({self.label})"))
        if identity is None or identity.role != "archive":
            raise ConfigError(f"Tier {self.name} ({self.label}) is not an archive; run `afterwork migrate`.")
        return identity.name

    def write(self, name: str, segments: Iterable[Sealed]) -> list[Segment]:
        written = []
        for sealed in segments:
            with self.reaching():
                self._database.write(lambda tx: self._store(tx, name, sealed))  # noqa: B023
            written.append(replace(sealed.header, tier=self.name, object=name))
        return written

    def read(self, header: Segment) -> bytes:
        self._require_file()
        with self.reaching():
            body = self._database.read(lambda tx: catalog.read_body(tx, header.id))
        if body is None:
            raise self.missing(header)
        return body

    def delete(self, name: str) -> None:
        with self.reaching():
            self._database.write(lambda tx: catalog.drop(tx, catalog.in_object(tx, LOCAL, name)))

    def sources(self) -> set[str]:
        return {name.partition("/")[0] for name in self._names("")}

    def objects(self, source: str) -> list[str]:
        return self._names(f"{source}/")

    def headers(self, name: str) -> list[Segment]:
        with self.reaching():
            found = self._database.read(lambda tx: catalog.in_object(tx, LOCAL, name))
        return [replace(header, tier=self.name) for header in found]

    def ledger_files(self, folder: str) -> list[str]:
        with self.reaching():
            return self._database.read(lambda tx: ledger_copies.names(tx, folder))

    def read_ledger_file(self, name: str) -> bytes | None:
        with self.reaching():
            return self._database.read(lambda tx: ledger_copies.read(tx, name))

    def write_ledger_file(self, name: str, content: bytes | None) -> None:
        with self.reaching():
            self._database.write(
                lambda tx: ledger_copies.remove(tx, name) if content is None else ledger_copies.add(tx, name, content)
            )

    def close(self) -> None:
        self._database.close()

    def _store(self, tx: Tx, name: str, sealed: Sealed) -> None:
        catalog.add(tx, [(replace(sealed.header, tier=LOCAL, object=name), sealed.segment_index)])
        catalog.add_body(tx, sealed.header.id, sealed.body)

    def _names(self, prefix: str) -> list[str]:
        with self.reaching():
            return [header.object for header in catalog.headers(self._database) if header.object.startswith(prefix)]

    def _require_file(self) -> None:
        if not self._database.dialect.exists():
            raise self.unavailable(f"{self.label} does not exist; if it is new, run `afterwork migrate`")

    def _stored_identity(self) -> migrations.Identity | None:
        identity, source = self._database.stored_identity(), self._source.stored_identity()
        if identity and source and identity.name == source.name:
            raise ConfigError(f"Tier {self.name} ({self.label}) is the queue's own database.")
        return identity


class LocalTier(ArchiveDatabase):
    """The queue's own database. Its headers are the catalog itself, so only bodies are written here."""

    failures = ()

    def __init__(self, database: Database) -> None:
        super().__init__(LOCAL, database, database)

    def folder_for(self, source: str, segment: Segment) -> str:
        return ""

    def identify(self) -> str:
        return self._database.identity.name

    def delete(self, name: str) -> None:
        self._database.write(lambda tx: catalog.drop_body(tx, name))

    def _store(self, tx: Tx, name: str, sealed: Sealed) -> None:
        catalog.add_body(tx, sealed.header.id, sealed.body)
