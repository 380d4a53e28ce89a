"""Pages through a list that has its newest first, in both directions."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar
from uuid import UUID

from pydantic import BaseModel

from afterwork.web.bodies import FilterQuery

PAGE = 50


class _HasId(Protocol):
    id: UUID


_T = TypeVar("_T")
_Row = TypeVar("_Row", bound=_HasId)


@dataclass
class Sheet(Generic[_T]):
    """The rows of one page. Each link is what to add to the list's URL, or None if it leads nowhere."""

    rows: list[_T]
    newer: dict[str, Any] | None
    older: dict[str, Any] | None


class Place(BaseModel):
    """A page starts below the row `after`, or ends above the row `before`. So it stays put while rows arrive."""

    after: str | None = None
    before: str | None = None

    def cursor(self) -> dict[str, str]:
        return {"before": self.before} if self.before else {"after": self.after} if self.after else {}

    def window(self) -> dict[str, Any]:
        """What to read: one row more than is shown, which tells whether the list goes on."""
        return {"after": self.before or self.after, "newest_first": not self.before, "limit": PAGE + 1}

    def sheet(self, read: list[_Row]) -> Sheet[_Row] | None:
        """None if going back has reached the first page."""
        rows, goes_on = read[:PAGE], len(read) > PAGE
        if self.before:
            return Sheet(rows[::-1], {"before": rows[-1].id}, {"after": rows[0].id}) if goes_on else None
        newer = {"before": rows[0].id if rows else self.after} if self.after else None
        return Sheet(rows, newer, {"after": rows[-1].id} if goes_on else None)


class JobSearch(FilterQuery, Place):
    def address(self) -> dict[str, Any]:
        """The query that leads to this very page."""
        return self.written() | self.cursor()


def sheet_at(offset: int, read: list[_T]) -> Sheet[_T]:
    """For a list that is read by offset, also with one row too many."""
    newer = {"offset": max(0, offset - PAGE) or None} if offset else None
    return Sheet(read[:PAGE], newer, {"offset": offset + PAGE} if len(read) > PAGE else None)
