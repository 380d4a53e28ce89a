"""Some columns of many jobs, as an Arrow table. Its values are those of `flatten`, made a column at a time."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa

from afterwork.archive.format.columns import COLUMNS, COLUMNS_FORMAT
from afterwork.archive.format.parquet import SCHEMA
from afterwork.archive.format.segment import Stamp
from afterwork.model.record import NULL, AttemptRecord, Record
from afterwork.model.segment import Segment

ATTEMPT = SCHEMA.field("attempts").type.value_type

_STAMP = ("archived_at", "archival_reason", "archived_by")


def schema_of(names: Collection[str], attempt_names: Collection[str] | None = None) -> Any:
    """Those columns, and of each attempt only those fields."""
    attempt = pa.struct([field for field in ATTEMPT if attempt_names is None or field.name in attempt_names])
    fields = [field.with_type(pa.list_(attempt)) if field.name == "attempts" else field for field in SCHEMA]
    return pa.schema([field for field in fields if field.name in names])


def attempt_names_in(schema: Any) -> list[str]:
    return [field.name for field in schema.field("attempts").type.value_type] if "attempts" in schema.names else []


def lines_decoder(schema: Any) -> Callable[[bytes], list[Any]]:
    """Gives stand-ins for records, with only what `to_table` needs of them. The rest of each line is skipped."""
    names, attempt_names = set(schema.names), set(attempt_names_in(schema))
    if "error" in names:
        names, attempt_names = names | {"attempts"}, attempt_names | {"error"}
    return _decoder(frozenset(names.union(_STAMP) if names & {*_STAMP} else names), frozenset(attempt_names))


def to_table(records: Sequence[Any], schema: Any, segments: Sequence[Segment | None]) -> Any:
    """Each record comes with the segment that holds it."""
    arrays = [_array(_values(field.name, records, segments), field.type) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def completed(table: Any, schema: Any) -> Any:
    """Adds the columns that a file of an earlier version lacks."""
    blank, size = Record("", "", "", "", 0, NULL), table.num_rows
    for field in schema:
        if field.name not in table.schema.names:
            table = table.append_column(field, pa.array(_values(field.name, [blank], [None]) * size, field.type))
    return table.select(schema.names).cast(schema)


def _values(name: str, records: Sequence[Any], segments: Sequence[Segment | None]) -> list[Any]:
    if name in _STAMP:
        at = _STAMP.index(name)
        return [segment and Stamp.of(segment, one)[at] for one, segment in zip(records, segments, strict=True)]
    if name == "error":
        return [one.attempts[-1].error if one.attempts else None for one in records]
    if name == "afterwork_format":
        return [COLUMNS_FORMAT] * len(records)
    values = [*map(attrgetter(name), records)]
    return [*map(_json_text, values)] if COLUMNS[name] == "json" else values


def _json_text(value: Any) -> str | None:
    if type(value) is msgspec.Raw:
        return None if value == NULL else str(value, "utf-8", "replace")
    return value if value is None or type(value) is str else msgspec.json.encode(value).decode()


def _array(values: list[Any], kind: Any) -> Any:
    if not (pa.types.is_list(kind) and pa.types.is_struct(kind.value_type)):
        return pa.array(values, kind)
    members, fields = [*chain.from_iterable(values)], list(kind.value_type)
    arrays = [_array([*map(attrgetter(field.name), members)], field.type) for field in fields]
    offsets = pa.array([*accumulate(map(len, values), initial=0)], pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(arrays, fields=fields))


@lru_cache(32)
def _decoder(names: frozenset[str], attempt_names: frozenset[str]) -> Callable[[bytes], list[Any]]:
    attempts = tuple[_part_of(AttemptRecord, attempt_names), ...]  # type: ignore[misc, valid-type]
    return msgspec.json.Decoder(_part_of(Record, names, attempts=attempts)).decode_lines


def _part_of(kind: type[msgspec.Struct], names: Collection[str], **types: Any) -> Any:
    fields = [
        (one.name, types.get(one.name, one.type), one.default)
        for one in msgspec.structs.fields(kind)
        if one.name in names
    ]
    return msgspec.defstruct(kind.__name__, fields, gc=False)
