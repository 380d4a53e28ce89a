"""The jobs that a bulk change may take."""

from collections.abc import Callable, Sequence
from typing import Any

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.get import Hit
from afterwork.archive.query.search import Search
from afterwork.model.filter import Filter
from afterwork.model.rules import Rules


class Scope:
    """Whatever a filter matches. A preview notes those jobs, and its confirmation keeps to them."""

    plan_id: str | None = None
    shown_rules: Rules | None = None  # those that its preview met, which a purge may not fall below
    by_filter = True  # False where the filter alone does not say which jobs are meant

    def __init__(self, context: ArchiveContext, wanted: Filter) -> None:
        self.context = context
        self.wanted = wanted
        self.for_journal: dict[str, Any] = {"filter": wanted.outline()}

    def search(self, wanted: Filter, **options: Any) -> Search:
        """Takes the scope's filter, as the change has narrowed it."""
        return Search(self.context, wanted, **options)

    def split(self, hits: Sequence[Hit]) -> tuple[Sequence[Hit], Sequence[Hit]]:
        """Of the search's next batch: the jobs that may be taken, and those that may not."""
        return hits, ()

    def note(self, hits: Sequence[Hit]) -> None:
        """A dry run tells here which jobs of that batch it would take."""

    def note_counted(self, queue: str, status: str, jobs: int, some_ids: Callable[[int], Sequence[str]]) -> None:
        """The same for jobs that it only counts. `some_ids` gives up to that many of them."""

    def note_rules(self, rules: Rules) -> None:
        """A purge's dry run tells here what kept the other jobs."""
