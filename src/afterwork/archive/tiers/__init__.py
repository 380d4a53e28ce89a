"""The configured tiers."""

import os
from collections.abc import Iterator

from afterwork.archive.format import codec
from afterwork.archive.tiers.base import Tier
from afterwork.archive.tiers.database import ArchiveDatabase, LocalTier
from afterwork.context import Context
from afterwork.model.errors import ConfigError, TierUnavailable, needs_extra
from afterwork.model.job import LOCAL
from afterwork.model.record import Record, decode_record, lines_of
from afterwork.model.segment import Segment
from afterwork.store import catalog, garbage
from afterwork.store.database import Database


class Tiers:
    def __init__(self, context: Context) -> None:
        self._context = context
        # By process, because a forked child must not share a connection to a bucket with its parent.
        self._open: dict[tuple[int, str], Tier] = {}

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
                    f"Tier {tier.name} should hold jobs, but {tier.label} is empty; restore it, or mend its URL."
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

    def close(self) -> None:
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
