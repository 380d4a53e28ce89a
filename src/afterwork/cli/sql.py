"""`afterwork sql`"""

from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from typer import Argument

from afterwork.app import App
from afterwork.cli.options import TABLE, RowsFormat, Wanted, command, require_database
from afterwork.cli.output import listing, text_of, to_json
from afterwork.model.errors import InvalidInput


@command()
def sql(
    app: App,
    query: Annotated[str, Argument(help="A SELECT in DuckDB's dialect, on the tables jobs and attempts.")],
    wanted: Wanted,
    format: RowsFormat = TABLE,
) -> None:
    """Answer a question in SQL, over live jobs and every tier."""
    require_database(app)
    with app.jobs.sql(query, **wanted) as result:
        names = _distinct(result.schema.names)
        listing(format, _rows(result, names), names, row=lambda row: row, text=_in_full, empty="No rows.")


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        while name in distinct:
            name += "_"
        distinct.append(name)
    return distinct


def _rows(result: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    for batch in result:
        try:
            columns = [column.to_pylist() for column in batch.columns]
        except (OverflowError, ValueError) as error:
            raise InvalidInput(f"A value of the result cannot be printed ({error}); cast it to text.") from None
        yield from (dict(zip(names, map(_plain, row), strict=True)) for row in zip(*columns, strict=True))


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | float() | None:
            return value
        case datetime():
            return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
        case Decimal():  # as which a sum of integers comes
            return int(value) if value.as_tuple().exponent == 0 else value
        case tuple() if hasattr(value, "nanoseconds"):  # an interval, in which SQL counts a month as 30 days
            return (value[0] * 30 + value[1]) * 86400 + value[2] / 1e9
        case dict():
            return {key: _plain(member) for key, member in value.items()}
        case list() | tuple():
            return [*map(_plain, value)]
    return value


def _in_full(value: object) -> str:
    """Any number may be a year, an id or a few microseconds, so none is grouped or rounded to tenths."""
    if type(value) in (int, float):
        return repr(value if isinstance(value, int) else float(f"{value:.15g}"))
    return text_of(to_json(value) if isinstance(value, list) else value)
