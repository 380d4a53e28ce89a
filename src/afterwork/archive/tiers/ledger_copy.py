"""A queue's ledger as a tier keeps it, with the holds in force and the place of the database that wrote it.

No file is ever changed. A newer one gets a name of its own and the older is then deleted, so that processes which
write at the same time need no lock.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import msgspec

from afterwork.archive.tiers.base import Tier
from afterwork.model.errors import TierUnavailable
from afterwork.model.ids import age_of, new_id
from afterwork.model.ledger import Head, Stored
from afterwork.model.place import Place
from afterwork.store.garbage import SLOW_WRITER
from afterwork.store.guards import HoldRow

PAGE = 256

_NAME = re.compile(r"([^/]+)/(entries|state)-(\d{12})-([0-9a-f]{64})-([0-9a-f-]{36})")
_READS = 5


class State(msgspec.Struct):
    place: Place
    holds: list[HoldRow]


class File(NamedTuple):
    """Its name has the number and hash of the last entry that it holds, or that it is true of."""

    number: int
    hash: str
    name: str

    @property
    def page(self) -> int:
        return (self.number - 1) // PAGE


class _Replaced(Exception):
    pass


def _recency(file: File) -> tuple[int, str]:
    return file.number, file.name[-36:]


def ledger_sources(tier: Tier) -> set[str]:
    return {match[1] for name in tier.ledger_files("") if (match := _NAME.fullmatch(name))}


class LedgerCopy:
    def __init__(self, tier: Tier, source: str) -> None:
        self.tier = tier
        self._source = source
        self.pages: list[File] = []
        self._states: list[File] = []
        self._unfinished: list[str] = []
        self._list()

    @property
    def last(self) -> Head:
        return Head(*self.pages[-1][:2]) if self.pages else Head()

    def state(self) -> State | None:
        for _ in range(_READS):
            try:
                return msgspec.json.decode(self._read(self._states[-1]), type=State) if self._states else None
            except msgspec.DecodeError:
                return None
            except _Replaced:
                self._list()
        raise self.tier.unavailable("its copy of the ledger keeps changing")

    def entries(self) -> Iterator[Stored]:
        page = reads = 0
        while file := next((one for one in reversed(self.pages) if one.page == page), None):
            try:
                lines = self._read(file).splitlines()
            except _Replaced:
                if (reads := reads + 1) > _READS:
                    raise self.tier.unavailable("its copy of the ledger keeps changing") from None
                self._list()
                continue
            for number, line in enumerate(lines, page * PAGE + 1):
                signature, _, text = line.partition(b" ")
                yield Stored(number, text, None if signature == b"-" else signature.decode(errors="replace"))
            page += 1

    def put_page(self, entries: Sequence[Stored]) -> None:
        content = b"".join([b"%b %b\n" % ((one.signature or "-").encode(), one.text) for one in entries])
        self.pages.append(self._write("entries", Head(entries[-1].number, entries[-1].hash), content))
        self.pages.sort(key=_recency)

    def put_state(self, state: State, head: Head) -> None:
        new = self._write("state", head, msgspec.json.encode(state))
        self._states = sorted([*self._states, new], key=_recency)

    def sweep(self) -> None:
        """Deletes the files that newer ones have replaced, and what writers that died have left half written."""
        replaced = [old.name for old, new in pairwise(self.pages) if old.page == new.page]
        unfinished = filter(None, map(_NAME.fullmatch, self._unfinished))
        abandoned = [match[0] for match in unfinished if age_of(match[5]) > SLOW_WRITER]
        # They mislead no reader, so a tier that allows no deleting can still be written to.
        with suppress(TierUnavailable):
            for name in (*(old.name for old in self._states[:-1]), *replaced, *abandoned):
                self.tier.write_ledger_file(name, None)

    def keep_only(self, wanted: Callable[[File], bool]) -> None:
        """Deletes the files of another ledger."""
        for files in (self.pages, self._states):
            for file in [file for file in files if not wanted(file)]:
                self.tier.write_ledger_file(file.name, None)
                files.remove(file)

    def _list(self) -> None:
        names = self.tier.ledger_files(f"{self._source}/")
        self._unfinished = [name.replace("/.", "/").removesuffix(".tmp") for name in names if name.endswith(".tmp")]
        found = filter(None, map(_NAME.fullmatch, names))
        files = [(File(int(match[3]), match[4], match[0]), match[2]) for match in found]
        files.sort(key=lambda pair: _recency(pair[0]))
        self.pages = [file for file, kind in files if kind == "entries"]
        self._states = [file for file, kind in files if kind == "state"]

    def _read(self, file: File) -> bytes:
        if (content := self.tier.read_ledger_file(file.name)) is None:
            raise _Replaced
        return content

    def _write(self, kind: str, head: Head, content: bytes) -> File:
        name = f"{self._source}/{kind}-{head.number:012}-{head.hash}-{new_id()}"
        self.tier.write_ledger_file(name, content)
        return File(head.number, head.hash, name)
