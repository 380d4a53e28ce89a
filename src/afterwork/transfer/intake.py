"""Adds jobs from elsewhere, each once. A job that has run again there gains the attempts that are new."""

import zlib
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.query.get import Hit, get_jobs
from afterwork.model.errors import DatabaseBusy, MissingKey
from afterwork.model.ids import TAIL, is_on_a_second, retimed
from afterwork.model.instants import SECOND
from afterwork.model.keyring import Keyring
from afterwork.model.matching import SOURCE_TAG, is_imported
from afterwork.model.namesakes import MILLISECOND, is_numbered, is_surely, is_surely_not, times_of
from afterwork.model.record import MAX_ATTEMPTS, Record, encode_record
from afterwork.store import guards, lookup, meta, presence
from afterwork.store.transaction import Tx
from afterwork.transfer.comparing import (
    continues,
    has_run,
    has_same_payload,
    is_other_work,
    is_same_call,
    is_same_job,
    says_all_of,
)
from afterwork.transfer.encrypting import encrypted_if_due
from afterwork.transfer.joining import corrected, merged, superseded

Verdict = Literal["new", "updated", "present", "erased", "maybe present", "maybe erased"]
# By the tail of its id, the id under which an earlier run of a job may be here.
Earlier = Mapping[str, str]
Here = Mapping[str, Record]

BATCH_ROWS = 5000

_HOUR = 3600 * SECOND
_COUNTED_AS: dict[Verdict, Verdict] = {"maybe present": "present", "maybe erased": "erased"}


@dataclass
class Admitted:
    """What is to be stored. The earlier forms of the updated jobs have been taken out."""

    records: list[Record] = field(default_factory=list)
    replaced: dict[str, Hit] = field(default_factory=dict)
    counts: Counter[Verdict] = field(default_factory=Counter)
    stored_as: dict[int, str] = field(default_factory=dict)  # by its place, the id of each that was looked at closely
    unproved: set[int] = field(default_factory=set)  # the places of those left out that may be other jobs after all


class Intake:
    def __init__(self, context: ArchiveContext, *, dry_run: bool, corrects: bool = False) -> None:
        """With `corrects`, other contents for the same run are a correction, since their row is about to go."""
        self._context, self._keyring = context, context.keyring
        self._dry_run = dry_run
        self._corrects = corrects
        self._source_queues = {source.queue for source in context.settings.sources.values()}

    def doubtful(self, tx: Tx, ids: Sequence[str], aliases: Sequence[str | None], earlier: Earlier) -> list[int]:
        """The places of the jobs that may be known here. The others are new, and stay so until the commit."""
        if not self._dry_run:
            meta.lock_for_adding_history(tx)
        known = self._context.db.snapshot(lambda tx: presence.maybe_known(tx, [*ids, *filter(None, aliases)]))
        if len(set(ids)) < len(ids):
            known |= {job_id for job_id, times in Counter(ids).items() if times > 1}
        if not known and not earlier:
            return []
        return [at for at, one in enumerate(ids) if one in known or aliases[at] in known or one[TAIL] in earlier]

    def admit(
        self,
        tx: Tx,
        arrivals: Mapping[int, Record],
        earlier: Earlier,
        taken: Container[int] = (),
        twins: Container[int] = (),
    ) -> Admitted:
        """Judges the doubtful jobs. One that was `taken` before, and is not here, was deleted on purpose.

        For each of the `twins`, a row with the same key and finish was taken from another table.
        """
        admitted = Admitted()
        if not arrivals:
            return admitted
        # Only a job from another system is placed and compared by its contents.
        encrypted = {at: one for at, one in arrivals.items() if one.key_id}
        arrivals = {**arrivals, **{at: self._keyring.opened(one) for at, one in encrypted.items() if _is_foreign(one)}}
        places_of = {at: _places(record, earlier) for at, record in arrivals.items()}
        ids = sorted({one for places in places_of.values() for one in places})
        hits = get_jobs(self._context, ids)
        # Read second, so that a job erased meanwhile is in at least one of the two.
        erased = _Erased(tx, ids)
        here, changed = {job_id: hit.record for job_id, hit in hits.items()}, {}
        guard = cache(lambda: Guard(self._context, in_step=True))
        for at, record in sorted(arrivals.items(), key=lambda pair: pair[1].finished_at or 0):
            places, stored = places_of[at], record
            verdict = erased.verdict(record, places)
            if verdict or (at in taken and here.keys().isdisjoint(places)):
                verdict = verdict if verdict and at not in taken else "erased"
            elif at in taken and not any(has_run(here[one], record) for one in places if one in here):
                verdict = "present"  # and no new run, though it may read so under other settings
            elif _is_foreign(record):
                verdict, stored = self._judge(record, places, here, guard, is_twin=at in twins)
            else:
                verdict = _judge_export(record, here, guard, self._keyring)
            if verdict == "new" and (record.id in here or record.id in erased.ids):
                # Ciphertext is bound to its id.
                stored = replace(self._in_the_clear(record), id=places[-1] if places[-2] in here else places[-2])
            elif verdict == "maybe present" and at in taken:
                verdict = "present"
            admitted.counts[_COUNTED_AS.get(verdict, verdict)] += 1
            if verdict in _COUNTED_AS:
                admitted.unproved.add(at)
            elif verdict in ("new", "updated"):
                stored = encrypted_if_due(self._context, stored, encrypted.get(at), here.get(stored.id))
                here[stored.id] = changed[stored.id] = stored
                admitted.stored_as[at] = stored.id
        admitted.records = [*changed.values()]
        admitted.replaced = {job_id: hits[job_id] for job_id in changed.keys() & hits.keys()}
        old = [*admitted.replaced.values()]
        if old and not self._dry_run and len(removal.take(tx, old)) < len(old):
            raise DatabaseBusy("A job that is being updated keeps moving; try again.")
        if not self._dry_run:
            presence.note_set_apart(tx, admitted.records)
        return admitted

    def _judge(
        self, new: Record, places: list[str], here: Here, guard: Callable[[], Guard], is_twin: bool
    ) -> tuple[Verdict, Record]:
        def may_change(old: Record) -> bool:
            # One that has run here has a history of its own.
            return not (old.revivals or old.redacted or guard().holds_as_finished(old))

        def is_its_own(old: Record) -> bool:
            if old.id == places[-1]:
                return True
            if self._are_of_two_sources(old, new, is_twin):
                return False
            return old.id not in (new.id, alias_of(new)) or is_same_job(old, new)

        found = [here[one] for one in places if one in here and is_its_own(here[one])]
        for old in found if new.key_id else ():  # without the key, its times may be enough
            if old.id == new.id and (old.payload == new.payload or is_surely(new, times_of(old))):
                if has_run(old, new):
                    return "present", new
                if continues(old, new) and may_change(old):
                    return "updated", superseded(old, new)
        found = [old if old.revivals else self._in_the_clear(old) for old in found]
        new = self._in_the_clear(new) if any(not old.redacted for old in found) else new
        for old in (one for one in found if has_run(one, new)):
            if old.redacted:
                return "present" if is_surely(new, times_of(old)) else "maybe present", new
            if says_all_of(old, new) if self._corrects else not is_other_work(old, new):
                return "present", new
            if is_same_call(old, new) and may_change(old):
                return "updated", corrected(old, new)
        for old in (one for one in found if not has_run(one, new)):
            if is_same_call(old, new) and len(old.attempts) + len(new.attempts) <= MAX_ATTEMPTS and may_change(old):
                return "updated", merged(old, new)
        return "present" if places[-1] in here else "new", new

    def _in_the_clear(self, record: Record) -> Record:
        try:
            return self._keyring.decrypt(record)
        except MissingKey as error:
            raise MissingKey(
                f"{error} Another job has its id, and may be the same. Set the key and run this again for the rest."
            ) from None

    def _are_of_two_sources(self, old: Record, new: Record, is_twin: bool) -> bool:
        """Each has its own job 7, unless the very moment of its creation shows that both read one table."""
        return (
            (is_twin or (old.queue != new.queue and self._source_queues >= {old.queue, new.queue}))
            and is_numbered(new)
            and not (old.created_at == new.created_at and old.created_at % SECOND)
        )


class _Erased:
    def __init__(self, tx: Tx, ids: Sequence[str]) -> None:
        self.ids = lookup.erased_among(tx, ids)
        self._times: dict[str, dict[str, Sequence[int]]] = {}
        for one in guards.times_of_erased(tx, ids):
            self._times.setdefault(one.id, {})[one.job_id] = one.times

    def verdict(self, new: Record, places: list[str]) -> Verdict | None:
        """None if it is no job that was erased. In doubt it is one."""
        # Release 0.1.0 kept no times.
        gone: dict[str, Sequence[int]] = dict.fromkeys(self.ids.intersection(places), ())
        if not _is_foreign(new):
            return "erased" if gone else None
        for place in places:
            gone |= self._times.get(place, {})
        if not gone:
            return None
        if any(is_surely(new, times) for times in gone.values()):
            return "erased"
        # Only where an id says when a job was made do other times make it another job.
        is_dated = self.ids.intersection(places) <= {new.id, alias_of(new)}
        return None if is_dated and all(one and is_surely_not(new, one) for one in gone.values()) else "maybe erased"


def _judge_export(new: Record, here: Here, guard: Callable[[], Guard], keyring: Keyring) -> Verdict:
    if (old := here.get(new.id)) is None:
        return "new"
    if not (new.revivals > old.revivals and continues(old, new) and old.finished_at) or guard().holds_as_finished(old):
        return "present"
    if has_same_payload(keyring.opened(old), keyring.opened(new)):
        return "updated"
    # Its first run in Afterwork may have named its arguments, or encrypted them.
    is_fitted = _is_foreign(old) and is_surely(old, times_of(new)) and not (old.redacted or new.redacted)
    return "updated" if is_fitted and guard().objection(old) != "hold" else "present"


def _is_foreign(record: Record) -> bool:
    """Whether it is as another system told of it. An export may have one that has run here since."""
    return is_imported(record) and bool(record.attempts) and not record.revivals


def alias_of(record: Record) -> str | None:
    """Its other id. One is from its creation, and one from its finish, as release 0.1.0 and undated rows give it."""
    born, ended = record.created_at // SECOND, (record.finished_at or 0) // SECOND
    if born == ended:
        return None
    by_finish = retimed(record.id, max(ended, 0) * SECOND)
    return retimed(record.id, max(born, 0) * SECOND) if by_finish == record.id else by_finish


def alias_in_export(record: Record) -> str | None:
    """A job that began here has none. For one that may have been set apart, it is its own id."""
    if not (record.tags and record.tags[0].startswith(SOURCE_TAG)):
        return None
    return alias_of(record) if is_on_a_second(record.id) else record.id


def _places(record: Record, earlier: Earlier) -> list[str]:
    """Every id under which the job may be here. The last two are for one that cannot join the job of the first."""
    if not _is_foreign(record):
        return [record.id]
    lasting = b"%d %b %b" % (record.created_at, record.queue.encode(), record.payload)
    return [
        record.id,
        *filter(None, (alias_of(record), earlier.get(record.id[TAIL]))),
        _set_apart(record.id, record.created_at, lasting),  # which its later runs give too
        _set_apart(record.id, record.finished_at or 0, encode_record(record)),
    ]


def _set_apart(job_id: str, at: int, seed: bytes) -> str:
    """Anywhere in that hour, but on no whole second, as the others are."""
    mark = zlib.crc32(seed) % (_HOUR // MILLISECOND) | 1
    return retimed(job_id, max(at, 0) // _HOUR * _HOUR + mark * MILLISECOND)
