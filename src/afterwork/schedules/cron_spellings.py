"""Rewrites what other crons accept into what cronsim does. Whatever is wrong is left for cronsim to refuse."""

import re

from afterwork.model.errors import InvalidInput

_NAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_RANGE = re.compile(r"([0-9]{1,2})-([0-9]{1,2})(?:/([1-9][0-9]?))?")


def plain_fields(expression: str) -> list[str]:
    """Six fields, seconds first, unless the expression has the wrong number."""
    text = ",".join(part.strip() for part in expression.lower().split(","))
    if text == "@reboot":
        raise InvalidInput(
            "'@reboot' is no schedule; use the App's `lifespan` for what each worker does when it starts, "
            "or enqueue the job when you deploy."
        )
    fields = _NAMES.get(text, text).split()
    if len(fields) not in (5, 6):
        return fields
    if len(fields) == 6 and fields[3] == "?" and re.search("(^|[,-])[0-9]", fields[5]):
        raise InvalidInput(
            f"The cron expression {expression!r:.100} may be Quartz's, where 1 is Sunday, while here it is Monday; "
            "name the weekday, as in 'mon' or 'fri#3'."
        )
    second, minute, hour, day, month, weekday = ["0", *fields][-6:]
    return [
        second,
        minute,
        _unwrapped(hour, range(24)),
        "*" if day == "?" else day,
        _unwrapped(_numbered(month, _MONTHS, 1), range(1, 13)),
        "*" if weekday == "?" else _unwrapped(_numbered(weekday, _WEEKDAYS, 0), range(7), {7: 0}),
    ]


def _numbered(field: str, names: tuple[str, ...], first: int) -> str:
    """A name may be cut anywhere after its third letter, and a weekday's may end in the L of "last"."""
    numbers = {name[:end]: str(n) for n, name in enumerate(names, first) for end in range(3, len(name) + 1)}
    numbers = {f"{name}l": f"{number}l" for name, number in numbers.items()} | numbers
    return re.sub("[a-z0-9]+", lambda word: numbers.get(word[0], word[0]), field)


def _unwrapped(field: str, cycle: range, synonyms: dict[int, int] | None = None) -> str:
    """Spells out the ranges that pass the end of the cycle, such as fri-mon."""
    terms = field.split(",")
    for position, term in enumerate(terms):
        if (parts := _RANGE.fullmatch(term)) and int(parts[1]) > int(parts[2]):
            start, end = (synonyms or {}).get(int(parts[1]), int(parts[1])), int(parts[2])
            if start in cycle and end in cycle:
                values = [*cycle, *cycle][cycle.index(start) :][: (end - start) % len(cycle) + 1]
                terms[position] = ",".join(map(str, values[:: int(parts[3] or 1)]))
    return ",".join(terms)
