"""Keeps batches in a temporary file, so that memory does not grow with their number."""

import tempfile
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import msgspec

_T = TypeVar("_T")


class Spool(Generic[_T]):
    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._sizes: list[int] = []

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, batch: _T) -> None:
        self.add_packed(msgspec.msgpack.encode(batch))

    def add_packed(self, batch: bytes) -> None:
        self._sizes.append(self._file.write(batch))

    def __iter__(self) -> Iterator[_T]:
        self._file.seek(0)
        return (self._decode(self._file.read(size)) for size in self._sizes)
