"""Turns rows of another system's history into records. Files and sources both come through here.

It works on columns, so that what a table lacks costs nothing, and most loops run inside the interpreter.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from afterwork.model.errors import InvalidInput
from afterwork.model.ids import derived_ids
from afterwork.model.instants import SECOND, DateOrder
from afterwork.model.matching import SOURCE_TAG, import_seed
from afterwork.model.record import MAX_ATTEMPTS, MAX_ERROR, MAX_TRACEBACK, NULL, AttemptRecord, LogRecord, Record
from afterwork.model.reprs import CUT_END, NOT_CUT
from afterwork.model.text import as_word, check_name, check_queue, check_tags, storable
from afterwork.model.values import check_size
from afterwork.transfer import cells, plain_json

LOGGER = "afterwork.import"

Column = Sequence[Any]

_LONGEST_ID = 180
_SPREADSHEET_NUMBER = re.compile(r"([0-9]+)\.0+|[0-9][.,][0-9]+E\+[0-9]+")
_NO_ARGUMENTS = (None, '"()"', '"[]"', "[]", "()")
_queue = lru_cache(1024)(check_queue)
_task = lru_cache(1024)(lambda name: check_name(name, "A task name"))


class Rows(NamedTuple):
    """Rows as columns, under their own names. `mapping` gives, for each of our names, the columns that it reads."""

    columns: Mapping[str, Column]
    mapping: Mapping[str, tuple[str, ...]]

    def pick(self, places: Sequence[int]) -> "Rows":
        return self._replace(columns={name: [one[at] for at in places] for name, one in self.columns.items()})


@dataclass(frozen=True)
class ForeignParser:
    queue: str  # for rows that name none
    max_size: int
    order: DateOrder | None = None
    zone: tzinfo = UTC
    statuses: Mapping[str, str] = field(default_factory=dict)

    def status_of(self, word: object) -> str:
        return self.statuses.get(str(word)) or self.statuses.get(str(word).strip('"')) or cells.status_of(str(word))

    def parse(self, rows: Rows) -> tuple[list[Record], Sequence[int]]:
        """The finished jobs, and the place of each among the rows."""
        statuses = self._statuses(rows)
        places: Sequence[int] = range(len(statuses))
        if not cells.FINAL.issuperset(statuses):
            places = [at for at in places if statuses[at] in cells.FINAL]
            rows, statuses = rows.pick(places), [statuses[at] for at in places]
        return self._records(rows, statuses) if places else [], places

    def _statuses(self, rows: Rows) -> list[str]:
        given = _Given(rows)
        if "status" not in rows.mapping:
            ends = zip(self._finishes(given), given["error"], strict=True)
            return ["pending" if at is None else "failed" if error else "completed" for at, error in ends]
        if None in given["status"]:
            raise InvalidInput("A row needs its status.")
        words = [*map(str, given["status"])]
        return [*map({word: self.status_of(word) for word in set(words)}.__getitem__, words)]

    def _times(self, column: Column, name: str) -> list[Any]:
        return cells.times(column, name, self.order, self.zone)

    def _finishes(self, given: "_Given") -> list[Any]:
        first, *more = (self._times(column, "finished_at") for column in given.all_of("finished_at"))
        return [max(filter(None, each), default=None) for each in zip(first, *more, strict=True)] if more else first

    def _records(self, rows: Rows, statuses: list[str]) -> list[Record]:
        given, size = _Given(rows), self.max_size
        source_ids, finishes = _source_ids(given["id"]), self._finishes(given)
        if None in finishes:
            raise InvalidInput("A finished job needs its finished_at.")
        starts, births = (self._times(given[name], name) for name in ("started_at", "created_at"))
        tasks = _each_distinct(given["task"], lambda name: _task("unknown" if name in (None, "") else str(name)))
        queues = _each_distinct(given["queue"], lambda name: _queue(self.queue if name in (None, "") else str(name)))
        # To the second, because two exports of one table may differ in their precision.
        seconds = [max((born or ended) // SECOND, 0) for born, ended in zip(births, finishes, strict=True)]
        ids = derived_ids(seconds, map(import_seed, tasks, source_ids))
        texts = _payloads(given, size)
        payloads = [*map(Raw, texts)]
        results = [None if one is None else cells.unwrap(one) for one in given["result"]]
        stored = [NULL if one is None else Raw(cells.to_json(one, "result", size)) for one in results]
        logs: list[tuple[LogRecord, ...]] = [
            (LogRecord(at, "info", LOGGER, text),) if text != "{}" else ()
            for at, text in zip(finishes, given.others(size), strict=True)
        ]
        for at in [at for at, text in enumerate(texts) if CUT_END in text]:
            if not any(type(cells.unwrap(given[name][at])) is str for name in ("payload", "args", "call")):
                logs[at] += (LogRecord(finishes[at], "info", LOGGER, NOT_CUT),)
        workers = _each_distinct(given["worker"], _worker)
        attempts = [
            (AttemptRecord(1, worker, started or born or ended, ended, status, None, None, lines),)
            for worker, started, born, ended, status, lines in zip(
                workers, starts, births, finishes, statuses, logs, strict=True
            )
        ]
        created = [born or one.started_at for born, (one,) in zip(births, attempts, strict=True)]
        records = [*map(Record, ids, queues, tasks, statuses, created, payloads, stored, finishes, attempts)]
        for record, source_id, tags in zip(records, source_ids, given["tags"], strict=True):
            record.tags = (SOURCE_TAG + source_id,)
            if tags and (listed := cells.members(tags)):
                record.tags = check_tags([*record.tags, *filter(None, (str(tag).strip() for tag in listed))])
        numbers = next((column for name, column in rows.columns.items() if as_word(name) == "attempt"), None)
        troubles = zip(records, results, given["error"], given["traceback"], given["errors"], strict=True)
        for at, (record, result, error, trace, errors) in enumerate(troubles):
            if error or trace or record.status != "completed":
                _add_error(record, result, error, trace)
            if errors and (listed := cells.members(errors)):
                self._add_attempts(record, listed, numbers[at] if numbers else None)
        return records

    def _add_attempts(self, record: Record, listed: list[Any], last_number: object) -> None:
        """From a list of errors, as Oban and River keep it."""
        [last], earlier = record.attempts, []
        entries = [entry for entry in map(cells.unwrap, listed[-MAX_ATTEMPTS:]) if isinstance(entry, dict)]
        for number, entry in enumerate(entries, 1):
            at = cells.time(entry["at"], "An error's time", self.order, self.zone) if entry.get("at") else None
            error, trace = _error_and_trace(entry.get("error"), entry.get("trace"))
            is_last = number == len(entries) and last_number in (None, (own := entry.get("attempt")), str(own))
            if is_last and record.status != "completed":
                last.error, last.traceback = last.error or error, last.traceback or trace
            else:
                ended = last.started_at if at is None else at
                earlier.append(AttemptRecord(number, "unknown", ended, ended, "failed", error, trace))
        last.number = len(earlier) + 1
        record.attempts = (*earlier, last)


class _Given:
    """The columns of some rows, by our names."""

    def __init__(self, rows: Rows) -> None:
        self._columns, self._mapping = rows
        self._nothing = [None] * len(next(iter(rows.columns.values())))

    def __getitem__(self, name: str) -> Column:
        return self.all_of(name)[0]

    def __contains__(self, name: str) -> bool:
        return name in self._mapping

    def is_of_celery(self) -> bool:
        """Whether the arguments are in the columns of django-celery-results."""
        theirs = {as_word(name) for ours in ("payload", "args") for name in self._mapping.get(ours, ())}
        return not theirs.isdisjoint(("task_kwargs", "task_args"))

    def all_of(self, name: str) -> list[Column]:
        return [self._columns[theirs] for theirs in self._mapping.get(name, ())] or [self._nothing]

    def others(self, max_size: int) -> list[str]:
        """For each row, as JSON, the columns of which a record does not say everything."""
        whole = {names[0] for ours, names in self._mapping.items() if len(names) == 1 and ours != "errors"}
        kept = {name: column for name, column in self._columns.items() if name not in whole}
        for ours, limit in (("error", MAX_ERROR), ("traceback", MAX_TRACEBACK)):
            if ours in self and any(self[ours]):
                kept[self._mapping[ours][0]] = [v if v and len(str(v)) > limit else None for v in self[ours]]
        if "worker" in self:
            kept[self._mapping["worker"][0]] = [v if "," in str(v) and _is_list(v) else None for v in self["worker"]]
        names = tuple(sorted(kept, key=as_word))
        try:
            texts = [*map(cells.encode, map(_row_type(names), *map(kept.get, names)))] if names else []  # type: ignore[arg-type]
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"The other columns are not valid JSON ({error}).") from None
        check_size(max(texts, key=len, default=b""), "The other columns", max_size)
        return [*map(bytes.decode, texts)] or ["{}"] * len(self._nothing)


@lru_cache(64)
def _row_type(names: tuple[str, ...]) -> Any:
    words = [re.sub(r'["\\\x00-\x1f]', "_", as_word(name)) for name in names]
    keys = {f"f{at}": word if words.index(word) == at else f"{word}_({at})" for at, word in enumerate(words)}
    return msgspec.defstruct("Others", [(name, Any, None) for name in keys], rename=keys, omit_defaults=True, gc=False)


def _each_distinct(column: Column, read: Callable[[Any], str]) -> list[str]:
    try:
        return [*map({value: read(value) for value in set(column)}.__getitem__, column)]
    except TypeError:  # a JSON file may have a list there
        return [*map(read, column)]


def _is_list(value: object) -> bool:
    return isinstance(value, list) or str(value).startswith(("[", "{"))


def _worker(value: object) -> str:
    """A list names the worker of each attempt, or the parts of one worker's name."""
    names = cells.members(value) if _is_list(value) else [] if value is None else [value]
    return storable(str(names[-1]), 200) if names else "unknown"


def _source_ids(column: Column) -> list[str]:
    ids = ["" if value is None else str(value) for value in column]
    joined = "".join(ids)
    if all(ids) and max(map(len, ids)) <= _LONGEST_ID and joined.isprintable() and not any(map(joined.count, " .,")):
        return ids
    for at, one in enumerate(ids):
        if number := _SPREADSHEET_NUMBER.fullmatch(check_name(one, "id", _LONGEST_ID)):
            if not number[1]:
                raise InvalidInput(f"The id {one} was rounded by a spreadsheet; export that column as text.")
            ids[at] = number[1]  # as a spreadsheet or pandas writes a whole number
    return ids


def _payloads(given: _Given, max_size: int) -> list[bytes]:
    if "call" in given:
        calls = [one if isinstance(one, dict) else {"kwargs": one} for one in map(cells.unwrap, given["call"])]
        return [cells.to_json(_payload(call.get("kwargs"), call.get("args")), "payload", max_size) for call in calls]

    arguments = partial(cells.arguments, by_celery=given.is_of_celery())

    def read(named: Any, positional: Any) -> bytes:
        return cells.to_json(_payload(arguments(named), arguments(positional)), "payload", max_size)

    first, second = (given["payload"], given["args"]) if "payload" in given else (given["args"], given["payload"])
    return [
        text if text and other in _NO_ARGUMENTS and len(text) <= max_size else read(named, positional)
        for text, other, named, positional in zip(
            plain_json.objects(first), second, given["payload"], given["args"], strict=True
        )
    ]


def _payload(named: Any, positional: Any) -> dict[str, Any]:
    if named is None and type(positional) is dict:
        return positional
    payload = named if type(named) is dict else {} if named is None else {"payload": named}
    if positional is None or positional == []:
        return payload
    return {"args": positional, "kwargs": payload} if "args" in payload else {"args": positional} | payload


def _add_error(record: Record, result: Any, error: object, trace: object) -> None:
    [attempt] = record.attempts
    if record.status != "completed" and not error and isinstance(result, dict):
        error, stack = _error_in(result, record.status)
        trace = trace or stack
    attempt.error, attempt.traceback = _error_and_trace(error, trace)
    attempt.outcome = "failed" if record.status == "dead" else record.status


def _error_in(result: dict[str, Any], status: str) -> tuple[object, object]:
    """The error and the trace, where Celery or pg-boss has stored them in place of a result."""
    if "exc_type" in result:
        return f"{result['exc_type']}: {_as_text(result.get('exc_message'), ', ')}", None
    if status == "cancelled":
        return None, None
    thrown = result["value"] if result.keys() == {"value"} else result  # an error may have a `value` of its own
    if isinstance(thrown, dict) and (thrown.get("message") or thrown.get("stack")):
        name, message, stack = (thrown.get(part) for part in ("name", "message", "stack"))
        return ": ".join(_as_text(part, ", ") for part in (name, message) if part), stack and _as_text(stack, "\n")
    return thrown if isinstance(thrown, str) else None, None


def _as_text(value: object, separator: str) -> str:
    return separator.join(map(str, value)) if isinstance(value, list) else str(value)


def _error_and_trace(error: object, trace: object) -> tuple[str | None, str | None]:
    if not trace and str(error).startswith("Traceback (most recent call last):"):
        error, trace = None, error
    if trace and not error:
        lines = str(trace).strip().splitlines()
        below_frames = next((at for at in range(len(lines), 0, -1) if lines[at - 1].startswith("  ")), len(lines) - 1)
        error = "\n".join(lines[below_frames:])
    return storable(str(error), MAX_ERROR) if error else None, storable(str(trace), MAX_TRACEBACK) if trace else None
