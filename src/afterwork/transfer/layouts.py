"""Which columns other queues keep a job in. A source reads its table by these, and an import a dump of that table."""

from collections.abc import Mapping
from typing import NamedTuple


class Layout(NamedTuple):
    """Both map our names to theirs. Of several times of finishing, the latest counts."""

    always: Mapping[str, str]
    sometimes: Mapping[str, str] = {}  # depending on its version and settings

    @property
    def names(self) -> list[str]:
        return " ".join([*self.always.values(), *self.sometimes.values()]).split()

    def mapping(self, columns: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
        """For a table that has these columns, each of which is given with its name there."""
        present = {ours: theirs for ours, theirs in self.sometimes.items() if theirs in columns}
        return {
            ours: tuple(columns[one] for one in theirs.split()) for ours, theirs in {**self.always, **present}.items()
        }

    def lacks(self, columns: Mapping[str, str]) -> list[str]:
        return [one for theirs in self.always.values() for one in theirs.split() if one not in columns]


def _layout(always: str, sometimes: str = "") -> Layout:
    """Reads `ours=theirs`, or one name for both."""

    def read(text: str) -> dict[str, str]:
        return {pair.partition("=")[0]: pair.rpartition("=")[2].replace("|", " ") for pair in text.split()}

    return Layout(read(always), read(sometimes))


DJANGO_CELERY_RESULTS = _layout(
    "id=task_id task=task_name status finished_at=date_done payload=task_kwargs args=task_args result traceback",
    "created_at=date_created started_at=date_started worker",
)
CELERY = _layout(
    "id=task_id status finished_at=date_done result traceback", "task=name payload=kwargs args worker queue"
)
PROCRASTINATE = _layout("id task=task_name queue=queue_name status payload=args")
DJANGO_TASKS_DB = _layout(
    "id task=task_path queue=queue_name status created_at=enqueued_at started_at finished_at call=args_kwargs "
    "result=return_value traceback",
    "worker=worker_ids",
)
OBAN = _layout(
    "id task=worker queue status=state created_at=inserted_at started_at=attempted_at payload=args errors tags "
    "finished_at=completed_at|cancelled_at|discarded_at worker=attempted_by"
)
_RIVER = _layout(
    "id task=kind queue status=state created_at started_at=attempted_at finished_at=finalized_at payload=args errors",
    "tags worker=attempted_by",
)
_PG_BOSS = _layout(
    "id task=name status=state finished_at=completed_on",
    "created_at=created_on started_at=started_on payload=data result=output",
)
_DJANGO_Q = _layout("id task=func status=success finished_at=stopped", "started_at=started payload=kwargs args result")

# A file is taken for a dump of the first of these that it fits.
DUMPS = (DJANGO_TASKS_DB, OBAN, _RIVER, _PG_BOSS, _DJANGO_Q, CELERY._replace(always={**CELERY.always, "task": "name"}))
