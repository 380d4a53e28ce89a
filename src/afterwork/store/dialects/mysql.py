"""MySQL 8 and MariaDB, through PyMySQL."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import pymysql
import sqlalchemy as sa
from sqlalchemy import URL, Column, ColumnElement, Engine, Executable, Index, Table, select, text
from sqlalchemy.dialects import mysql

from afterwork.model.errors import (
    AfterworkError,
    ConfigError,
    DatabaseBusy,
    DatabaseError,
    DatabaseTimeout,
    DatabaseUnavailable,
    NotMigrated,
    RowRefused,
)
from afterwork.model.record import id_of_line
from afterwork.model.text import MAX_QUEUE_LENGTH
from afterwork.store.bounded_reads import read_bounded, select_bounded
from afterwork.store.dialects.base import LOCK_WAIT, NO_WAIT, Dialect, Mode, Names, Take, upsert_changes
from afterwork.store.dialects.mysql_options import connect, driver_arguments, read_options
from afterwork.store.session import Params, Session

_STATEMENT_BYTES = 1 << 20
_SHORTEST_HOP, _LONGEST_HOP = 64, 50_000
_READ_ONLY = (1290, 1792, 1836)
_ERRORS: dict[int, type[AfterworkError]] = {
    1213: DatabaseBusy,
    1020: DatabaseBusy,
    1146: NotMigrated,
    **dict.fromkeys((1205, 1317, 1969, 3024), DatabaseTimeout),
    **dict.fromkeys((1062, 1118, 1153, 1366, 1406, 1644, 3819, 4025), RowRefused),
    # Refused logins, shutdowns, killed connections, full disks and read-only servers.
    **dict.fromkeys((0, 1021, 1040, 1044, 1045, 1049, 1053, 1114, 1698, 1927, 4031), DatabaseUnavailable),
    **dict.fromkeys((1047, 1203, 1226, *_READ_ONLY), DatabaseUnavailable),
}
_ID_COLUMN = "id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin PATH '$'"
_LOCK_NAME = "CONCAT('afterwork.', LEFT(DATABASE(), 50))"


class MySQL(Dialect):
    name = "mysql"
    now = sa.literal_column("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", sa.BigInteger)
    driver_error = pymysql.Error
    compiler = mysql.dialect(paramstyle="pyformat")

    def create_engine(self) -> Engine:
        options = read_options({**({"password": self.url.password} if self.url.password else {}), **self.url.query})

        def on_connect(_dialect: object, _entry: object, _args: object, arguments: dict[str, Any]) -> Any:
            return connect(arguments | driver_arguments(options))

        engine = super().create_engine()
        sa.event.listen(engine, "do_connect", on_connect)
        return engine

    def engine_url(self) -> URL:
        return self.url.set(query={})

    def connect_args(self) -> dict[str, Any]:
        return {"connect_timeout": 10, "read_timeout": 300, "write_timeout": 300}

    def prepare_connection(self, driver: Any) -> None:
        driver.set_character_set("utf8mb4")
        cursor = driver.cursor()
        # The default level locks the gaps between rows, which makes producers and workers deadlock.
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        cursor.execute(f"SET sql_mode = 'STRICT_ALL_TABLES', lock_wait_timeout = {LOCK_WAIT:.0f}")
        # A process that freezes in mid-transaction must not keep its row locks for ever.
        self._is_mariadb = "MariaDB" in driver.get_server_info()
        if self._is_mariadb:
            cursor.execute("SET idle_transaction_timeout = 60, in_predicate_conversion_threshold = 0")
        else:
            cursor.execute("SET wait_timeout = 60")
        cursor.execute("SELECT @@max_allowed_packet, @@log_bin AND @@sql_log_bin AND NOT @@read_only")
        self._max_packet, logs_writes = cursor.fetchone()
        by_statement = "SHOW VARIABLES WHERE variable_name = 'binlog_format' AND value = 'STATEMENT'"
        if logs_writes and cursor.execute(by_statement):
            raise ConfigError(
                "The server has binlog_format=STATEMENT, under which it refuses writes at READ COMMITTED; "
                "set it to ROW or MIXED."
            )

    def begin(self, session: Session, mode: Mode, lock_wait: float = LOCK_WAIT) -> bool:
        seconds = 0 if self._is_mariadb and lock_wait <= NO_WAIT else math.ceil(lock_wait)
        if mode == "write" and session.connection.info.get("lock_wait") != seconds:
            self.run(session, f"SET innodb_lock_wait_timeout = {seconds}")
            session.connection.info["lock_wait"] = seconds
        if mode == "snapshot":
            self.run(session, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        if mode != "probe":
            self.run(session, "START TRANSACTION")
        return mode != "probe"

    def run(self, session: Session, sql: str) -> None:
        session.driver.query(sql)

    def classify(self, error: Exception) -> type[AfterworkError]:
        code = error.args[0] if error.args and isinstance(error.args[0], int) else 0
        return _ERRORS.get(code, DatabaseUnavailable if 2000 <= code < 3000 else DatabaseError)

    def is_read_only(self, error: Exception) -> bool:
        return bool(error.args) and error.args[0] in _READ_ONLY

    def cause(self, error: Exception) -> str:
        return str(error.args[-1] if error.args else "") or "the connection was lost"

    def find_column(self, table: str, name: str) -> Executable:
        query = "SELECT 1 FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = :table"
        return text(f"{query} AND column_name = :name").bindparams(table=table, name=name)

    def find_index(self, name: str) -> Executable:
        query = "SELECT 1 FROM information_schema.statistics WHERE table_schema = DATABASE() AND index_name = :name"
        return text(query).bindparams(name=name)

    @contextmanager
    def migration_lock(self, session: Session) -> Iterator[None]:
        if not session.scalar(text(f"SELECT GET_LOCK({_LOCK_NAME}, 240)")):
            raise DatabaseTimeout("Another process has been migrating this database for four minutes.")
        try:
            self.run(session, "SET lock_wait_timeout = 20")  # whoever comes after waits behind a change to a table
            yield
            self.run(session, "COMMIT")  # before the next process looks
        finally:
            if not session.connection.invalidated:  # or else the lock has gone with the connection
                self.run(session, f"SET lock_wait_timeout = {LOCK_WAIT:.0f}")
                session.execute(text(f"SELECT RELEASE_LOCK({_LOCK_NAME})"))

    def using(self, query: Any, index: Index) -> Any:
        # A filesort would lock every candidate row.
        return query.with_hint(index.table, f"FORCE INDEX ({index.name})")

    def first_in(self, query: Any, index: Index) -> Any:
        # MySQL does not see that an outer query's value fixes a column, and would sort; MariaDB sorts if told.
        return super().first_in(query if self._is_mariadb else query.order_by(*index.expressions[:-1]), index)

    def by_id(self, statement: Any) -> Any:
        # On a small table the planner prefers a scan, which waits for other workers' rows.
        if isinstance(statement, sa.Select):
            return statement.with_hint(statement.get_final_froms()[0], "FORCE INDEX (PRIMARY)")
        return statement.with_hint("FORCE INDEX (PRIMARY)")

    def taker(self, index: Index, where: ColumnElement[bool], change: dict[str, Any] | None = None) -> Take:
        table, order = index.table, index.expressions[-1]
        assert table is not None
        query = select_bounded(table, order).where(where).order_by(order).limit(sa.bindparam("limit"))
        compiled = self.compile(self.using(query, index).with_for_update(skip_locked=True))

        def take(session: Session, params: Params) -> list[tuple[int, bytes]]:
            rows = read_bounded(session, self.among, table, self.fetch(session, compiled, params))
            ids = [id_of_line(record) for _, record in rows]
            if ids and change is None:
                self.delete(session, table, ids, {})
            elif ids:
                session.execute(self.by_id(sa.update(table)).where(self.among(table.c.id, ids)).values(change), params)
            return rows

        return take

    def delete(self, session: Session, table: Table, ids: list[str], only: Mapping[str, int | None]) -> int:
        # A join, because for `IN` with much of a table MariaDB scans it despite any hint, and waits for every open
        # transaction that has added a row.
        listed = '","'.join(ids)
        fence = "".join(f" AND {name} <=> {'NULL' if value is None else int(value)}" for name, value in only.items())
        rows = f"""JSON_TABLE('["{listed}"]', '$[*]' COLUMNS ({_ID_COLUMN})) AS listed"""
        sql = f"DELETE t FROM {rows} STRAIGHT_JOIN {table.name} t FORCE INDEX (PRIMARY) WHERE t.id = listed.id{fence}"
        return session.driver.query(sql)  # type: ignore[no-any-return]

    def id_list(self, ids: list[str]) -> object:
        # The driver writes a tuple out as a list, far faster than one parameter for each id.
        return tuple(ids) or (None,)

    def among_listed(self, column: Column[Any], name: str | None, value: object = None) -> ColumnElement[bool]:
        return column.bool_op("IN")(sa.bindparam(name, value, sa.types.NullType()))

    def listed_names(self, names: Sequence[str]) -> Names:
        params = {"queue_names": msgspec.json.encode(names).decode()}
        name = f"name VARCHAR({MAX_QUEUE_LENGTH}) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$'"
        listed = text(f"SELECT name FROM JSON_TABLE(:queue_names, '$[*]' COLUMNS ({name})) AS listed")
        return Names(listed.columns(name=sa.String).subquery(), lambda session: params)

    def queue_names(self, index: Index, *where: ColumnElement[bool]) -> Names:
        # The server hops only when its statistics are fresh, so each hop is a query of its own. A hop reads a
        # stretch of the index, and a longer one where that was rich in queues.
        column = index.columns.queue
        following = select(column).where(*where, column > sa.bindparam("after")).order_by(column)
        stretch = self.using(following, index).limit(sa.bindparam("limit")).subquery()
        hop = self.compile(select(stretch.c.queue, sa.func.count()).group_by(stretch.c.queue).order_by(stretch.c.queue))

        def params(session: Session) -> Params:
            names: list[str] = []
            limit = _SHORTEST_HOP
            while rows := self.fetch(session, hop, {"after": names[-1] if names else "", "limit": limit}):
                names += [name for name, _ in rows]
                if sum(entries for _, entries in rows) < limit:
                    break
                limit = min(_SHORTEST_HOP * len(rows), _LONGEST_HOP)
            return {"queue_names": msgspec.json.encode(names).decode()}

        return self.listed_names(())._replace(params=params)

    def insert(self, session: Session, table: Table, columns: tuple[str, ...], rows: Iterable[Sequence[Any]]) -> None:
        head = f"INSERT INTO {table.name} ({','.join(f'`{name}`' for name in columns)}) VALUES ".encode()
        values: list[bytes] = []
        size = 0
        for row in rows:
            values.append(b",".join([_LITERALS[type(value)](value) for value in row]))
            size += len(values[-1])
            if size > _STATEMENT_BYTES:
                self._send(session, head, values)
                values, size = [], 0
        if values:
            self._send(session, head, values)

    def _send(self, session: Session, head: bytes, values: list[bytes]) -> None:
        sql = b"%b(%b)" % (head, b"),(".join(values))
        # The server would just drop the connection, which looks like an outage.
        if len(sql) >= self._max_packet:
            raise RowRefused(f"A statement of {len(sql):,} bytes is over the server's max_allowed_packet.")
        session.driver.query(sql)

    def build_upsert(self, table: Table, replace: Sequence[str], add: Sequence[str]) -> Executable:
        statement, key = mysql.insert(table), table.primary_key.columns[0]
        return statement.on_duplicate_key_update(
            upsert_changes(table, statement.inserted, replace, add) or {key.name: key}
        )

    def oldest_transaction(self, session: Session) -> tuple[int, float] | None:
        # InnoDB gives the start in the zone of the server's machine, whatever the session's is.
        query = (
            "SELECT trx_mysql_thread_id, "
            "TIMESTAMPDIFF(SECOND, CONVERT_TZ(trx_started, 'SYSTEM', '+00:00'), UTC_TIMESTAMP()) "
            "FROM information_schema.innodb_trx ORDER BY trx_started LIMIT 1"
        )
        try:
            return next(((session, float(age)) for session, age in session.rows(text(query))), None)
        except sa.exc.DBAPIError:  # it takes the PROCESS privilege
            return None


# The driver's own literals are several times slower to write, and its hex doubles what the server must parse.
# These are safe because `prepare_connection` fixes the character set and the meaning of a backslash.
_LITERALS: dict[type, Callable[[Any], bytes]] = {
    int: b"%d".__mod__,
    str: lambda value: b"'%b'" % value.encode().replace(b"\\", b"\\\\").replace(b"'", b"''"),
    bytes: lambda value: b"_binary'%b'" % value.replace(b"\\", b"\\\\").replace(b"'", b"''"),
    type(None): lambda _: b"NULL",
}
