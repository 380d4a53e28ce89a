"""Lets an enqueue change the job that holds its unique key, or follow it if that has started."""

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


def meet_plan(context: Context, record: Record, ours: Database | None) -> Plan[tuple[Record, bool]]:
    """Returns the job that answers the enqueue, and whether that is still to be added."""
    keys = [f"{record.unique_key}", f"{record.unique_key}{_SECOND_KEY}"]
    holders = yield from unique_keys.lock_plan(context.db.dialect, keys, ours)
    free = [key for key in keys if all(holder.unique_key != key for holder in holders)]
    unstarted = [holder for holder in holders if _can_change(holder, record)]
    if unstarted:
        answer = _merged(context, max(unstarted, key=lambda holder: holder.id), record)
        yield from parked.reschedule_plan(answer, record.created_at)
    elif not free:
        raise Conflict(f"Two jobs with the unique key {record.unique_key!r} have started; enqueue once one has ended.")
    else:
        answer = replace(record, debounce=0, unique_key=free.pop(0))
        if holders:
            answer.depends_on, answer.starts_when = (holders[0].id,), "finished"
    if keys[1] in free:
        yield from unique_keys.unlock_plan(keys[1])
    return answer, not unstarted


def both_keys(unique_key: str | None) -> list[str]:
    """A job may not run again while another holds either."""
    first = unique_key and unique_key.removesuffix(_SECOND_KEY)
    return [first, f"{first}{_SECOND_KEY}"] if first else []


def _can_change(holder: Record, record: Record) -> bool:
    started = holder.status == "running" or holder.attempts
    return holder.task == record.task and not (started or holder.needs_approval or holder.batch_id)


def _merged(context: Context, holder: Record, record: Record) -> Record:
    latest = holder.created_at + _MOST_DELAYS * record.debounce
    run_at = max(holder.run_at or 0, min(record.run_at or 0, latest))
    payload = context.keyring.decrypt(record).payload
    merged = replace(holder, payload=payload, key_id=None, tags=record.tags, trace=record.trace, run_at=run_at)
    return context.keyring.encrypt(merged) if record.key_id else merged
