"""Lists, reads and deletes the finished rows of another queue's table. It needs no index but the primary key."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from afterwork.model.errors import SourceError
from afterwork.store.dialects.base import array_text
from afterwork.store.foreign.schema import Schema
from afterwork.store.transaction import Tx

HOUR = 3_600_000  # in milliseconds, like every time here

Row = tuple[Any, ...]

_decode_row = msgspec.json.Decoder(tuple[Any, ...]).decode
_PAGE = 10_000
_MOST_HOURS_NAMED = 2000
_HASH = {"postgresql": "hashtext(CAST({} AS text))", "mysql": "CRC32({})", "sqlite": "crc32({})"}


class Child(NamedTuple):
    """A table whose rows belong to a job."""

    schema: Schema
    column: str
    parent_column: str


class Ending(NamedTuple):
    """The rows of a child table that say when a job finished."""

    child: Child
    at: str
    column: str
    values: tuple[str, ...]


class Tally(NamedTuple):
    """The rows of one status that finished within one hour. The weight changes if any is swapped for another."""

    status: str | None
    hour: int | None
    rows: int
    weight: int
    first: int | None


@dataclass
class ForeignTable:
    schema: Schema
    key: tuple[str, ...]
    status: str | None
    finished: tuple[str, ...] | Ending  # of several columns, the latest counts
    children: Mapping[str, Child] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [*self.schema.types]

    def tally(self, tx: Tx, until: int, future: int) -> list[Tally]:
        """Leaves out the rows that finished after `until`, but before `future`."""
        hour = _hour(tx)
        sums = f"status, {hour}, COUNT(*), SUM(at + hash - {hour} * {HOUR}), MIN(at)"
        where = f"at IS NULL OR at <= {until:d} OR at >= {future:d}"
        rows = _fetch(tx, f"SELECT {sums} FROM {self._listing()} WHERE {where} GROUP BY 1, 2")
        return [Tally(status, hour, rows, int(weight or 0), first) for status, hour, rows, weight, first in rows]

    def list_rows(
        self,
        tx: Tx,
        until: int,
        statuses: Collection[str],
        hours: Collection[int],
        also: Sequence[str],
        on_page: Callable[[list[Row]], object],
    ) -> None:
        """Gives each row's finish, hash, size, key and the columns in `also`, earliest first."""
        named = [self.schema.value(column) for column in (*self.key, *also)]
        listing = self._listing(f"{self.schema.size()} AS size", *(f"{one} AS c{n}" for n, one in enumerate(named)))
        where = f"at BETWEEN {min(hours) * HOUR:d} AND {until:d}"
        where += f" AND status IN ({_literals(tx, statuses)})" if self.status else ""
        if len(hours) <= _MOST_HOURS_NAMED:
            where += f" AND {_hour(tx)} IN ({_literals(tx, hours)})"
        columns = ["at", "hash", "size", *(f"c{n}" for n in range(len(named)))]
        packed = self.schema.fits_json
        query = f"SELECT {_pack(columns) if packed else ', '.join(columns)} FROM {listing} WHERE {where} ORDER BY at"
        if tx.dialect.name == "postgresql":
            tx.dialect.run(tx, f"DECLARE listing NO SCROLL CURSOR FOR {query}")
            while page := _fetch(tx, f"FETCH {_PAGE} FROM listing"):
                on_page(page)
            return
        cursor = tx.driver.cursor(*([_unbuffered()] if tx.dialect.name == "mysql" else []))
        cursor.execute(query)
        while page := cursor.fetchmany(_PAGE):
            on_page(_unpack(page) if packed else [*page])

    def read(self, tx: Tx, keys: Sequence[Row]) -> list[Row]:
        """Whole rows. Each ends with what `delete` needs to see that it is unchanged."""
        values = [*map(self.schema.value, self.columns), *self._version(tx)]
        return self._select(tx, values, keys)

    def key_of(self) -> Callable[[Row], Row]:
        places = [self.columns.index(column) for column in self.key]
        return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))

    def read_children(self, tx: Tx, rows: Sequence[Row]) -> dict[str, dict[str, list[Row]]]:
        """By table, and then by the value that ties them to their job, as text, since its type may differ there."""
        found: dict[str, dict[str, list[Row]]] = {}
        for name, (schema, column, parent_column) in self.children.items():
            found[name], place = {}, [*schema.types].index(column)
            order = ", ".join(f"t.{schema.quote(one)}" for one in schema.key or (column,))
            query = f"SELECT {', '.join(map(schema.value, schema.types))} FROM {schema.sql} t"
            ties = self._ties(parent_column, rows)
            for row in _fetch(tx, f"{query} WHERE {_among(tx, schema, column, ties)} ORDER BY {order}"):
                found[name].setdefault(str(row[place]), []).append(row)
            for stray in found[name].keys() - map(str, ties):
                raise SourceError(f"In {schema.name}, the {column} {stray!r:.60} is a job's, but is spelt otherwise.")
        return found

    def children_of(self, rows: Sequence[Row], name: str, found: Mapping[str, list[Row]]) -> list[list[Row] | None]:
        ties = map(itemgetter(self.columns.index(self.children[name].parent_column)), rows)
        return [None if tie is None else found.get(str(tie)) for tie in ties]

    def delete(self, tx: Tx, rows: Sequence[Row], children: Mapping[str, Mapping[str, list[Row]]]) -> int:
        """Deletes those that are as they were read and that nobody has locked, with their children."""
        key_of, version = self.key_of(), self._version(tx)
        keys, lock = [*map(key_of, rows)], "" if tx.dialect.name == "sqlite" else " FOR UPDATE SKIP LOCKED"
        if version:
            now = set(self._select(tx, [*map(self.schema.value, self.key), *version], keys, lock))
            same = [row for key, row in zip(keys, rows, strict=True) if (*key, row[-1]) in now]
        else:
            now = set(self._select(tx, [*map(self.schema.value, self.columns)], keys, lock))
            same = [row for row in rows if row in now]
        for name, found in self.read_children(tx, same).items() if same else ():
            present, past = (self.children_of(same, name, one) for one in (found, children[name]))
            same = [row for row, has, had in zip(same, present, past, strict=True) if has == had]
        for schema, column, parent_column in self.children.values() if same else ():
            if ties := self._ties(parent_column, same) - self._shared_ties(tx, parent_column, same):
                _delete(tx, schema, _among(tx, schema, column, ties, ""))
        for where in self._by_key(tx, [*map(key_of, same)], ""):
            _delete(tx, self.schema, where)
        return len(same)

    def _version(self, tx: Tx) -> list[str]:
        # A view has no xmin, and no primary key either.
        return ["CAST(t.xmin AS text)"] if tx.dialect.name == "postgresql" and self.schema.key else []

    def _ties(self, column: str, rows: Sequence[Row]) -> set[Any]:
        return set(map(itemgetter(self.columns.index(column)), rows)) - {None}

    def _shared_ties(self, tx: Tx, column: str, rows: Sequence[Row]) -> set[Any]:
        """Those that another job has too."""
        if self.key == (column,):
            return set()
        schema, own = self.schema, set(map(self.key_of(), rows))
        query = f"SELECT {', '.join(map(schema.value, (column, *self.key)))} FROM {schema.sql} t"
        found = _fetch(tx, f"{query} WHERE {_among(tx, schema, column, self._ties(column, rows))}")
        return {row[0] for row in found if row[1:] not in own}

    def _select(
        self, tx: Tx, values: Sequence[str], keys: Sequence[Row], suffix: str = "", pack: bool = True
    ) -> list[Row]:
        packed = pack and self.schema.fits_json
        table = self.schema.sql + (
            " t FORCE INDEX (PRIMARY)" if tx.dialect.name == "mysql" and self.schema.key else " t"
        )
        query = f"SELECT {_pack(values) if packed else ', '.join(values)} FROM {table}"
        rows = [row for where in self._by_key(tx, keys) for row in _fetch(tx, f"{query} WHERE {where}{suffix}")]
        if packed and (None,) in rows:  # the array would be longer than max_allowed_packet
            return self._select(tx, values, keys, suffix, pack=False)
        return _unpack(rows) if packed else rows

    def _by_key(self, tx: Tx, keys: Sequence[Row], prefix: str = "t.") -> Iterable[str]:
        """One condition for each value of the key's leading columns."""
        groups: dict[Row, list[Any]] = {}
        for key in keys:
            groups.setdefault(key[:-1], []).append(key[-1])
        for leading, last in groups.items():
            parts = zip(self.key, [*([value] for value in leading), last], strict=True)
            yield " AND ".join(_among(tx, self.schema, column, values, prefix) for column, values in parts)

    def _listing(self, *more: str) -> str:
        schema, joined = self.schema, ""
        if isinstance(self.finished, Ending):
            (child, column, parent_column), at, kind, values = self.finished
            ends = f"CAST(t.{child.quote(kind)} AS text) IN ({', '.join(map(repr, values))})"
            latest = f"SELECT t.{child.quote(column)} AS job, MAX({child.milliseconds(at)}) AS at FROM {child.sql} t"
            joined = f" LEFT JOIN ({latest} WHERE {ends} GROUP BY 1) e ON e.job = t.{schema.quote(parent_column)}"
            finish = "e.at"
        elif len(self.finished) == 1:
            finish = schema.milliseconds(self.finished[0])
        else:
            each = ", ".join(f"COALESCE({schema.milliseconds(column)}, 0)" for column in self.finished)
            finish = f"NULLIF({'max' if schema.dialect == 'sqlite' else 'GREATEST'}({each}), 0)"
        as_text = "CHAR" if schema.dialect == "mysql" else "text"
        status = f"CAST(t.{schema.quote(self.status)} AS {as_text})" if self.status else "NULL"
        last = f"t.{schema.quote(self.key[-1])}"
        whole = schema.dialect == "sqlite" and "int" in schema.types[self.key[-1]]
        hashed = f"{last} % 2147483647 * ({last} % 65521) % 2147483647" if whole else _HASH[schema.dialect].format(last)
        columns = ", ".join([f"{status} AS status", f"{finish} AS at", f"{hashed} AS hash", *more])
        # The offset keeps the database from working the finish out again wherever it is used.
        fence = {"postgresql": " OFFSET 0", "sqlite": " LIMIT -1 OFFSET 0", "mysql": ""}[schema.dialect]
        return f"(SELECT {columns} FROM {schema.sql} t{joined}{fence}) listing"


def read_column(tx: Tx, schema: Schema, column: str, after: int, without: Collection[int]) -> list[Row]:
    """A page of a table's `id` and one other column."""
    where = f" WHERE t.id > {after:d}" + (f" AND t.id NOT IN ({_literals(tx, without)})" if without else "")
    return _fetch(tx, f"SELECT t.id, {schema.value(column)} FROM {schema.sql} t{where} ORDER BY t.id LIMIT 500")


def _hour(tx: Tx) -> str:
    return f"at {'DIV' if tx.dialect.name == 'mysql' else '/'} {HOUR}"


def _fetch(tx: Tx, query: str) -> list[Row]:
    cursor = tx.driver.cursor()
    cursor.execute(query)
    return [*cursor.fetchall()]


def _pack(values: Sequence[str]) -> str:
    """PyMySQL takes about as long over each value as over a row that is packed into one."""
    return f"JSON_ARRAY({', '.join(values)})"


def _unpack(rows: Iterable[Row]) -> list[Row]:
    return [_decode_row(text) for (text,) in rows]


def _delete(tx: Tx, schema: Schema, where: str) -> None:
    if tx.dialect.name == "mysql" and schema.key and where.startswith(schema.quote(schema.key[0])):
        # Left to itself the planner may scan a small table, and wait for its workers' rows.
        tx.dialect.run(tx, "SET sql_safe_updates = 1")
        tx.dialect.run(tx, f"DELETE FROM {schema.sql} WHERE {where}")
        tx.dialect.run(tx, "SET sql_safe_updates = 0")
    else:
        tx.driver.cursor().execute(f"DELETE FROM {schema.sql} WHERE {where}")


def _among(tx: Tx, schema: Schema, column: str, values: Collection[Any], prefix: str = "t.") -> str:
    named = f"{prefix}{schema.quote(column)}"
    if tx.dialect.name == "postgresql" and schema.form(column) != "bytes" and (listed := array_text([*values])):
        # One constant of no stated type is read as an array of the column's own, and far faster than a list.
        return f"{named} = ANY({_literals(tx, [listed])})"
    return f"{named} IN ({_literals(tx, values) or 'NULL'})"


def _literals(tx: Tx, values: Iterable[Any]) -> str:
    dialect = tx.dialect.name

    def literal(value: Any) -> str:
        if isinstance(value, bytes):
            return f"decode('{value.hex()}', 'hex')" if dialect == "postgresql" else f"x'{value.hex()}'"
        if not isinstance(value, str):
            return repr(value)
        escaped = (value if dialect == "sqlite" else value.replace("\\", "\\\\")).replace("'", "''")
        return f"E'{escaped}'" if dialect == "postgresql" else f"'{escaped}'"

    return ",".join(map(literal, values))


def _unbuffered() -> Any:
    from pymysql.cursors import SSCursor

    return SSCursor
