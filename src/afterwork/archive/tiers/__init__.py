"""The configured tiers."""

import os
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import partial

from afterwork.archive.format import codec
from afterwork.archive.tiers import custody
from afterwork.archive.tiers.base import Tier
from afterwork.archive.tiers.database import ArchiveDatabase, LocalTier
from afterwork.context import Context
from afterwork.model.errors import AfterworkError, ConfigError, TierUnavailable, needs_extra
from afterwork.model.job import LOCAL
from afterwork.model.record import Record, decode_record, lines_of
from afterwork.model.segment import Segment
from afterwork.store import catalog, garbage
from afterwork.store.database import Database
from afterwork.store.ledger_opening import ensure_open

# For how many seconds a tier that was found to be ours is written to without asking again.
_TRUSTED = 5.0


class Tiers:
    def __init__(self, context: Context) -> None:
        self._context = context
        # By process, because a forked child must not share a connection to a bucket with its parent.
        self._open: dict[tuple[int, str], Tier] = {}
        self._synced_at: dict[str, float] = {}

    def __getitem__(self, name: str) -> Tier:
        key = os.getpid(), name
        if key not in self._open:
            self._open[key] = self._make(name)
        return self._open[key]

    def remote(self) -> Iterator[Tier]:
        return (self[name] for name in self._context.settings.tiers if name != LOCAL)

    def plain(self, header: Segment) -> bytes:
        """A segment's uncompressed body, checked against its header."""
        return codec.verified(header, codec.decompress(header, self[header.tier].read(header)))

    def records(self, header: Segment) -> list[Record]:
        """A segment's jobs, without the removed ones."""
        removed = set(header.removed)
        return [record for record in map(decode_record, lines_of(self.plain(header))) if record.id not in removed]

    def migrate(self, check_only: bool) -> dict[str, int]:
        """Returns the steps that each tier took, or needs."""
        totals = [] if check_only else self._context.db.read(lambda tx: catalog.totals(tx, with_schedules=True))
        for tier in self.remote():
            if any(row.tier == tier.name for row in totals) and tier.is_new():
                raise ConfigError(
                    f"Tier {tier.name} should hold jobs, but {tier.label} is empty; restore it, or mend its URL. "
                    f"If it is lost for good, run `{custody.RECONCILE} --forget-missing`, "
                    f"and if this database is a copy, `{custody.RECONCILE} --as-copy`."
                )
        return {tier.name: tier.migrate(check_only) for tier in self.remote()}

    def check(self) -> dict[str, TierUnavailable]:
        """Refuses a configuration that could lose data. Returns the tiers that cannot be reached now."""
        self._refuse_dropped()
        unreachable, names = {}, {self._context.db.identity.name: LOCAL}
        for tier in self.remote():
            try:
                same = names.setdefault(tier.identify(), tier.name)
            except TierUnavailable as error:
                unreachable[tier.name] = error
            else:
                if same != tier.name:
                    raise ConfigError(f"The tiers {same} and {tier.name} are the same place.")
        return unreachable

    def sync(self, without: Container[str] = ()) -> dict[str, TierUnavailable]:
        """Copies the ledger to every tier, and returns those that cannot be reached.

        If any tier is not this database's to change, it raises `OutOfStep` and writes to none.
        """
        return self._sync([name for name in self._context.settings.tiers if name != LOCAL and name not in without])

    def try_sync(self) -> None:
        """For a change that stands in any case. If the tiers cannot learn of it now, the next pass says why."""
        with suppress(AfterworkError):
            self.sync()

    def writable(self, name: str, *, deleting: bool = False) -> Tier:
        """The tier, if it is this database's. Before a deletion it always gets the entries that allow it."""
        if name != LOCAL and (deleting or time.monotonic() > self._synced_at.get(name, -_TRUSTED) + _TRUSTED):
            for error in self._sync([name]).values():
                raise error
        return self[name]

    def _sync(self, names: list[str]) -> dict[str, TierUnavailable]:
        database, unreachable, copies = self._context.db, {}, []
        for name in names:
            self._synced_at.pop(name, None)
        ensure_open(database)
        custody.require_not_reconciling(database)
        for name in names:
            try:
                copies.append(custody.require_own(database, self[name]))
            except TierUnavailable as error:
                unreachable[name] = error
            except custody.Behind:
                database.write(partial(custody.set_behind, tier=name))
                raise
        custody.require_not_behind(database, [copy.tier.name for copy in copies])
        for copy in copies:
            try:
                custody.publish(database, copy)
                self._synced_at[copy.tier.name] = time.monotonic()
            except TierUnavailable as error:
                unreachable[copy.tier.name] = error
        return unreachable

    def close(self) -> None:
        self._synced_at.clear()
        for key in [key for key in self._open if key[0] == os.getpid()]:
            self._open.pop(key).close()

    def _refuse_dropped(self) -> None:
        totals, trash = self._context.db.read(lambda tx: (catalog.totals(tx, with_schedules=True), garbage.entries(tx)))
        in_use = {row.tier for row in totals} | {entry.tier for entry in trash if entry.replaces is None}
        for name in sorted(in_use - self._context.settings.tiers.keys()):
            raise ConfigError(f"Tier {name} still holds data, but the configuration has no [tiers.{name}].")

    def _make(self, name: str) -> Tier:
        context = self._context
        if name == LOCAL:
            return LocalTier(context.db)
        if name not in context.settings.tiers:
            raise TierUnavailable(f"Tier {name} is unavailable: the configuration has no [tiers.{name}].")
        url = context.settings.tiers[name].url
        if isinstance(url, ConfigError):
            raise ConfigError(*url.args)
        try:
            if "://" not in url:
                raise ConfigError("A tier's URL is a database's, or like file:///full/path or s3://bucket/prefix.")
            if url.lower().startswith(("gs:", "gcs:", "az:", "abfs", "wasb")):
                raise ConfigError(
                    f"{url.partition(':')[0]}:// is not supported; use the store's S3 interface, as in "
                    "s3://bucket/prefix?endpoint=URL, or mount it as a folder."
                )
            if url.lower().startswith(("file:", "s3:")):
                with needs_extra("parquet", "A Parquet tier"):
                    from afterwork.archive.tiers.parquet import ParquetTier
                return ParquetTier(name, url)
            return ArchiveDatabase(name, Database(url, context.clock, "archive"), context.db)
        except ConfigError as error:
            raise type(error)(f"[tiers.{name}] {error}") from None
