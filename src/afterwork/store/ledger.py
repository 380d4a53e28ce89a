"""The ledger. Whatever changes the history notes so on its transaction, which appends one entry as it commits."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from sqlalchemy import bindparam, delete, func, select, update

from afterwork.model.errors import MissingKey
from afterwork.model.ledger import Entry, Head, Listed, Stored, listed
from afterwork.model.segment import Segment
from afterwork.model.signing import NO_KEY, signer_for
from afterwork.store.statements import Statement
from afterwork.store.tables import ledger, meta, segments
from afterwork.store.transaction import Tx

_PAGE = 200
_HEAD = select(meta.c.value).where(meta.c.name == "ledger")
# Compiled once, because they run while other archivers wait for the head.
_lock_head = Statement(lambda _: _HEAD.with_for_update())
_insert = Statement(lambda _: ledger.insert())
_move_head = Statement(lambda _: update(meta).where(meta.c.name == "ledger").values(value=bindparam("head")))
_point = Statement(
    lambda dialect: (
        dialect.by_id(update(segments))
        .where(dialect.among_listed(segments.c.id, "ids"))
        .values(entry=bindparam("number"))
    )
)


class Pending:
    """The entry that a transaction is going to append."""

    def __init__(self) -> None:
        self.entry = Entry()
        self.weakens = False  # it lowers a floor, or ends a "never"
        self.garbage: list[str] = []

    def add(self, header: Segment) -> None:
        self.entry.added[header.id] = listed(header)

    def drop(self, header: Segment) -> None:
        if self.entry.added.pop(header.id, None) is None:
            self.entry.dropped[header.id] = listed(header)

    def __call__(self, tx: Tx) -> None:
        # The head is locked last of all, and only for the commit. Until the ledger is opened there is none.
        if self.entry != Entry() and (latest := head(tx, lock=True)).number:
            append(tx, latest, self.entry, weakens=self.weakens)


def pending(tx: Tx) -> Pending:
    if not isinstance(tx.before_commit, Pending):
        tx.before_commit = Pending()
    return tx.before_commit


def discard_pending(tx: Tx) -> None:
    """For changes that only bring the tables up to what the ledger says already."""
    tx.before_commit = None


def head(tx: Tx, *, lock: bool = False) -> Head:
    rows = _lock_head.run(tx) if lock else tx.rows(_HEAD)
    number, *rest = (rows[0][0] if rows else "").split(" ")
    return Head(int(number), *rest[:2]) if number.isdecimal() else Head()


def append(tx: Tx, last: Head, entry: Entry, *, weakens: bool = False) -> Head:
    """The caller has locked the head."""
    signer = signer_for(tx.signing_key)
    if last.signer and not tx.signing_key and (weakens or entry.changes_history):
        raise MissingKey(
            "The ledger is signed, so changing the history needs AFTERWORK_SIGNING_KEY; "
            f"to stop signing for good, set it to {NO_KEY!r}."
        )
    entry.number, entry.previous = last.number + 1, last.hash
    text = msgspec.json.encode(entry)
    stored = Stored(entry.number, text, signer.sign("entry", text) if signer else None)
    new = Head(stored.number, stored.hash, "signed" if signer else "" if tx.signing_key else last.signer)
    extend(tx, [stored], new)
    point_at(tx, stored.number, entry.added)
    return new


def extend(tx: Tx, entries: Sequence[Stored], last: Head) -> None:
    for one in entries:
        _insert.run(tx, **dict(zip(ledger.c.keys(), one, strict=True)))
    _move_head.run(tx, head=" ".join(map(str, last)))


def point_at(tx: Tx, number: int, segment_ids: Iterable[str]) -> None:
    """Notes on these segments which entry lists them."""
    _point(tx, segment_ids, number=number)


def cut_after(tx: Tx, number: int) -> None:
    tx.execute(delete(ledger).where(ledger.c.number > number))


def page(tx: Tx, after: int, limit: int = _PAGE) -> list[Stored]:
    query = select(ledger).where(ledger.c.number > after).order_by(ledger.c.number).limit(limit)
    return [Stored(number, bytes(text), signature) for number, text, signature in tx.rows(query)]


def last(tx: Tx) -> list[Stored]:
    return page(tx, (tx.scalar(select(func.max(ledger.c.number))) or 0) - 1, 1)


def entries(tx: Tx, after: int = 0) -> Iterator[Stored]:
    while found := page(tx, after):
        yield from found
        after = found[-1].number


def has(tx: Tx, number: int, hashed: str) -> bool:
    return any((one.number, one.hash) == (number, hashed) for one in page(tx, number - 1, 1))


def unlisted(tx: Tx, headers: Sequence[Segment]) -> list[Segment]:
    """Those of these headers, as they were read, for which the catalog's row has no entry that vouches."""
    query = select(segments.c.id, segments.c.entry, segments.c.version)
    query = tx.dialect.by_id(query.where(tx.among(segments.c.id, [one.id for one in headers])))
    rows = {segment_id: (number, version) for segment_id, number, version in tx.rows(query)} if headers else {}
    # One that has changed since is passed over, as whoever locks it will find that.
    entry_of = {one.id: rows[one.id][0] for one in headers if one.id in rows and rows[one.id][1] == one.version}
    vouched: dict[str, Listed] = {}
    numbers = sorted({number for number in entry_of.values() if number is not None})
    for start in range(0, len(numbers), _PAGE):
        for row in tx.rows(select(ledger).where(ledger.c.number.in_(numbers[start : start + _PAGE]))):
            entry = Stored(row.number, bytes(row.entry), row.signature).read() or Entry()
            vouched |= {name: one for name, one in entry.added.items() if entry_of.get(name) == row.number}
    if None in entry_of.values() and not head(tx).number:
        entry_of = {name: number for name, number in entry_of.items() if number is not None}
    return [header for header in headers if header.id in entry_of and vouched.get(header.id) != listed(header)]
