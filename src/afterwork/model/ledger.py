"""The ledger's entries: what one transaction did to the history, with the hash of the entry before."""

import hashlib
import secrets
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct

from afterwork.model.namesakes import ErasedTimes
from afterwork.model.segment import Segment

# The actions whose jobs are gone, or have lost their contents.
DESTROYING = frozenset({"purge", "delete", "drop", "erase", "redact", "forget"})
_SIGNED_ACTIONS = DESTROYING | {"archive", "move", "release", "reconcile"}

RECEIPT_SIZE = 8  # bytes for each row

# What a digest covers. The checksum stands for the body. This list must never change.
_digested = attrgetter(
    *("salt", "id", "format", "queue", "status", "created_min", "created_max", "finished_min", "finished_max"),
    *("archived_min", "archived_at", "reason", "archived_by", "original_bytes", "stored_bytes", "codec", "checksum"),
    "encrypted",
)


class Listed(Struct, frozen=True, omit_defaults=True, gc=False):
    """A segment, as the ledger knows it."""

    digest: str
    jobs: int
    tier: str
    marks: str = ""  # a digest of the ids that were removed from it


class Line(Struct, frozen=True, omit_defaults=True, gc=False):
    """A row of the journal. In an entry, `jobs` and `bytes` are what the entry adds to the row."""

    id: str
    at: int
    action: str
    actor: str
    jobs: int = 0
    bytes: int = 0
    details: str = "{}"
    queue: str | None = None
    reason: str | None = None


class Ending(Struct, frozen=True, omit_defaults=True, gc=False):
    """What an operation left undone, by cause, and when the last of its files was deleted."""

    left: dict[str, int] = {}
    done_at: int | None = None


class Receipt(Struct, frozen=True, array_like=True, gc=False):
    """Rows of a source that finished within one hour, and were taken."""

    id: str
    source: str
    hour: int
    weight: int  # what the source gives as the sum of those rows
    digests: bytes  # of each one's key and finish
    segment: str | None  # that their jobs went into; None if they were here already


class Entry(Struct, omit_defaults=True):
    number: int = 0
    previous: str = ""
    lines: list[Line] = []
    endings: dict[str, Ending] = {}
    # A segment from which single jobs were removed is dropped as it was, and added as it is.
    dropped: dict[str, Listed] = {}
    added: dict[str, Listed] = {}
    erased: list[str] = []
    holds: dict[str, str] = {}
    released: list[str] = []
    floors: dict[str, int] = {}
    spared: dict[str, bool] = {}
    unproved: bool = False  # it enters things as they stand, and nothing earlier vouches for them
    receipts: list[Receipt] = []
    erased_times: list[ErasedTimes] = []

    @property
    def changes_history(self) -> bool:
        """Whether it needs a signature. A process without the key may still cancel a job, or add a hold."""
        changes = self.dropped or self.added or self.erased or self.released or self.endings or self.unproved
        from_sources = self.receipts or self.erased_times
        return bool(changes or from_sources) or any(line.action in _SIGNED_ACTIONS for line in self.lines)


class Stored(NamedTuple):
    """An entry as the bytes that were hashed and signed."""

    number: int
    text: bytes
    signature: str | None

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    def read(self) -> Entry | None:
        try:
            return _decode(self.text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None


class Head(NamedTuple):
    """The ledger's last entry. `signer` is empty unless changes to the history are being signed."""

    number: int = 0
    hash: str = ""
    signer: str = ""


_decode = msgspec.json.Decoder(Entry).decode


def new_salt() -> str:
    return secrets.token_hex(16)


def digest_of(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()


def listed(header: Segment) -> Listed:
    digest = digest_of(*_digested(header), header.jobs + len(header.removed))
    marks = digest_of(header.salt, sorted(header.removed)) if header.removed else ""
    return Listed(digest, header.jobs, header.tier, marks)
