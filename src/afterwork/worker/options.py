"""How one worker is to run."""

from typing import Annotated, Any, ClassVar

from afterwork.model.durations import parse_duration, parse_seconds
from afterwork.model.errors import InvalidInput
from afterwork.model.keys import Key, Keys
from afterwork.model.text import between, check_bool, check_new_queue, one_of

ROLES = ("full", "coordinator", "executor")


def _queues(names: Any, _key: str) -> tuple[str, ...]:
    listed = tuple(map(check_new_queue, [names] if isinstance(names, str) else names or ()))
    for name in listed:
        if "," in name:
            raise InvalidInput(f"Give a worker's queues one by one, not as {name!r}.")
    return listed


def _lease(value: object, name: str) -> float:
    if (seconds := parse_seconds(value, name)) < 1:
        raise InvalidInput("lease must be at least 1s, or heartbeats could not keep up.")
    return seconds


def _seconds(value: object, name: str) -> float:
    return parse_duration(value, name).total_seconds()


class WorkerOptions(Keys):
    NOUN: ClassVar = "worker option"

    queues: Annotated[tuple[str, ...], Key(_queues, "Serve only these queues.", (), list[str])]
    concurrency: Annotated[int, Key(between(1, 10_000), "Jobs at once in each process.", 20, int)]
    drain: Annotated[bool, Key(check_bool, "Exit once nothing is due or running. Does no retention.", False, bool)]
    lease: Annotated[float, Key(_lease, "How long a silent worker keeps its jobs.", "30s")]
    shutdown_timeout: Annotated[float, Key(_seconds, "How long running jobs get after SIGTERM.", "25s")]
    role: Annotated[str, Key(one_of(*ROLES), "full, coordinator (schedules and retention) or executor (jobs).", "full")]

    @property
    def runs_jobs(self) -> bool:
        return self.role != "coordinator"

    @property
    def coordinates(self) -> bool:
        return self.role != "executor"
