"""What a database says of one of its tables, and how to read each column of it."""

from typing import Any, Literal, NamedTuple

from sqlalchemy import text

from afterwork.store.transaction import Tx

Form = Literal["number", "bool", "time", "json", "bytes", "text"]

_POSTGRES = {
    "columns": """
        SELECT attname, format_type(atttypid, NULL), COALESCE(array_position(CAST(indkey AS int2[]), attnum) + 1, 0)
        FROM pg_attribute LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
        WHERE attrelid = to_regclass(:quoted) AND attnum > 0 AND NOT attisdropped ORDER BY attnum""",
    "referrers": """
        SELECT relname, conname, attname FROM pg_constraint JOIN pg_class c ON c.oid = conrelid
        JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY(conkey)
        WHERE contype = 'f' AND confrelid = to_regclass(:quoted) AND conparentid = 0""",
}
_MYSQL = {
    "columns": """
        SELECT c.column_name, c.data_type, COALESCE((
            SELECT s.seq_in_index FROM information_schema.statistics s
            WHERE s.table_schema = COALESCE(:schema, DATABASE()) AND s.table_name = :name
            AND s.index_name = 'PRIMARY' AND s.column_name = c.column_name), 0)
        FROM information_schema.columns c
        WHERE c.table_schema = COALESCE(:schema, DATABASE()) AND c.table_name = :name ORDER BY c.ordinal_position""",
    "referrers": """
        SELECT table_name, constraint_name, column_name FROM information_schema.key_column_usage
        WHERE referenced_table_schema = COALESCE(:schema, DATABASE()) AND referenced_table_name = :name""",
}
_SQLITE = {
    "columns": "SELECT name, type, pk FROM pragma_table_xinfo(:name) WHERE hidden != 1 ORDER BY cid",
    "referrers": """
        SELECT m.name, k.id, k."from" FROM sqlite_master m, pragma_foreign_key_list(m.name) k
        WHERE m.type = 'table' AND k."table" = :name COLLATE NOCASE""",
}
_QUERIES = {"postgresql": _POSTGRES, "mysql": _MYSQL, "sqlite": _SQLITE}
_FORMS: dict[str, Form] = {
    **dict.fromkeys(("tinyint", "smallint", "mediumint", "int", "integer", "bigint", "real", "float"), "number"),
    **dict.fromkeys(("double", "double precision"), "number"),
    **dict.fromkeys(("datetime", "date", "timestamp", "timestamp without time zone"), "time"),
    **dict.fromkeys(("bytea", "blob", "tinyblob", "mediumblob", "longblob", "binary", "varbinary", "bit"), "bytes"),
    "timestamp with time zone": "time",
    "boolean": "bool",
    "json": "json",
    "jsonb": "json",
}


class Schema(NamedTuple):
    dialect: str
    name: str
    types: dict[str, str]  # by column; empty if there is no such table
    key: tuple[str, ...]
    referrers: list[tuple[str, list[str]]]  # the table and the columns of each foreign key to it

    @property
    def sql(self) -> str:
        return ".".join(map(self.quote, self.name.split(".", 1)))

    @property
    def bare_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def fits_json(self) -> bool:
        """Whether MySQL can give a row as a JSON array that has just the values which `value` gives."""
        return self.dialect == "mysql" and all(self.form(name) != "bytes" for name in self.types)

    def quote(self, name: str) -> str:
        mark = "`" if self.dialect == "mysql" else '"'
        return f"{mark}{name.replace(mark, mark * 2)}{mark}"

    def form(self, column: str) -> Form:
        kind = self.types[column]
        if self.dialect == "postgresql" and kind == "bit":
            return "text"
        return "json" if kind.endswith("[]") else _FORMS.get(kind, "text")

    def value(self, column: str) -> str:
        """A number, a truth value, bytes or text. No driver then has to understand a type, or can fail to."""
        named, form = f"t.{self.quote(column)}", self.form(column)
        if self.dialect == "sqlite" or form in ("number", "bool", "bytes"):
            return named
        if self.dialect == "mysql":
            return f"CAST({named} AS CHAR)"  # which also keeps JSON_ARRAY from taking JSON for its own
        return f"CAST({f'to_json({named})' if self.types[column].endswith('[]') else named} AS text)"

    def size(self) -> str:
        """About the bytes of a row."""
        measure = "pg_column_size" if self.dialect == "postgresql" else "length"
        wide = [name for name in self.types if self.dialect == "sqlite" or self.form(name) in ("text", "json", "bytes")]
        return " + ".join(["0", *(f"COALESCE({measure}(t.{self.quote(name)}), 0)" for name in wide)])

    def milliseconds(self, column: str) -> str:
        """Since 1970. A time with no zone counts as UTC, and a number as Unix time in the unit that fits."""
        named = f"t.{self.quote(column)}"
        whole = "CAST({} AS SIGNED)" if self.dialect == "mysql" else "CAST({} AS bigint)"
        unix = whole.format(
            f"CASE WHEN {named} < 1e11 THEN {named} * 1e3 WHEN {named} < 1e14 THEN {named} ELSE {named} / 1e3 END"
        )
        if self.dialect == "sqlite":
            written = f"CAST(round((julianday({named}) - 2440587.5) * 86400000) AS integer)"
            return f"CASE typeof({named}) WHEN 'text' THEN {written} ELSE {unix} END"
        if self.form(column) == "number" or self.types[column] in ("numeric", "decimal"):
            return unix
        if self.dialect == "mysql":
            return f"TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {named}) DIV 1000"
        moment = named if self.form(column) == "time" else f"CAST({named} AS timestamptz)"
        return f"CASE WHEN isfinite({moment}) THEN CAST(floor(date_part('epoch', {moment}) * 1000) AS bigint) END"

    def is_local_time(self, column: str) -> bool:
        """Whether its values have no zone."""
        kind = self.types[column]
        return (
            "with time zone" not in kind
            and self.form(column) != "number"
            and (self.dialect, kind) != ("mysql", "timestamp")
        )


def read_schema(tx: Tx, name: str) -> Schema:
    schema, _, bare = name.rpartition(".")
    found = Schema(tx.dialect.name, name, {}, (), [])
    params = {"quoted": found.sql, "schema": schema or None, "name": bare}

    def ask(what: str) -> list[Any]:
        rows = tx.execute(text(_QUERIES[found.dialect][what]), params)
        return [[one.decode() if isinstance(one, bytes) else one for one in row] for row in rows]

    columns, keys = ask("columns"), dict[tuple[str, object], list[str]]()
    for table, constraint, column in ask("referrers"):
        keys.setdefault((table, constraint), []).append(column)
    return found._replace(
        types={column: kind.lower() for column, kind, _ in columns},
        key=tuple(column for column, _, place in sorted(columns, key=lambda row: row[2]) if place),
        referrers=sorted((table, own) for (table, _), own in keys.items()),
    )


def session_zone(tx: Tx) -> str:
    """The zone into which PostgreSQL turns a time that it stores with none."""
    return str(tx.execute(text("SELECT reset_val FROM pg_settings WHERE name = 'TimeZone'"), {}).scalar())
