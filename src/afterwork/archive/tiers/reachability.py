"""Asks each tier whether it is there and the database is not behind it, without waiting long for one that hangs."""

import threading
import time

from afterwork.archive.context import ArchiveContext
from afterwork.archive.tiers.base import Tier
from afterwork.archive.tiers.custody import is_behind, known_tiers, require_own
from afterwork.archive.tiers.ledger_copy import LedgerCopy
from afterwork.model.errors import AfterworkError, OutOfStep
from afterwork.model.job import LOCAL
from afterwork.model.status import TierState
from afterwork.store.database import Database

# Seconds. A bucket's own timeouts add up to minutes.
PATIENCE = 5.0
# How long a caller waits if a recent answer can stand in. A health check may be given only a second.
BRIEF_WAIT = 0.25
_RECENT = 600


class _Probe(threading.Thread):
    def __init__(self, database: Database, tier: Tier, known_as: str | None, before: TierState | None) -> None:
        super().__init__(name="afterwork-tier-probe", daemon=True)
        self.tier, self.asked_at, self._known_as, self._before = tier, time.monotonic(), known_as, before
        self._database = database
        self._answer = TierState(tier.name, "down", f"Tier {tier.name} has not answered within {PATIENCE:g}s.")
        self.start()

    def run(self) -> None:
        try:
            self._answer = self._ask()
        except OutOfStep as error:
            self._answer = TierState(self.tier.name, "up", str(error))
        except AfterworkError as error:
            self._answer = TierState(self.tier.name, "down", str(error))

    def _ask(self) -> TierState:
        name, own = self.tier.name, self._database.identity
        if self._known_as not in (self.tier.identify(), None):
            return TierState(name, "down", f"Tier {name} is not the one that this database knows.")
        # Being in another place is not enough here, since a replica may be asked for its status.
        if self._known_as and own.role == "queue" and is_behind(self._database, LedgerCopy(self.tier, own.name)):
            require_own(self._database, self.tier)  # names the cause and the cure, as a pass would
        return TierState(name, "up", None)

    def state(self) -> TierState:
        wait = BRIEF_WAIT if self._before else PATIENCE
        self.join(max(0, self.asked_at + wait - time.monotonic()))
        if self._before and self.is_alive() and time.monotonic() < self.asked_at + PATIENCE:
            return self._before
        return self._answer


class Reachability:
    """A tier that is slow is asked by one thread, and its last answer stands meanwhile."""

    def __init__(self, context: ArchiveContext) -> None:
        self._context = context
        self._probes: dict[str, _Probe] = {}
        self._lock = threading.Lock()

    def check(self) -> list[TierState]:
        """Of the tiers beyond the queue's own database, as this process reaches them."""
        names = [name for name in self._context.settings.tiers if name != LOCAL]
        known = {name: one.identity for name, one in self._context.db.read(known_tiers).items()} if names else {}
        asked = [self._ask(name, known.get(name)) for name in names]
        return [one.state() if isinstance(one, _Probe) else one for one in asked]

    def _ask(self, name: str, known_as: str | None) -> _Probe | TierState:
        try:
            tier = self._context.tiers[name]
        except AfterworkError as error:  # such as a URL in a variable that only the workers have
            return TierState(name, "unknown", str(error))
        with self._lock:
            last, before = self._probes.get(name), None
            if last and last.tier is tier:
                if last.is_alive():
                    return last
                answer = last.state()
                may_be_reconciled = answer.state == "up" and answer.problem
                before = None if may_be_reconciled or time.monotonic() - last.asked_at >= _RECENT else answer
            probe = self._probes[name] = _Probe(self._context.db, tier, known_as, before)
            return probe
