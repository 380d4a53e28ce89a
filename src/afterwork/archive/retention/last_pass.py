"""The stored outcome of the latest pass, which `status` shows."""

import msgspec

from afterwork.model.instants import to_datetime
from afterwork.model.status import LastPass
from afterwork.store import meta
from afterwork.store.transaction import Tx

_KEY = "last_pass"
_MOST_ERRORS = 20


def last_pass(tx: Tx) -> LastPass | None:
    stored = meta.get(tx, _KEY)
    return msgspec.json.decode(stored, type=LastPass) if stored else None


def record_pass(tx: Tx, now: int, errors: list[str]) -> None:
    previous, at = last_pass(tx), to_datetime(now)
    last_good = (previous.last_good_at if previous else None) if errors else at
    _store(tx, LastPass(at, errors[:_MOST_ERRORS], last_good))


def forget_errors(tx: Tx, containing: str) -> None:
    """Takes errors that have been set right out of the last pass, so that `status` need not wait for the next."""
    if last := last_pass(tx):
        last.errors = [error for error in last.errors if containing not in error]
        _store(tx, last)


def _store(tx: Tx, last: LastPass) -> None:
    meta.put(tx, _KEY, msgspec.json.encode(last).decode())
