"""The forms that change things. Each is declared once, for its dialog, for its checks, and for showing it again."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams

from afterwork.config.sections import QueueLimits
from afterwork.model.durations import parse_age, parse_duration, parse_rate
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.filter import parse_filter, parse_where
from afterwork.model.instants import to_micros
from afterwork.model.job import FINAL_STATUSES
from afterwork.model.keys import Parser, keys_of
from afterwork.model.text import MAX_QUEUE_LENGTH, MAX_REASON_LENGTH, check_name, check_tags, one_of
from afterwork.model.values import parse_payload
from afterwork.queue.options import EnqueueOptions


class Mistakes(InvalidInput):
    def __init__(self, by_field: Mapping[str, str]) -> None:
        super().__init__(" ".join(by_field.values()))
        self.by_field = by_field


class Field(NamedTuple):
    name: str
    label: str
    read: Parser = lambda text, _: text  # from what was typed, and the label to name it by
    hint: str = ""
    required: bool = False
    kind: str = "text"  # or "lines", "check" or "choice"
    options: tuple[str, ...] = ()  # of a choice, whose hint stands for none of them


class Dialog(NamedTuple):
    title: str
    note: str
    rows: list[list[Field]]
    submit: str = "Preview"
    carries: tuple[str, ...] = ()  # hidden fields

    def read(self, form: QueryParams) -> dict[str, Any]:
        """The fields that were filled in. It raises Mistakes with every one that is wrong."""
        fields, values, mistakes = {field.name: field for row in self.rows for field in row}, {}, {}
        for name in form.keys() - {*fields, *self.carries}:
            raise InvalidInput(unknown_name("field", name[:60], fields))
        for name, field in fields.items():
            label = f"“{field.label}”"
            try:
                if name in form:
                    values[name] = field.read(form[name], label)
                elif field.required:
                    raise InvalidInput(f"{label} must be filled in.")
            except InvalidInput as error:
                mistakes[name] = str(error)
        if mistakes:
            raise Mistakes(mistakes)
        return values


def _checked(parse: Parser) -> Parser:
    """The core takes the text itself, and parses it again."""
    return lambda text, label: (parse(text, label), text)[1]


def _name(limit: int) -> Parser:
    return lambda text, label: check_name(text, label, limit)


def _number(parse: Parser) -> Parser:
    return lambda text, label: parse(int(text) if re.fullmatch(r"-?[0-9]{1,20}", text) else text, label)


def _condition(text: str, label: str) -> dict[str, list[str]]:
    if "=" not in text:
        raise InvalidInput(f"{label} must look like path=value.")
    parse_filter(where=(where := parse_where([text])))
    return where


def _choice(name: str, label: str, options: tuple[str, ...], none: str = "") -> Field:
    return Field(name, label, one_of(*options), none, kind="choice", options=options)


def _check(name: str, label: str) -> Field:
    return Field(name, label, lambda *text: bool(one_of("yes")(*text)), kind="check")


_SEARCHES: dict[str, Parser] = {
    "queue": _name(MAX_QUEUE_LENGTH),
    "task": check_name,
    "tag": check_name,
    "where": _condition,
    **dict.fromkeys(("created_after", "created_before", "finished_after", "finished_before"), to_micros),
    **dict.fromkeys(("since", "until"), to_micros),
}


def search_mistake(name: str, text: str | None, label: str) -> str | None:
    """What is wrong with one field of a search."""
    try:
        if text and name in _SEARCHES:
            _SEARCHES[name](text, f"“{label}”")
    except InvalidInput as error:
        return str(error)
    return None


def has_search_mistake(wanted: Mapping[str, Any]) -> bool:
    listed = {name: value if isinstance(value, list) else [value] for name, value in wanted.items()}
    return any(search_mistake(name, text, name) for name, texts in listed.items() for text in texts)


_JOB = keys_of(EnqueueOptions)
_QUEUE = Field("queue", "Queue", _name(MAX_QUEUE_LENGTH), "all")
_REASON = Field("reason", "Reason", _name(MAX_REASON_LENGTH), "for the journal; no personal data")
_RATE = Field("rate", "Rate", lambda *rate: parse_rate(*rate).text, "5/s")

RETRY = Dialog(
    "Retry every matching job",
    "Completed and cancelled jobs run again only if the filter names that status. A rate spreads the jobs out.",
    [[_RATE]],
    carries=("back",),
)
CANCEL = Dialog("Cancel every matching job", "", [])
ERASE = Dialog(
    "Erase every matching job from every tier",
    "This also reaches terminated schedules, and old files that no search shows.",
    [[_REASON], [_check("redact", "Only blank the contents, and keep the record that each job ran")]],
)
PURGE = Dialog(
    "Delete archived jobs for good",
    "Holds, floors and queues that are kept for ever are spared. Nothing is deleted before you confirm the preview.",
    [
        [Field("older_than", "Archived longer ago than", _checked(parse_duration), "90d, 6mo or 7y", required=True)],
        [_QUEUE, _choice("status", "Status", tuple(map(str, FINAL_STATUSES)), "all")],
        [_REASON],
    ],
)
ARCHIVE = Dialog(
    "Archive finished jobs",
    "This moves jobs out of the job tables, and deletes none.",
    [
        [
            Field(
                "policy",
                "Finished longer ago than",
                lambda *age: {"archive_after": _checked(parse_age)(*age)},
                "as the policy says, or an age such as 7d",
            )
        ],
        [_QUEUE, _choice("reason", "Reason", ("manual", "compliance", "maintenance"))],
    ],
)
HOLD_MATCHES = Dialog("Hold every matching job, now and later", "", [[_REASON._replace(required=True)]], "Add the hold")
HOLD = HOLD_MATCHES._replace(
    title="Add a hold",
    note="No job that matches, now or later, can be deleted, erased or redacted. With no filter, that is every job.",
    rows=[
        *HOLD_MATCHES.rows,
        [_QUEUE._replace(hint="any"), Field("task", "Task", check_name, "any")],
        [Field("tag", "Tag", check_name, "user:7"), Field("where", "Payload", _condition, "path=value")],
    ],
)
EXPORT = Dialog(
    "Export every matching job",
    "Encrypted jobs stay encrypted in the file: their payloads, results, errors and logs cannot be read there. "
    "The journal records the export.",
    [
        [_choice("format", "Format", ("jsonl", "csv", "parquet"))],
        [_check("with_manifest", "With its manifest, as a zip")],
    ],
    "Download",
)
EXPORT_WITH_KEYS = EXPORT._replace(rows=[*EXPORT.rows, [_check("plain_text", "Write encrypted jobs as plain text")]])
LIMITS = Dialog(
    "Limits",
    "They hold over all workers. A blank field goes back to the limit in the settings, if there is one.",
    [[Field("concurrency", "Jobs at once", _number(keys_of(QueueLimits)["concurrency"].parse), "10")], [_RATE]],
    "Save",
    carries=("shown_concurrency", "shown_rate"),
)
NEW_JOB = Dialog(
    "New job",
    "",
    [
        [Field("payload", "Arguments by name, as JSON", lambda text, _: parse_payload(text), "{}", kind="lines")],
        [
            Field("queue", "Queue", _JOB["queue"].parse, "the task's"),
            Field("priority", "Priority", _number(_JOB["priority"].parse), "the task's"),
            Field("delay", "Delay", _checked(parse_duration), "5m"),
        ],
        [
            Field("tags", "Tags", lambda text, _: check_tags(map(str.strip, text.split(","))), "user:7, urgent"),
            Field("unique_key", "Unique key", _JOB["unique_key"].parse),
        ],
    ],
    "Enqueue",
    carries=("task", "once"),
)
