"""A tier of Parquet files, laid out by queue and month. Each row group is one segment."""

import io
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any
from urllib.parse import quote

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from afterwork.archive.format import codec, parquet, version1
from afterwork.archive.format.columns import COLUMNS_FORMAT, check_format, flatten, unflatten
from afterwork.archive.format.segment import Sealed, Stamp, line_under
from afterwork.archive.tiers.base import Tier
from afterwork.archive.tiers.files import place_for
from afterwork.model.errors import AfterworkError, SegmentDamaged, SegmentUnreadable, TierUnavailable
from afterwork.model.instants import month_of
from afterwork.model.record import decode_record, lines_of
from afterwork.model.schedule import is_schedules
from afterwork.model.segment import MAX_SEGMENT_BYTES, SEGMENT_FORMAT, Segment

# Without it, an unmounted disk would look like a tier whose files are all gone.
_MARKER = "_afterwork.json"
# pyarrow takes a folder's columns from its first file, and this name sorts before "queue=". *.parquet passes it over.
_COLUMNS = "columns.schema"
_LEDGERS = "_ledger/"
_HEADERS_KEY = "afterwork.segments"
# Schedules have another ending, so that a query over *.parquet sees jobs alone.
_JOBS, _SCHEDULES = ".parquet", ".schedules"


class _Marker(msgspec.Struct):
    format: int
    name: str


class ParquetTier(Tier):
    object_bytes = 256 << 20
    failures = (OSError,)

    def __init__(self, name: str, url: str) -> None:
        self._place = place_for(url)
        super().__init__(name, self._place.label)
        self._footer = lru_cache(8)(self._read_footer)
        self._described: set[str] = set()

    def folder_for(self, source: str, segment: Segment) -> str:
        queue = "_schedules" if is_schedules(segment.queue) else f"queue={_path_safe(segment.queue)}"
        return f"{source}/{queue}/month={month_of(segment.finished_min)}/"

    def object_name(self, source: str, segment: Segment, fresh_id: str) -> str:
        ending = _SCHEDULES if is_schedules(segment.queue) else _JOBS
        return super().object_name(source, segment, fresh_id) + ending

    def migrate(self, check_only: bool) -> int:
        old = self._marker()
        if old and old.format == COLUMNS_FORMAT:
            return 0
        if not check_only:
            with self.reaching():
                for source in self.sources() if old else ():
                    if self.objects(source):
                        self._describe_columns(source)
                marker = _Marker(COLUMNS_FORMAT, old.name if old else secrets.token_hex(8))
                self._place.publish(_MARKER, io.BytesIO(msgspec.json.encode(marker)))
        return 1

    def is_new(self) -> bool:
        return self._marker() is None

    def identify(self) -> str:
        if marker := self._marker():
            return marker.name
        raise self.unavailable(f"{self.label} has no {_MARKER}; if it is new, run `afterwork migrate`")

    def write(self, name: str, segments: Iterable[Sealed]) -> list[Segment]:
        # Built aside, because a writer that fails leaves a file that looks whole.
        try:
            with tempfile.TemporaryFile() as file:
                headers = self._build(file, name, segments)
                if headers:
                    file.seek(0)
                    self.identify()
                    self.migrate(check_only=False)  # beside a SQLite queue, which migrates by itself
                    with self.reaching():
                        self._describe_columns(name.partition("/")[0])
                        self._place.publish(name, file)
        except OSError as error:
            raise AfterworkError(
                f"A file for tier {self.name} cannot be built in {tempfile.gettempdir()}: {error}."
            ) from error
        return headers

    def _build(self, file: IO[bytes], name: str, segments: Iterable[Sealed]) -> list[Segment]:
        headers: list[Segment] = []
        with parquet.open_writer(file) as writer:
            for header, _, body in segments:
                records = map(decode_record, lines_of(codec.decompress(header, body)))
                start, rows = file.tell(), [flatten(one, Stamp.of(header, one)) for one in records]
                parquet.write_row_group(writer, rows)
                header = replace(header, format=SEGMENT_FORMAT, checksum=codec.checksum(parquet.checked_bytes(rows)))
                place = {"tier": self.name, "object": name, "part": len(headers)}
                headers.append(replace(header, codec="parquet", stored_bytes=file.tell() - start, **place))
            writer.add_key_value_metadata({_HEADERS_KEY: msgspec.json.encode(headers)})
        return headers

    def read(self, header: Segment) -> bytes:
        with self._reading(header) as reader:
            rows = parquet.to_rows(reader.read_row_group(header.part, use_threads=False))
            codec.require_checksum(
                header, version1.body_of(header, rows) if header.format == 1 else parquet.checked_bytes(rows, rows[0])
            )
            latest = Stamp(header.archived_at, header.reason, header.archived_by)
            lines = [line_under(latest, record, stamp or latest) for record, stamp in map(unflatten, rows)]
        return b"\n".join([*lines, b""])

    def read_columns(self, header: Segment, schema: Any) -> Any:
        """Those that the file has. The segment's checksum covers all columns, so only each page's own is checked."""
        with self._reading(header) as reader:
            table = reader.read_row_group(header.part, parquet.paths_of(schema), use_threads=False)
            if table.num_rows != header.jobs + len(header.removed):
                raise ValueError("it does not hold as many jobs as its header states")
            return table

    @contextmanager
    def _reading(self, header: Segment) -> Iterator[Any]:
        header.check_format()
        try:
            footer = self._footer(header.object)
            if footer.row_group(header.part).total_byte_size > 2 * MAX_SEGMENT_BYTES:
                raise ValueError("its row group is over the size limit")
            with self._place.open(header.object) as file:
                yield pq.ParquetFile(file, metadata=footer, pre_buffer=True, page_checksum_verification=True)
        except FileNotFoundError:
            self.identify()
            raise self.missing(header) from None
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
            # Arrow reports a corrupt page as an I/O error too, but with no errno, and not from the AWS SDK.
            if isinstance(error, OSError) and (error.errno or "AWS Error" in str(error)):
                raise self._unreadable(header.object, error) from error
            raise codec.damaged(header, f"{header.object} cannot be read ({' '.join(str(error).split())})") from None

    def delete(self, name: str) -> None:
        with self.reaching():
            self._place.delete(name)

    def sources(self) -> set[str]:
        with self.reaching():
            return set(self._place.folders()) - {_LEDGERS[:-1]}

    def objects(self, source: str) -> list[str]:
        with self.reaching():
            return [name for name in self._place.names(source) if name.endswith((_JOBS, _SCHEDULES))]

    def headers(self, name: str) -> list[Segment]:
        try:
            footer = self._read_footer(name)
            copies = msgspec.json.decode(footer.metadata[_HEADERS_KEY.encode()], type=list[Segment])
            if len(copies) != footer.num_row_groups:
                raise SegmentDamaged(f"{name} in tier {self.name} has rows that belong to no segment.")
            return [replace(one, tier=self.name, object=name) for one in copies]
        except OSError as error:
            raise self._unreadable(name, error) from error
        except (ValueError, KeyError, TypeError):
            raise SegmentDamaged(f"{name} in tier {self.name} has no readable segment headers.") from None

    def unavailable(self, cause: str) -> TierUnavailable:
        return super().unavailable(self._place.explain(cause))

    def _unreadable(self, name: str, error: OSError) -> SegmentUnreadable:
        self.identify()  # raises if the whole tier is down
        return SegmentUnreadable(f"{name} in tier {self.name} cannot be read: {self._place.explain(str(error))}.")

    def _describe_columns(self, source: str) -> None:
        if source not in self._described:
            self._place.publish_again(f"{source}/{_COLUMNS}", parquet.schema_file())
            self._described.add(source)

    def ledger_files(self, folder: str) -> list[str]:
        with self.reaching():
            return [name.removeprefix(_LEDGERS) for name in self._place.names(_LEDGERS + folder)]

    def read_ledger_file(self, name: str) -> bytes | None:
        with self.reaching(), suppress(FileNotFoundError), self._place.open(_LEDGERS + name) as file:
            return bytes(file.read())
        return None

    def write_ledger_file(self, name: str, content: bytes | None) -> None:
        with self.reaching():
            if content is None:
                return self._place.delete(_LEDGERS + name)
            self._place.publish(_LEDGERS + name, io.BytesIO(content))

    def _read_footer(self, name: str) -> Any:
        with self._place.open(name) as file:
            return pq.read_metadata(file)

    def _marker(self) -> _Marker | None:
        with self.reaching():
            try:
                with self._place.open(_MARKER) as file:
                    marker = msgspec.json.decode(file.read(), type=_Marker)
            except FileNotFoundError:
                return None
            except msgspec.DecodeError:
                raise self.unavailable(f"its {_MARKER} is damaged") from None
        check_format(marker.format)
        return marker


def _path_safe(queue: str) -> str:
    # File names end at 255 bytes. The `queue` column always has the full name.
    return quote(queue, safe="")[:200]
