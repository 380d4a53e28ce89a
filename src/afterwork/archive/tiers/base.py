"""What a tier does: it stores immutable bodies, each with a copy of its header."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from afterwork.archive.format.segment import Sealed
from afterwork.model.errors import SegmentMissing, TierUnavailable
from afterwork.model.segment import Segment


class Tier(ABC):
    # How many uncompressed bytes one object should hold. Zero means one segment to an object.
    object_bytes: ClassVar[int] = 0
    # What the tier's own library raises when it cannot do the work.
    failures: ClassVar[tuple[type[Exception], ...]]

    def __init__(self, name: str, label: str) -> None:
        self.name = name
        self.label = label

    def folder_for(self, source: str, segment: Segment) -> str:
        """The start of an object's name. Segments with the same one may share an object."""
        return f"{source}/"

    def object_name(self, source: str, segment: Segment, fresh_id: str) -> str:
        return self.folder_for(source, segment) + fresh_id

    @abstractmethod
    def migrate(self, check_only: bool) -> int:
        """Marks the place as an archive. Returns how many steps that took, or would take."""

    @abstractmethod
    def is_new(self) -> bool:
        """Whether the place was never marked."""

    @abstractmethod
    def identify(self) -> str:
        """The place's own unique name. Raises unless it is a reachable archive."""

    @abstractmethod
    def write(self, name: str, segments: Iterable[Sealed]) -> list[Segment]:
        """Stores one object durably, and returns the headers as they now are."""

    @abstractmethod
    def read(self, header: Segment) -> bytes: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Deletes an object, if it is there."""

    @abstractmethod
    def sources(self) -> set[str]:
        """The names of the databases that have objects here."""

    @abstractmethod
    def objects(self, source: str) -> list[str]: ...

    @abstractmethod
    def headers(self, name: str) -> list[Segment]: ...

    @abstractmethod
    def ledger_files(self, folder: str) -> list[str]:
        """The names of the files with copies of ledgers: all of them, or those under "SOURCE/"."""

    @abstractmethod
    def read_ledger_file(self, name: str) -> bytes | None: ...

    @abstractmethod
    def write_ledger_file(self, name: str, content: bytes | None) -> None:
        """Adds a file, or with None deletes it."""

    def close(self) -> None:  # noqa: B027
        pass

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except self.failures as error:
            raise self.unavailable(" ".join(str(error).split())) from error

    def unavailable(self, cause: str) -> TierUnavailable:
        error = TierUnavailable(f"Tier {self.name} is unavailable: {cause.rstrip('.')}.")
        error.tier = self.name
        return error

    def missing(self, header: Segment) -> SegmentMissing:
        return SegmentMissing(f"Segment {header.id} (queue {header.queue}) is missing from tier {self.name}.")
