"""Checks the ledger, the database and the tiers against each other, and every segment against its header."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format import codec
from afterwork.archive.format.segment import index_for
from afterwork.archive.integrity import audit
from afterwork.archive.integrity.doubles import doubles_of
from afterwork.archive.integrity.replay import Replay
from afterwork.archive.retention.index import summary_for
from afterwork.model.checkpoint import Checkpoint
from afterwork.model.errors import DatabaseError, SegmentDamaged, TierUnavailable, UnsupportedFormat, VerificationFailed
from afterwork.model.ledger import listed
from afterwork.model.record import id_of_line, lines_of
from afterwork.model.results import OnProgress, VerifyResult
from afterwork.model.segment import Segment
from afterwork.model.signing import PublicKey
from afterwork.model.status import LastVerification
from afterwork.store import catalog, journal, meta
from afterwork.store.transaction import Tx


def verify(
    context: ArchiveContext, on_progress: OnProgress | None, checkpoint: Checkpoint | None, keys: Sequence[PublicKey]
) -> VerifyResult:
    result, down, done = VerifyResult(), set(), 0
    # The digest of each header as it was used, so that one which is false only for that moment does not pass.
    read: dict[str, str] = {}
    total = sum(row.jobs for row in context.db.read(lambda tx: catalog.totals(tx, with_schedules=True)))
    for header in catalog.headers(context.db):
        try:
            if header.tier not in down:
                result.problems += _check(context, header)
                read |= {header.id: listed(header).digest} if header.salt else {}
                result.segments += 1
                result.jobs += header.jobs
        except TierUnavailable as error:
            down.add(header.tier)
            result.problems.append(str(error))
        except (SegmentDamaged, UnsupportedFormat) as error:
            if context.db.read(lambda tx: catalog.versions(tx, [header.id])):  # noqa: B023
                result.problems.append(str(error))
        done += header.jobs
        if on_progress:
            on_progress(done, max(done, total))
    if context.db.identity.role == "queue":
        _check_ledger(context, result, checkpoint, keys, read)
        for tier in context.tiers.remote():
            try:
                result.problems += [] if tier.name in down else audit.in_tier(context, tier)
            except TierUnavailable as error:
                result.problems.append(str(error))
        _remember(context, result)
    elif checkpoint or keys:
        context.db.require_queue("be held against a checkpoint or a key")
    return result


def last_verification(tx: Tx) -> LastVerification | None:
    stored = meta.get(tx, "last_verification")
    return msgspec.json.decode(stored, type=LastVerification) if stored else None


def _remember(context: ArchiveContext, result: VerifyResult) -> None:
    last = LastVerification(context.clock.now(), result.jobs, len(result.problems), next(iter(result.problems), None))
    with suppress(DatabaseError):  # an auditor may only be allowed to read
        context.db.write(lambda tx: meta.put(tx, "last_verification", msgspec.json.encode(last).decode()))


def _check_ledger(
    context: ArchiveContext,
    result: VerifyResult,
    checkpoint: Checkpoint | None,
    keys: Sequence[PublicKey],
    read: dict[str, str],
) -> None:
    if checkpoint and checkpoint.public_key:
        keys = checkpoint.keys(keys)
        try:
            checkpoint.require_signed(keys)
        except VerificationFailed as error:
            result.problems.append(str(error))
    replay = Replay(keys, checkpoint.entry if checkpoint else 0)
    differences = audit.audit(context.db, replay)
    result.problems += audit.against(context.db, replay, checkpoint, keys) + differences
    for segment_id, _ in () if differences or not replay.head.number else read.items() - replay.digests.items():
        result.problems.append(f"Segment {segment_id} was not as the ledger lists it when it was read.")
    result.entries, result.signed = replay.head.number, bool(keys)
    if replay.unsigned:
        result.notes.append(
            f"A process without the signing key wrote {audit.entries_text(replay.unsigned)}; "
            "no archived job was touched there."
        )
    if checkpoint:
        result.notes += [audit.unproved_text(replay)] if replay.unproved and not keys else []
        result.destroyed = [journal.to_entry(line) for line in replay.destroyed.values() if line.jobs]
        result.revived = [journal.to_entry(line) for line in replay.revived.values()]


def _check(context: ArchiveContext, header: Segment) -> list[str]:
    plain = context.tiers.plain(header)
    ids = {id_of_line(line) for line in lines_of(plain)}.difference(header.removed)
    if len(ids) != header.jobs:
        raise codec.damaged(header, "it does not hold as many jobs as its header states")
    stored, right = context.db.read(lambda tx: catalog.index_of(tx, header.id)), index_for(header, plain)
    bloom, tasks = summary_for(header, plain)
    # Redacted jobs get their filter as they are sealed, and their tallies with the next pass.
    if stored not in (right, right._replace(value_bloom=bloom), right._replace(value_bloom=bloom, tasks=tasks)):
        raise codec.damaged(header, "its locators, Bloom filters or tallies do not match its jobs")
    return doubles_of(context, header, ids, right.locators) if context.db.identity.role == "queue" else []
