"""A column of many values as one PostgreSQL array. The driver would take a microsecond for each element."""

import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.adapt import Dumper

from afterwork.store import tables
from afterwork.store.dialects.base import array_text

_BYTEA = psycopg.postgres.types["bytea"]
_HEADER = struct.Struct("!iiIii")  # dimensions, whether any is null, type, length, first index
_LENGTH = struct.Struct("!i")
_TYPES = {"BigInteger": "int8", "Integer": "int4", "SmallInteger": "int2"}


class Blobs(tuple[bytes, ...]):
    """None of them is null."""


class BlobsDumper(Dumper):
    format = psycopg.pq.Format.BINARY
    oid = _BYTEA.array_oid

    def dump(self, blobs: Blobs) -> bytes:
        sized = chain.from_iterable(zip(map(_LENGTH.pack, map(len, blobs)), blobs, strict=True))
        return b"".join([_HEADER.pack(1, 0, _BYTEA.oid, len(blobs), 1), *sized])


def type_of(column: sa.Column[Any]) -> str:
    if column.type is tables.ID:
        return "uuid"
    return "bytea" if isinstance(column.type, sa.LargeBinary) else _TYPES.get(type(column.type).__name__, "text")


def array(column: sa.Column[Any], values: Sequence[Any]) -> object:
    if isinstance(column.type, sa.LargeBinary):
        return Blobs(values)
    return array_text(values) or list(values)
