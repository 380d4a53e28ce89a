"""Lets an enqueue change the job that holds its unique key, or follow it if that has started."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter

from msgspec.structs import replace

from afterwork.context import Context
from afterwork.model.errors import Conflict
from afterwork.model.record import Record
from afterwork.store import parked, unique_keys
from afterwork.store.database import Database
from afterwork.store.session import Plan

# The two jobs are unfinished at once, so they take turns at holding the key with and without this ending.
_SECOND_KEY = " (next)"
_MOST_DELAYS = 10
_KEYS_AT_ONCE = 250


def in_chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """In key order, so that two callers cannot deadlock. Those of one key stay together, and in their order."""
    key = attrgetter("unique_key")
    groups = (list(group) for _, group in groupby(sorted(records, key=key), key))
    while chunk := [record for group in islice(groups, _KEYS_AT_ONCE) for record in group]:
        yield chunk


def meet_plan(
    context: Context, records: Sequence[Record], ours: Database | None
) -> Plan[tuple[dict[str, Record], list[Record]]]:
    """Returns the job that answers each enqueue, by that enqueue's id, and the jobs that are still to be added."""
    pairs = [(f"{record.unique_key}", f"{record.unique_key}{_SECOND_KEY}") for record in records]
    stored = yield from unique_keys.lock_plan(context.db.dialect, [*dict.fromkeys(chain(*pairs))], ours)
    holders, stored_ids = {one.unique_key: one for one in stored}, {one.id for one in stored}
    answers = {}
    for record, keys in zip(records, pairs, strict=True):
        answer = answers[record.id] = _answer(context, record, {key: holders.get(key) for key in keys})
        holders[answer.unique_key] = answer
    latest = {answer.id: answer for answer in answers.values()}.values()
    for changed in [one for one in latest if one.id in stored_ids]:
        yield from parked.reschedule_plan(changed, records[-1].created_at)
    yield from unique_keys.unlock_plan([second for _, second in dict.fromkeys(pairs) if second not in holders])
    return answers, [one for one in latest if one.id not in stored_ids]


def both_keys(unique_key: str | None) -> list[str]:
    """A job may not run again while another holds either."""
    first = unique_key and unique_key.removesuffix(_SECOND_KEY)
    return [first, f"{first}{_SECOND_KEY}"] if first else []


def _answer(context: Context, record: Record, by_key: dict[str, Record | None]) -> Record:
    holders = [holder for holder in by_key.values() if holder]
    if unstarted := [holder for holder in holders if _can_change(holder, record)]:
        return _merged(context, max(unstarted, key=lambda holder: holder.id), record)
    if not (free := [key for key, holder in by_key.items() if not holder]):
        raise Conflict(f"Two jobs with the unique key {record.unique_key!r} have started; enqueue once one has ended.")
    answer = replace(record, debounce=0, unique_key=free[0])
    if holders:
        answer.depends_on, answer.starts_when = (holders[0].id,), "finished"
    return answer


def _can_change(holder: Record, record: Record) -> bool:
    started = holder.status == "running" or holder.attempts
    return holder.task == record.task and not (started or holder.needs_approval or holder.batch_id)


def _merged(context: Context, holder: Record, record: Record) -> Record:
    latest = holder.created_at + _MOST_DELAYS * record.debounce
    run_at = max(holder.run_at or 0, min(record.run_at or 0, latest))
    payload = context.keyring.decrypt(record).payload
    merged = replace(holder, payload=payload, key_id=None, tags=record.tags, trace=record.trace, run_at=run_at)
    return context.keyring.encrypt(merged) if record.key_id else merged
