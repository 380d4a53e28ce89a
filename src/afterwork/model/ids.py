"""Job ids: UUIDv7, carried as canonical text, which sorts by time."""

import hashlib
import re
import struct
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

import msgspec
import uuid_utils

from afterwork.model.errors import InvalidInput

LOWEST_ID = "00000000-0000-0000-0000-000000000000"
HIGHEST_ID = "ffffffff-ffff-ffff-ffff-ffffffffffff"

_HOUR_MS = 3_600_000
# Each machine corrects its ids' time in whole seconds.
_SLACK_MS = 3000
FINGERPRINT_SIZE = 3
TAIL = slice(14, None)  # what follows an id's time
_CANONICAL = re.compile("[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}")
_WITH_VARIANT = {f"{digit:x}": f"{digit & 3 | 8:x}" for digit in range(16)}


_correction_ms = 0


def correct_by(seconds: int) -> None:
    """Ids begin with their time, and order jobs, so they too follow the database's clock."""
    global _correction_ms
    _correction_ms = seconds * 1000


def new_id() -> str:
    made = uuid_utils.uuid7()
    return str(uuid_utils.UUID(int=made.int + (_correction_ms << 80)) if _correction_ms else made)


def id_from_ago(seconds: float) -> str:
    """An id that sorts before those made since."""
    return _bound(_milliseconds(new_id()) - int(seconds * 1000), LOWEST_ID)


def as_uuid(job_id: str) -> UUID:
    return msgspec.convert(job_id, UUID)  # several times faster than UUID(job_id)


def as_uuids(job_ids: list[str]) -> list[UUID]:
    return msgspec.convert(job_ids, list[UUID])


def parse_id(value: object, kind: str = "job") -> str:
    try:
        return str(value if isinstance(value, UUID) else UUID(str(value).strip()))
    except ValueError:
        raise InvalidInput(f"{value!r:.60} is not a {kind} id; an id is a UUID.") from None


def id_of(thing: object, kind: str = "job") -> str:
    """Takes a job or a batch, or its id."""
    return parse_id(getattr(thing, "id", thing), kind)


def short_id(job_id: UUID | str) -> str:
    """The end of an id, since its start is a time that many jobs share."""
    return str(job_id)[-8:]


def parse_short_id(text: str) -> str:
    """Also takes it after dots, as a list shows it."""
    if match := re.fullmatch(r"(?:…|\.+)?([0-9a-f]{8,12})", str(text).strip().lower()):
        return match[1]
    raise InvalidInput(f"{text!r:.60} is not a short id, which is the last 8 to 12 characters of a job's id.")


def ids_made_after(job_id: str, soonest: int, latest: int) -> tuple[str, str]:
    """Bounds for the ids that any machine made between so many microseconds after this one."""
    times = _milliseconds(job_id) + soonest // 1000 - _SLACK_MS, _milliseconds(job_id) + latest // 1000 + _SLACK_MS
    low, high = (min(max(one, 0), (1 << 48) - 1) for one in times)
    return _bound(low, LOWEST_ID), _bound(high, HIGHEST_ID)


def lowest_id_after(job_id: str) -> str:
    """No job that was enqueued after this one has a lower id. An imported id may have a wrong zone, or no time."""
    has_time = job_id[14] == "7" and age_of(job_id) > -60
    return _bound(max(_milliseconds(job_id) - 24 * _HOUR_MS, 0), LOWEST_ID) if has_time else LOWEST_ID


def parse_ids(values: Sequence[Any]) -> Sequence[str]:
    with suppress(TypeError):
        if all(map(_CANONICAL.fullmatch, values)):
            return values
    return [*map(parse_id, values)]


def derived_id(created_at: int, seed: str) -> str:
    """A UUIDv7 that is the same each time, for a job that another system named."""
    return retimed(derived_ids([0], [seed])[0], created_at)


def derived_ids(seconds: Sequence[int], seeds: Iterable[str]) -> list[str]:
    times = struct.pack(f">{len(seconds)}Q", *[second * 1000 for second in seconds]).hex(" ", 8).split()
    hashes = [hashlib.sha256(seed.encode()).hexdigest() for seed in seeds]
    return [
        f"{at[4:12]}-{at[12:]}-7{bits[1:4]}-{_WITH_VARIANT[bits[4]]}{bits[5:8]}-{bits[8:20]}"
        for at, bits in zip(times, hashes, strict=True)
    ]


def retimed(job_id: str, micros: int) -> str:
    return _bound(micros // 1000, job_id)


def is_on_a_second(job_id: str) -> bool:
    return _milliseconds(job_id) % 1000 == 0


def is_derived(job_id: str, seed: str) -> bool:
    return job_id == derived_id(_milliseconds(job_id) * 1000, seed)


def age_of(job_id: str) -> float:
    """Seconds since the id was made."""
    return time.time() + (_correction_ms - _milliseconds(job_id)) / 1000


def hour_spans(items: Sequence[Any], id_of_item: Callable[[Any], str] = str) -> Iterator[tuple[str, int, int]]:
    """For things in the order of their ids: the lowest id of each hour that has some, and where those start and end."""
    start = 0
    while start < len(items):
        low, high = hour_range(id_of_item(items[start]))
        is_last = id_of_item(items[-1]) <= high
        end = len(items) if is_last else bisect_right(items, high, start, key=id_of_item)
        yield low, start, end
        start = end


def hour_range(job_id: str) -> tuple[str, str]:
    """The lowest and highest ids of the hour in which this one was made."""
    start = _milliseconds(job_id) // _HOUR_MS * _HOUR_MS
    return _bound(start, LOWEST_ID), _bound(min(start + _HOUR_MS, 1 << 48) - 1, HIGHEST_ID)


def id_fingerprints(job_ids: Iterable[str]) -> bytes:
    """The random tail of each id. Three bytes let about one lookup in 5,000 open a segment in vain."""
    return bytes.fromhex("".join([job_id[-2 * FINGERPRINT_SIZE :] for job_id in job_ids]))


def _bound(milliseconds: int, rest: str) -> str:
    return f"{milliseconds >> 16:08x}-{milliseconds & 0xFFFF:04x}{rest[13:]}"


def split_fingerprints(fingerprints: bytes) -> set[bytes]:
    return {fingerprints[at : at + FINGERPRINT_SIZE] for at in range(0, len(fingerprints), FINGERPRINT_SIZE)}


def _milliseconds(job_id: str) -> int:
    return int(job_id[:8] + job_id[9:13], 16)
