"""Which of a source's rows are due and have no receipt.

No high-water mark is kept, since a row may commit long after the finish that it states. Instead the source sums up
its rows by the hour of their finish, and only an hour whose sum differs from that of its receipts is listed.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from itertools import groupby
from typing import Any

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.model.errors import InvalidInput
from afterwork.model.instants import SECOND, span, to_datetime
from afterwork.model.ledger import RECEIPT_SIZE
from afterwork.model.text import counted
from afterwork.store import receipts
from afterwork.store.foreign.table import HOUR, Ending, Row
from afterwork.transfer import cells
from afterwork.transfer.sources.reader import Reader
from afterwork.transfer.spool import Spool

_CLOCK_ERROR = 600 * SECOND


class Listed(msgspec.Struct, gc=False):
    at: int  # its finish, in milliseconds, as the source's clock reads
    weight: int
    size: int
    key: Row
    also: Row
    digest: bytes
    taken: bool


class Backlog:
    def __init__(self, context: ArchiveContext, name: str, receipts_name: str, reader: Reader, cutoff: int) -> None:
        self._context, self._name, self._reader, table = context, receipts_name, reader, reader.table
        local = not isinstance(table.finished, Ending) and table.schema.is_local_time(table.finished[0])
        self._ahead = span(to_datetime(cutoff).astimezone(reader.zone).utcoffset()) if local else 0  # type: ignore[arg-type]
        self._until = (cutoff + self._ahead) // 1000
        self.warnings: list[str] = []
        self._statuses: set[str] = set()
        self._rows, self._first, weights = Counter[int](), dict[int, int](), Counter[int]()
        undated, early, unknown = 0, 0, Counter[str]()
        future = ((context.db.now() + self._ahead + _CLOCK_ERROR) // 1000 // HOUR + 1) * HOUR
        tally = partial(table.tally, until=self._until, future=future)
        for status, hour, rows, weight, first in reader.database.snapshot(tally):
            final = self._is_final(status)
            if hour is None or first is None or hour <= 0:  # some write 0 for no time
                undated += rows if final and table.status else 0
            elif first >= future:
                early += rows if final else 0
            elif final:
                self._statuses.add(status or "")
                self._rows[hour] += rows
                weights[hour] += weight
                self._first[hour] = min(first, self._first.get(hour, first))
            elif final is None:
                unknown[str(status)] += rows
        if undated:
            self.warnings.append(
                f"Source {name} has {counted(undated, 'finished row')} with no readable time of finishing."
            )
        if early:
            self.warnings.append(
                f"Source {name} has {counted(early, 'row')} that finished in the future; check its timezone."
            )
        if unknown:
            words = ", ".join(f"{word!r:.40}" for word in sorted(unknown)[:5])
            self.warnings.append(
                f"Source {name} has {counted(unknown.total(), 'row')} with an unknown status ({words}); "
                "say under statuses what each means."
            )
        self._receipts = context.db.read(lambda tx: receipts.by_hour(tx, self._name, min(self._rows, default=1 << 40)))
        self.hours = set(self._rows)
        self.open_hours = {
            hour for hour, rows in self._rows.items() if self._receipts.get(hour) != (rows, weights[hour])
        }

    @property
    def open_rows(self) -> int:
        """About how many have no receipt."""
        return sum(max(self._rows[hour] - self._receipts.get(hour, (0,))[0], 0) for hour in self.open_hours)

    def _is_final(self, status: str | None) -> bool | None:
        try:
            return not self._reader.table.status or self._reader.parser.status_of(status) in cells.FINAL
        except InvalidInput:
            return None

    def measure(self) -> tuple[int, int | None]:
        """How many rows wait, and since when the oldest of them has been finished."""
        untouched = self.open_hours - self._receipts.keys()
        rows, first = sum(self._rows[hour] for hour in untouched), [self._first[hour] for hour in untouched]
        with self.listed(self.open_hours - untouched) as pages:
            for page in pages:
                waiting = [one.at for one in page if not one.taken]
                rows, first = rows + len(waiting), first + waiting[:1]
        return rows, self.instant(min(first)) if first else None

    def instant(self, at: int) -> int:
        return at * 1000 - self._ahead

    @contextmanager
    def listed(self, hours: Collection[int], also: Collection[str] = ()) -> Iterator[Iterator[list[Listed]]]:
        """The rows of these hours, earliest first. They wait in a file, so that the source's snapshot is short."""
        table = self._reader.table

        def keep(page: list[Row]) -> None:
            spool.add(page)
            self._reader.database.note_answer()

        with Spool[list[Row]](list[tuple[Any, ...]]) as spool:
            if hours:
                listing = partial(table.list_rows, until=self._until, statuses=self._statuses, hours=hours)
                self._reader.database.snapshot(partial(listing, also=[*also], on_page=keep))
            yield self._pages(spool, hours)

    def _pages(self, spool: Spool[list[Row]], hours: Collection[int]) -> Iterator[list[Listed]]:
        end, current, taken = 3 + len(self._reader.table.key), None, set[bytes]()
        pack = msgspec.msgpack.encode
        for page in spool:
            for hour, rows in groupby(page, lambda row: row[0] // HOUR):
                if hour not in hours:
                    continue
                if hour != current:
                    read = partial(receipts.digests, source=self._name, hour=hour)
                    current, taken = hour, self._context.db.read(read) if hour in self._receipts else set()
                start, listed = hour * HOUR, []
                for row in rows:
                    at, key = row[0], row[3:end]
                    digest = blake2b(pack((at, key)), digest_size=RECEIPT_SIZE).digest()
                    listed.append(Listed(at, at - start + row[1], row[2], key, row[end:], digest, digest in taken))
                yield listed
