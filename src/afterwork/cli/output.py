"""Tables, JSON, CSV and progress bars. Users' text is printed as text: no markup, no control codes."""

import csv
import dataclasses
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from itertools import chain, islice
from typing import Any, NoReturn, TypeVar

import msgspec
import typer
from rich.cells import cell_len

from afterwork.model.durations import roughly
from afterwork.model.results import LEFT_BECAUSE, OnProgress
from afterwork.model.text import MAX_COUNT, for_spreadsheet, for_terminal

TABLE_LIMIT = 100

_ROWS_FOR_WIDTHS = 1000
_BAR_AFTER = 0.3

_T = TypeVar("_T")


class ListFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def say(text: str = "") -> None:
    print(for_terminal(text))


def complain(text: str) -> None:
    print(for_terminal(text), file=sys.stderr)


def fail(*problems: str) -> NoReturn:
    for problem in problems:
        complain(f"Error: {problem}")
    raise typer.Exit(1)


def report(format: str, value: object, *lines: str) -> None:
    """Prints the value as JSON, or else the lines."""
    if format == "json":
        print(to_json(value, indent=2))
    else:
        for line in lines:
            say(line)


def to_json(value: object, indent: int = -1) -> str:
    if dataclasses.is_dataclass(value) and isinstance(duration := getattr(value, "duration", None), timedelta):
        value = vars(value) | {"duration": duration.total_seconds()}
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    # JSON escapes only the lowest control codes, and a terminal obeys more.
    return text if text.isascii() else for_terminal(text, as_json=True)


def rows_to_read(format: str, limit: int | None) -> int:
    """For a `listing` that is cut where no limit is given. One row more tells whether it was."""
    return limit if limit is not None else TABLE_LIMIT + 1 if format == "table" else MAX_COUNT


def listing(
    format: str,
    items: Iterable[_T],
    columns: Sequence[str],
    *,
    row: Callable[[_T], Mapping[str, Any]] = dataclasses.asdict,  # type: ignore[assignment]
    in_table: Sequence[str] = (),
    as_json: Callable[[_T], object] = lambda item: item,
    text: Callable[[object], str] | None = None,
    empty: str = "Nothing found.",
    cut: bool = False,
) -> None:
    """Streams a list. If reading it fails midway, the JSON stays unclosed, so that it cannot pass for whole.

    With `cut`, a table stops at TABLE_LIMIT rows, and says so.
    """
    remaining = iter(items)
    first = list(islice(remaining, 1))
    items = chain(first, remaining)
    if format == "json":
        sys.stdout.write("[")
        for position, item in enumerate(items):
            sys.stdout.write(f"{',' if position else ''}\n{to_json(as_json(item))}")
        print("\n]" if first else "]")
    elif format == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_csv_cell, columns))
        writer.writerows([_csv_cell(values[name]) for name in columns] for values in map(row, items))
    elif first:
        shown, rows = in_table or columns, map(row, islice(items, TABLE_LIMIT if cut else None))
        table(shown, ([values[name] for name in shown] for values in rows), text)
        if cut and next(remaining, None):
            complain(f"Only the first {TABLE_LIMIT} are shown; give --limit, or --format csv for all.")
    else:
        say(empty)


def table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], text: Callable[[object], str] | None = None
) -> None:
    """Columns are never cut, so that an id can always be copied."""
    remaining, text = iter(rows), text or text_of
    head: list[Sequence[object]] = []
    try:
        head.extend(islice(remaining, _ROWS_FOR_WIDTHS))
    finally:  # rows read before an error are still shown
        titles = [
            text_of(name.replace("_", " ").upper())
            + (" (UTC)" if any(isinstance(one[at], datetime) for one in head) else "")
            for at, name in enumerate(columns)
        ]
        numeric = [any(type(one[at]) in (int, float) for one in head) for at in range(len(columns))]
        cells = [titles, *([*map(text, one)] for one in head)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

        def show(line: Sequence[str]) -> None:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
            padded = [gap + cell if right else cell + gap for cell, gap, right in zip(line, gaps, numeric, strict=True)]
            print("  ".join(padded).rstrip())

        for line in cells:
            show(line)
    for one in remaining:
        show([*map(text, one)])


def text_of(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.1f}"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
        case timedelta():
            return roughly(value.total_seconds())
        case dict():
            return to_json(value) if value else "-"
        case list():
            return ", ".join(map(text_of, value)) or "-"
    return for_terminal(str(value)).replace("\n", "\\n").replace("\t", " ")


def reasons_text(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {LEFT_BECAUSE[why]}" for why, count in reasons.items())


@contextmanager
def progress(description: str) -> Iterator[OnProgress | None]:
    """A bar on standard error, if that is a terminal and the work takes a while. A total of 0 is unknown."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True), transient=True)
    task, started = bar.add_task(description, total=None), time.monotonic()
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total or None)
            if not bar.live.is_started and time.monotonic() - started > _BAR_AFTER:
                stack.enter_context(bar)

        yield update


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        return for_spreadsheet(for_terminal(value))
    return value if value is None or type(value) in (int, float) else to_json(value).strip('"')
