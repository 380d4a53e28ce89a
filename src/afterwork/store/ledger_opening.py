"""Opens the ledger, by entering the history as it stands. Its first use does that, so that migrating need not."""

from collections.abc import Iterator

from afterwork.model.chunks import chunks
from afterwork.model.ledger import Entry, Head, listed
from afterwork.store import catalog, guards, journal, ledger, meta
from afterwork.store.database import Database
from afterwork.store.transaction import Tx

PER_ENTRY = 500


def ensure_open(database: Database) -> None:
    if not database.read(ledger.head).number:
        database.write(_open)


def begin_again(tx: Tx) -> None:
    """Discards the ledger for a new one, against which no earlier checkpoint holds."""
    signer = ledger.head(tx, lock=True).signer
    ledger.cut_after(tx, -1)
    _enter_all(tx, Head(signer=signer))


def _open(tx: Tx) -> None:
    if not ledger.head(tx, lock=True).number:
        # Entries without a head were tampered with. They stay, for `verify` to name.
        last = next((Head(one.number, one.hash) for one in ledger.last(tx)), Head())
        _enter_all(tx, last)


def _enter_all(tx: Tx, last: Head) -> None:
    meta.put(tx, "ledger", "")
    for entry in _as_it_stands(tx):
        entry.unproved = True
        last = ledger.append(tx, last, entry)
    ledger.discard_pending(tx)


def _as_it_stands(tx: Tx) -> Iterator[Entry]:
    holds = {hold.id: hold.digest for hold in guards.salt_holds(tx)}
    yield Entry(holds=holds, floors=guards.read_floors(tx), spared=guards.read_spared(tx))
    for headers in catalog.pages_in(tx, PER_ENTRY):
        yield Entry(added={header.id: listed(header) for header in catalog.salt(tx, headers)})
    for some in chunks(journal.rows(tx), PER_ENTRY):
        yield Entry(lines=[line for line, _ in some], endings={line.id: end for line, end in some if end})
    for ids in chunks(guards.erased_ids(tx), PER_ENTRY):
        yield Entry(erased=ids)
    for kept in chunks(guards.all_erased_times(tx), PER_ENTRY):
        yield Entry(erased_times=kept)
