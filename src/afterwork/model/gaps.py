"""What a search could not read."""

from dataclasses import dataclass, field

from afterwork.model.errors import AfterworkError
from afterwork.model.segment import Segment
from afterwork.model.text import counted


@dataclass
class Gaps:
    """A search that is given one goes on past a segment that it cannot read, and notes it here."""

    jobs: int = 0  # in those segments, whether they match or not
    errors: list[str] = field(default_factory=list)

    def __call__(self, segment: Segment, error: AfterworkError) -> None:
        self.jobs += segment.jobs
        self.errors += [] if str(error) in self.errors else [str(error)]

    @property
    def message(self) -> str:
        return f"{counted(self.jobs, 'archived job')} could not be searched. {self.errors[0]}" if self.errors else ""
