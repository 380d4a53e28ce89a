"""Makes one job of two accounts of it."""

from msgspec.structs import replace

from afterwork.model.record import NULL, Record


def corrected(old: Record, new: Record) -> Record:
    """The job with the later word on its last run."""
    kept, last = old.attempts[-1], new.attempts[-1]
    logs = (*kept.logs, *(line for line in last.logs if all(line.message != one.message for one in kept.logs)))
    before = kept.result if old.result in (NULL, new.result) else str(old.result, "utf-8")
    attempts = (*old.attempts[:-1], replace(last, number=kept.number, logs=logs, result=before))
    return _joined(old, new, replace(new, attempts=attempts))


def merged(old: Record, new: Record) -> Record:
    first, second = sorted((old, new), key=lambda one: one.finished_at or 0)
    ended = replace(first.attempts[-1], result=None if first.result == NULL else str(first.result, "utf-8"))
    # What a row lists of earlier runs is less than was taken of them. What is stored here is all kept.
    later = [one for one in second.attempts if (one.finished_at or 0) > (first.finished_at or 0)]
    earlier = [*first.attempts[:-1], ended]
    if second is old:
        earlier, later = [ended], [*old.attempts]
    attempts = sorted((*earlier, *later), key=lambda one: one.finished_at or 0)
    numbered = tuple(replace(one, number=number) for number, one in enumerate(attempts, 1))
    return _joined(old, new, replace(second, attempts=numbered))


def superseded(old: Record, new: Record) -> Record:
    """Where the later account holds all of the earlier."""
    return _joined(old, new, new)


def _joined(old: Record, new: Record, latest: Record) -> Record:
    """It keeps the id, queue and tags by which holds and policies know it."""
    tags, created = tuple(dict.fromkeys((*old.tags, *new.tags))), min(old.created_at, new.created_at)
    return replace(
        latest, id=old.id, queue=old.queue, created_at=created, tags=tags, archived_at=None, archived_by=None
    )
