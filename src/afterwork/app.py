"""The App: it wires the parts together."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, overload

from afterwork.api.archive import Archive
from afterwork.api.batches import Batches
from afterwork.api.holds import Holds
from afterwork.api.jobs import Jobs
from afterwork.api.limits import Limits
from afterwork.api.monitoring import Monitor
from afterwork.api.plans.plans import Plans
from afterwork.api.plans.work import Changes
from afterwork.api.queues import Queues
from afterwork.api.schedules import Schedules
from afterwork.api.sources import Sources
from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.floors import store_configured_guards
from afterwork.config.loading import ConfigPath, load_settings
from afterwork.config.settings import Settings
from afterwork.context import actor
from afterwork.model.errors import InvalidInput
from afterwork.model.job import LOCAL
from afterwork.model.results import MoveResult, OnProgress
from afterwork.model.text import check_int
from afterwork.queue.batch import BatchBlock
from afterwork.queue.enqueue import Enqueuer
from afterwork.queue.options import TaskOptions
from afterwork.queue.task import Task
from afterwork.store import journal
from afterwork.store.ledger_opening import ensure_open
from afterwork.worker.hooks import Hook, Lifespan, check_maker
from afterwork.worker.options import WorkerOptions
from afterwork.worker.parts import Parts

# Workers and moves are imported by their methods, since most programs and commands run neither.
if TYPE_CHECKING:
    from afterwork.worker.worker import Worker

_P = ParamSpec("_P")
_R = TypeVar("_R")
_H = TypeVar("_H", bound=Hook)
_L = TypeVar("_L", bound=Lifespan)


class App:
    def __init__(
        self,
        url: str | None = None,
        *,
        config: ConfigPath | None = None,
        settings: Mapping[str, Any] | None = None,
        max_payload_size: int | None = None,
        keys: str | None = None,
    ) -> None:
        """`settings` has the shape of afterwork.toml, and overrides it key by key. Nothing is opened yet."""
        limit = {} if max_payload_size is None else {"max_payload_size": max_payload_size}
        self._given = url, config, [settings or {}, limit, {} if keys is None else {"encryption": {"keys": keys}}]
        self.context = ArchiveContext(load_settings(url, config, *self._given[2]))
        self.clock = self.context.clock
        self.tasks: dict[str, Task[..., Any]] = {}
        self.enqueuer = Enqueuer(self.context)
        self.parts = Parts(self.context, self.enqueuer)
        self.jobs = Jobs(self.context, self.tasks, self.enqueuer)
        self.archive = Archive(self.context, self.jobs)
        self.schedules = Schedules(self.context, self.parts.scheduler)
        self.queues = Queues(self.context)
        self.sources = Sources(self.context)
        self.plans = Plans(self.context, Changes(self.jobs.tasks, self.archive, self.sources))
        self.batches = Batches(self.context)
        self.limits = Limits(self.context)
        self.holds = Holds(self.context)
        self.monitor = Monitor(self.context)
        self.status = self.monitor.status

    @property
    def settings(self) -> Settings:
        return self.context.settings

    @overload
    def task(self, function: Callable[_P, _R], /) -> Task[_P, _R]: ...

    @overload
    def task(self, *, name: str | None = None, **options: Any) -> Callable[[Callable[_P, _R]], Task[_P, _R]]: ...

    def task(self, function: Callable[..., Any] | None = None, *, name: str | None = None, **options: Any) -> Any:
        """Registers a function as a task, and with `cron` as a recurring one."""
        if function is not None and not callable(function):
            raise InvalidInput(f"@app.task takes its options by name, as in queue={function!r:.60}.")
        checked = TaskOptions(**options)

        def register(function: Callable[_P, _R]) -> Task[_P, _R]:
            task = Task(self.enqueuer, function, name, checked)
            self.parts.register(task)
            self.tasks[task.name] = task
            return task

        return register if function is None else register(function)

    def batch(self, name: str, *, connection: Any = None) -> BatchBlock:
        """For `with` or `async with`. Its jobs are added together when the block ends, on that connection if given."""
        return BatchBlock(self.enqueuer, name, connection)

    def around_job(self, hook: _H) -> _H:
        """Registers a function that takes the running job and returns a context manager to run it in."""
        check_maker(hook, "around_job")
        self.parts.hooks.append(hook)
        return hook

    def lifespan(self, make: _L) -> _L:
        """Registers a function that returns a context manager, to be entered once in each process that runs jobs."""
        check_maker(make, "lifespan")
        self.parts.lifespans.append(make)
        return make

    def migrate(self, *, check: bool = False, by: str | None = None) -> dict[str, int]:
        """Migrates the queue's database and every tier. Returns the steps that each took, or with `check` needs."""
        database = self.context.db
        before = database.stored_identity()
        steps = {LOCAL: database.missing_migrations() if check else database.migrate("queue")}
        steps |= self.context.tiers.migrate(check)
        if not check and database.identity.role == "queue":
            if before and any(steps.values()):
                operation = self.context.operation("migrate", by, steps=steps)
                database.write(lambda tx: journal.record(tx, operation))
            self.context.tiers.check()
            store_configured_guards(self.context, by)
            if before is None:
                ensure_open(database)
        return steps

    def move(self, to: str, *, by: str | None = None, on_progress: OnProgress | None = None) -> MoveResult:
        """Moves the whole queue to an empty database. This App stays on the old one, which then takes no work."""
        from afterwork.transfer.move import QueueMove

        return QueueMove(self.context, to, actor(by), on_progress).run()

    def cancel_move(self, *, by: str | None = None) -> None:
        """Lets this database take work again, after a move that did not end."""
        from afterwork.transfer.move import cancel_move

        cancel_move(self.context.db, actor(by))

    def worker(self, **options: Any) -> "Worker":
        """A worker for `async with`, on the running event loop. It installs no signal handlers."""
        from afterwork.worker.worker import Worker

        return Worker(self.parts, WorkerOptions(**options))

    def run_worker(self, *, processes: int = 1, **options: Any) -> None:
        """Runs jobs until SIGTERM or SIGINT, or with `drain` until nothing is due or running."""
        from afterwork.worker.main import run_worker
        from afterwork.worker.supervisor import MAX_PROCESSES, Supervisor

        if check_int(processes, "processes", 1, MAX_PROCESSES) == 1:
            run_worker(self.parts, WorkerOptions(**options))
        else:
            Supervisor(self.parts, WorkerOptions(**options), processes).run()

    def use_database(self, url: str) -> None:
        """Points this App, with its tasks and policies, at another database."""
        _, config, overrides = self._given
        self.reconnect(load_settings(url, config, *overrides))

    def reconnect(self, settings: Settings) -> None:
        self.close()
        self.context.connect(settings)

    def close(self) -> None:
        """Closes the connections. The App opens new ones if it is used again."""
        self.context.tiers.close()
        self.context.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
