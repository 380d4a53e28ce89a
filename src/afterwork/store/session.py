"""One connection, for the length of one transaction or one plain read."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, CursorResult, Executable, Table

_T = TypeVar("_T")
_ROWS_PER_STEP = 1000

Params = Mapping[str, Any]
Step = tuple[Executable, Params | Sequence[Params] | None]
# Statements without I/O: a plan yields each one and is sent its rows, so any connection can run it.
Plan = Generator[Step, Sequence[Any], _T]


def insert_plan(table: Table, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Plan[None]:
    remaining = iter(rows)
    while some := [dict(zip(columns, row, strict=True)) for row in islice(remaining, _ROWS_PER_STEP)]:
        yield table.insert(), some


class Opening(NamedTuple):
    """A transaction that has not begun yet, so that its first statement may share that round trip."""

    mode: str
    lock_wait: float
    send: Callable[["Session", "Opening"], None]
    then: Callable[[], None] = lambda: None  # is called once it is on its way


class Session:
    opening: Opening | None = None
    # Only where the planner is held to indexes. A scan of a small table would be kept after the table has grown.
    keeps_plans = False

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def connection(self) -> Connection:
        if opening := self.take_opening():
            opening.send(self, opening)
        return self._connection

    def take_opening(self) -> Opening | None:
        opening, self.opening = self.opening, None
        return opening

    @property
    def driver(self) -> Any:
        return self.connection.connection.dbapi_connection

    def execute(self, statement: Executable, params: Params | Sequence[Params] | None = None) -> CursorResult[Any]:
        return self.connection.execute(statement, params)

    def rows(self, statement: Executable) -> Sequence[Any]:
        return self.connection.execute(statement).all()

    def column(self, statement: Executable) -> list[Any]:
        return list(self.connection.execute(statement).scalars())

    def scalar(self, statement: Executable) -> Any:
        return self.connection.execute(statement).scalar()

    def run(self, plan: Plan[_T]) -> _T:
        rows: Any = None
        try:
            while True:
                result = self.execute(*plan.send(rows))
                rows = result.all() if result.returns_rows else []
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
