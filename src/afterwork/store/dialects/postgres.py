"""PostgreSQL, through psycopg 3."""

import binascii
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.types.string import BytesBinaryDumper, TextLoader
from sqlalchemy import Column, ColumnElement, Engine, Executable, Index, Table, func, select, text
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from afterwork.model.errors import (
    AfterworkError,
    ConfigError,
    DatabaseBusy,
    DatabaseError,
    DatabaseTimeout,
    DatabaseUnavailable,
    NotMigrated,
    RowRefused,
    unknown_name,
)
from afterwork.store import tables
from afterwork.store.bounded_reads import bounded_addresses
from afterwork.store.dialects.base import (
    LOCK_WAIT,
    Columns,
    Compiled,
    Dialect,
    Mode,
    Names,
    Pick,
    Rows,
    Take,
    on_conflict,
)
from afterwork.store.dialects.postgres_arrays import Blobs, BlobsDumper, array, type_of
from afterwork.store.dialects.postgres_inserter import PostgresInserter, check, insert_sql
from afterwork.store.dialects.postgres_pipeline import execute_many, has_pipeline, is_known_release, one_round_trip
from afterwork.store.session import Opening, Params, Session

_MIGRATION_LOCK = int.from_bytes(b"afterwrk")
# A queue table swings between empty and huge faster than its statistics follow. SET LOCAL leaves no
# session state. JIT is off because the penalty on the forbidden plans would trigger it.
_INDEXES_ONLY = dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off")
_BEGIN = {
    # A process that freezes in mid-transaction must not keep its row locks for ever.
    "write": ("BEGIN ISOLATION LEVEL READ COMMITTED", _INDEXES_ONLY | {"idle_in_transaction_session_timeout": "60s"}),
    "probe": ("BEGIN", _INDEXES_ONLY),
    "snapshot": ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", {"jit": "off"}),
}
_ERRORS: dict[str, type[AfterworkError]] = {
    "40001": DatabaseBusy,
    "40P01": DatabaseBusy,
    "55P03": DatabaseTimeout,
    "57014": DatabaseTimeout,
    "42P01": NotMigrated,
    "25P03": DatabaseUnavailable,
    "25006": DatabaseUnavailable,  # read-only, as during a failover
}
_ONLY_ON_REQUEST = 1 << 30
_ROLE_CHECK = 2.0
# Both sides hold several copies of an array, and the server refuses one of a gigabyte. COPY streams.
_MOST_ARRAY_BYTES = 8 << 20
# Not to_regclass, whose cache can miss a table that was made while we waited for the lock.
_RELATION = (
    "SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
    "WHERE relname = :name AND nspname = ANY(current_schemas(false))"
)


class Postgres(Dialect):
    name = "postgresql"
    now = sa.literal_column("(date_part('epoch', statement_timestamp()) * 1000000)::bigint", sa.BigInteger)
    driver_error = psycopg.Error
    compiler = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]

    _schema: str | None = None  # the queue's: the first on the search path of our own connections

    def create_engine(self) -> Engine:
        def leave_if_demoted(driver: psycopg.Connection[Any], entry: Any, _proxy: object) -> None:
            # A process that only reads meets no error, and would show the old primary's jobs for ever.
            if entry.info["took_writes"] and _refuses_writes(driver, entry):
                engine.dispose()
                raise sa.exc.DisconnectionError

        engine = super().create_engine()
        engine.dialect.use_native_hstore = False  # type: ignore[attr-defined]  # it costs two round trips to look for
        sa.event.listen(engine, "connect", _note_role)
        sa.event.listen(engine, "checkout", leave_if_demoted)
        if has_pipeline():
            sa.event.listen(engine, "do_executemany", execute_many)
        return engine

    def connect_args(self) -> dict[str, Any]:
        known = [option.keyword.decode() for option in psycopg.pq.Conninfo.parse(b"")]
        for option in self.url.query.keys() - known:
            raise ConfigError(unknown_name("PostgreSQL URL option", option, known))
        defaults = {
            "connect_timeout": 10,
            "application_name": "afterwork",
            "client_encoding": "utf8",
            "prepare_threshold": None,
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "keepalives_count": 3,
            "tcp_user_timeout": 30_000,
        }
        if "," in self.url.query.get("host", "") and "PGTARGETSESSIONATTRS" not in os.environ:
            defaults["target_session_attrs"] = "read-write"
        return {name: value for name, value in defaults.items() if name not in self.url.query}

    def prepare_connection(self, driver: psycopg.Connection[Any]) -> None:
        driver.autocommit = True
        driver.adapters.register_loader("uuid", TextLoader)
        driver.adapters.register_dumper(bytes, BytesBinaryDumper)  # or COPY would take one that is written in Python
        driver.adapters.register_dumper(Blobs, BlobsDumper)
        query = "SELECT pg_backend_pid(), current_schema(), current_setting('search_path')"
        [(pid, schema, path)] = driver.execute(query).fetchall()
        first = path.partition(",")[0].strip()
        # PostgreSQL passes over a missing schema in silence, and the next may hold another queue.
        if self._url_sets_path and first.strip('"') != "$user" and schema not in (first.lower(), first.strip('"')):
            raise ConfigError(f"The URL's search_path begins with the schema {first}, which is missing or forbidden.")
        self._schema = schema
        # A pooler makes up the process id that it announces. Behind one, nothing may outlive a transaction.
        if pid == driver.info.backend_pid:
            driver.prepare_threshold = _ONLY_ON_REQUEST
            driver.execute(f"SET lock_timeout = {LOCK_WAIT * 1000:.0f}")

    def begin(self, session: Session, mode: Mode, lock_wait: float = LOCK_WAIT) -> bool:
        session.opening = Opening(mode, lock_wait, self._open)
        session.keeps_plans = mode != "snapshot"
        return True

    def _open(self, session: Session, opening: Opening) -> None:
        begin, settings = _opening_statements(opening)
        opening.then()
        self.run(session, begin + "".join(f"; SET LOCAL {name} = '{value}'" for name, value in settings.items()))

    def run(self, session: Session, sql: str) -> None:
        check(session.driver.pgconn.exec_(sql.encode()))

    def rollback(self, session: Session) -> None:
        session.driver.rollback()
        if session.driver.closed:
            raise psycopg.OperationalError("the connection is closed")

    def classify(self, error: Exception) -> type[AfterworkError]:
        state = getattr(error, "sqlstate", None) or ""
        if state in _ERRORS:
            return _ERRORS[state]
        if state[:2] in ("22", "23", "54", "P0"):
            return RowRefused
        lost = state[:2] in ("08", "53", "57", "58") or (not state and isinstance(error, psycopg.OperationalError))
        return DatabaseUnavailable if lost else DatabaseError

    def is_read_only(self, error: Exception) -> bool:
        return isinstance(error, psycopg.errors.ReadOnlySqlTransaction)

    def find_column(self, table: str, name: str) -> Executable:
        query = f"SELECT 1 FROM pg_attribute WHERE attname = :column AND attrelid IN ({self._relation()})"
        return text(query).bindparams(name=table, column=name, schema=self._schema or "")

    def find_index(self, name: str) -> Executable:
        return text(self._relation()).bindparams(name=name, schema=self._schema or "")

    def _relation(self) -> str:
        # Until we have connected, only a caller's connection asks, whose path may begin with a tenant's schema.
        otherwise = "current_schema()" if self._url_sets_path else "nspname"
        return f"{_RELATION} AND nspname = COALESCE(NULLIF(CAST(:schema AS text), ''), {otherwise})"

    @property
    def _url_sets_path(self) -> bool:
        return "search_path" in self.url.query.get("options", "")

    @contextmanager
    def migration_lock(self, session: Session) -> Iterator[None]:
        session.execute(select(func.pg_advisory_xact_lock(sa.literal(_MIGRATION_LOCK, sa.BigInteger))))
        # Whoever comes after waits behind a change to a table, so that must not wait long itself.
        self.run(session, "SET LOCAL lock_timeout = '20s'")
        yield

    def fetch(self, session: Session, compiled: Compiled, params: Params) -> Sequence[Any]:
        return _execute(session, compiled, params, binary=True).fetchall()  # type: ignore[no-any-return]

    def change(self, session: Session, compiled: Compiled, params: Params) -> Any:
        return _execute(session, compiled, params, binary=False)

    def pipeline(self, session: Session) -> AbstractContextManager[Callable[[], None]]:
        return one_round_trip(session.driver) if has_pipeline() else super().pipeline(session)

    def once_sent(self, session: Session, then: Callable[[], None]) -> None:
        if session.opening:
            session.opening = session.opening._replace(then=then)
        else:
            then()

    def taker(self, index: Index, where: ColumnElement[bool], change: dict[str, Any] | None = None) -> Take:
        table, order = index.table, index.expressions[-1]
        assert table is not None
        address: ColumnElement[Any] = sa.literal_column("ctid")
        chosen = bounded_addresses(index, where, address).scalar_subquery()
        statement = sa.delete(table) if change is None else sa.update(table).values(change)
        taken = statement.where(address == func.any(func.array(chosen))).returning(order, table.c.record)  # type: ignore[arg-type]
        compiled = self.compile(taken)
        return lambda session, params: self.fetch(session, compiled, params)  # type: ignore[return-value]

    def id_list(self, ids: list[str]) -> object:
        return "{" + ",".join(ids) + "}"

    def among_listed(self, column: Column[Any], name: str | None, value: object = None) -> ColumnElement[bool]:
        # Outside a subquery, a scan would parse the list again for each row, and a long list would invite that scan.
        ids = postgresql.ARRAY(postgresql.UUID)
        parsed = select(sa.cast(sa.bindparam(name, value, sa.Text), ids)).scalar_subquery()
        return column == func.any(sa.cast(parsed, ids))

    def listed_names(self, names: Sequence[str]) -> Names:
        listed = func.unnest(sa.literal(list(names), postgresql.ARRAY(sa.Text)))
        return Names(select(listed.label("name")).subquery(), lambda session: {})

    def position(self, data: Any, needle: Any) -> ColumnElement[int]:
        return func.pg_catalog.position(data, needle)

    def insert(self, session: Session, table: Table, columns: tuple[str, ...], rows: Iterable[Sequence[Any]]) -> None:
        if isinstance(rows, list) and len(rows) == 1:  # COPY takes two more round trips
            return self.insert_one(session, table, columns, rows[0])
        # In binary form a uuid is its 16 bytes, so no UUID object need be made.
        types = [type_of(table.c[name]).replace("uuid", "bytea") for name in columns]
        ids = [position for position, name in enumerate(columns) if table.c[name].type is tables.ID]
        statement = f"COPY {table.name} ({','.join(columns)}) FROM STDIN (FORMAT BINARY)"
        with session.driver.cursor().copy(statement) as copy:
            copy.set_types(types)
            write, unhex = copy.write_row, binascii.unhexlify
            for row in map(list, rows):
                for position in ids:
                    row[position] = row[position] and unhex(row[position].replace("-", ""))
                write(row)

    def insert_one(self, session: Session, table: Table, columns: tuple[str, ...], row: Sequence[Any]) -> None:
        session.driver.execute(insert_sql(table.name, columns), row, prepare=True)

    def inserter(self, session: Session, table: Table, columns: tuple[str, ...]) -> PostgresInserter | None:
        return PostgresInserter(session.driver, table, columns) if is_known_release() else None

    def update(self, session: Session, table: Table, ids: Sequence[str], columns: Columns, shared: Params) -> None:
        arrays = ", ".join(f"%s::{type_of(table.c[name])}[]" for name in columns)
        changes = ", ".join([*(f"{name} = given.{name}" for name in columns), *(f"{name} = %s" for name in shared)])
        # By address, because with stale statistics a join by id could walk the whole table.
        statement = (
            f"UPDATE {table.name} t SET {changes} FROM unnest(%s::uuid[], {arrays}) given(id, {', '.join(columns)}), "
            f"LATERAL (SELECT ctid FROM {table.name} WHERE id = given.id OFFSET 0) found WHERE t.ctid = found.ctid"
        )
        values = [array(table.c[name], values) for name, values in columns.items()]
        session.driver.execute(statement, [*shared.values(), self.id_list(list(ids)), *values])

    def move(
        self, session: Session, source: Table, picks: Sequence[Pick], target: Table, names: tuple[str, ...], rows: Rows
    ) -> int:
        """One statement, which saves the two round trips of a COPY."""
        columns = zip(names, zip(*rows, strict=True), strict=True)
        params = {name: array(target.c[name], values) for name, values in columns}
        if sum(sum(map(len, one)) for one in params.values() if isinstance(one, Blobs)) > _MOST_ARRAY_BYTES:
            return super().move(session, source, picks, target, names, rows)
        for n, (ids, only) in enumerate(picks):
            params |= {f"{name}_{n}": value for name, value in {"id": self.id_list(ids), **only}.items()}
        statement = Compiled(_move_sql(source, picks, target, names), {"expected": len(rows)})
        return int(self.fetch(session, statement, params)[0][0])

    def add_ids(self, session: Session, table: Table, ids: list[str]) -> None:
        statement = f"INSERT INTO {table.name} SELECT unnest(%s::uuid[]) ON CONFLICT DO NOTHING"
        session.driver.execute(statement, [self.id_list(ids)])

    def build_upsert(self, table: Table, replace: Sequence[str], add: Sequence[str]) -> Executable:
        return on_conflict(postgresql.insert(table), replace, add)

    def notify(self, session: Session) -> None:
        self.run(session, "NOTIFY afterwork")

    def watch(self, engine: Engine, wake: Callable[[], None], stop: threading.Event) -> None:
        pooled = engine.raw_connection()
        driver: Any = pooled.dbapi_connection
        pooled.detach()
        with closing(pooled):
            if driver.prepare_threshold is not None:
                driver.execute("LISTEN afterwork")
                while not stop.is_set():
                    # A demoted server keeps its listeners, but has nothing more to tell them.
                    if driver.execute("SHOW transaction_read_only").fetchall() == [("on",)]:
                        engine.dispose()
                        raise psycopg.errors.ReadOnlySqlTransaction("the server is read-only")
                    wake()
                    deadline = time.monotonic() + _ROLE_CHECK
                    while not stop.is_set() and time.monotonic() < deadline:
                        for _ in driver.notifies(timeout=0.25, stop_after=1):
                            wake()
        super().watch(engine, wake, stop)

    def oldest_transaction(self, session: Session) -> tuple[int, float] | None:
        query = (
            "SELECT pid, date_part('epoch', now() - xact_start) FROM pg_stat_activity "
            "WHERE datname = current_database() AND backend_type = 'client backend' AND xact_start IS NOT NULL "
            "AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) ORDER BY xact_start LIMIT 1"
        )
        return next(((pid, age) for pid, age in session.rows(text(query))), None)


def _move_sql(source: Table, picks: Sequence[Pick], target: Table, names: Sequence[str]) -> str:
    deletes = []
    for n, (_, only) in enumerate(picks):
        tests = [f"{name} IS NULL" if value is None else f"{name} = %({name}_{n})s" for name, value in only.items()]
        where = " AND ".join([f"id = ANY(%(id_{n})s::uuid[])", *tests])
        deletes.append(f"gone_{n} AS (DELETE FROM {source.name} WHERE {where} RETURNING 1)")
    count = " + ".join(f"(SELECT count(*) FROM gone_{n})" for n in range(len(picks)))
    given = ", ".join(f"unnest(%({name})s::{type_of(target.c[name])}[])" for name in names)
    insert = f"INSERT INTO {target.name} ({','.join(names)}) SELECT {given} WHERE (TABLE counted) = %(expected)s"
    return f"WITH {', '.join(deletes)}, counted AS (SELECT {count}), added AS ({insert}) TABLE counted"


def _opening_statements(opening: Opening) -> tuple[str, dict[str, str]]:
    begin, settings = _BEGIN[opening.mode]
    return begin, settings | {"lock_timeout": f"{opening.lock_wait * 1000:.0f}"}


def _execute(session: Session, compiled: Compiled, params: Params, binary: bool) -> Any:
    """The first statement of a transaction goes in one round trip with its BEGIN."""
    opening = session.take_opening() if has_pipeline() else None
    driver, values = session.driver, {**compiled.defaults, **params}
    execute = partial(driver.execute, compiled.sql, values, prepare=session.keeps_plans, binary=binary)
    if opening is None:
        return execute()
    begin, settings = _opening_statements(opening)
    configure = "SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    with one_round_trip(driver) as send:
        if opening.mode == "probe":  # a pipeline is a transaction by itself, which saves the COMMIT's trip too
            session.opening = opening
        else:
            driver.execute(begin)
        driver.execute(configure, prepare=True)
        cursor = execute()
        send()
        opening.then()
    return cursor


def _refuses_writes(driver: psycopg.Connection[Any], entry: Any) -> bool:
    """From version 14 on the server reports this along with its answers. An older one is asked now and then."""
    if driver.closed:
        return False
    if driver.pgconn.server_version >= 140000:
        return driver.pgconn.parameter_status(b"default_transaction_read_only") == b"on"
    if time.monotonic() < entry.info.get("next_role_check", 0):
        return False
    entry.info["next_role_check"] = time.monotonic() + _ROLE_CHECK
    answer = driver.pgconn.exec_(b"SHOW default_transaction_read_only")  # a broken connection gives no row
    return answer.ntuples == 1 and answer.get_value(0, 0) == b"on"


def _note_role(driver: psycopg.Connection[Any], entry: Any) -> None:
    entry.info["took_writes"] = not _refuses_writes(driver, entry)
