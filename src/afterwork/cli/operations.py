"""`afterwork migrate|move|status|logs|queues|schedules`"""

from collections.abc import Iterator
from dataclasses import asdict, fields
from functools import partial
from typing import Annotated

from typer import Option

from afterwork.app import App
from afterwork.cli.options import (
    TABLE,
    By,
    Format,
    Given,
    Limit,
    RowsFormat,
    command,
    group,
    options_of,
    require_database,
)
from afterwork.cli.output import complain, fail, listing, progress, report, rows_to_read, say, table, text_of
from afterwork.config.sections import QueueLimits
from afterwork.model.durations import roughly
from afterwork.model.errors import InvalidInput
from afterwork.model.status import QUEUE_STATES, LogEntry, QueueInfo
from afterwork.model.text import counted

queues, schedules = group(), group()

_LOGS_PER_READ = 5000
_QUEUE_COLUMNS = [field.name for field in fields(QueueInfo)]
_QUEUE_TABLE = [*dict.fromkeys(["name", *QUEUE_STATES, *_QUEUE_COLUMNS])]


@command()
def migrate(
    app: App,
    check: Annotated[bool, Option("--check", help="Change nothing; exit with 1 if a migration is needed.")] = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    steps = app.migrate(check=check, by=by)
    lines = [
        f"{name}: {('needs migrating' if check else 'migrated') if count else 'up to date'}"
        for name, count in steps.items()
    ]
    report(format, steps, *lines)
    if check and any(steps.values()):
        fail("Run `afterwork migrate`.")


@command()
def move(
    app: App,
    to: Annotated[str | None, Option(help="The URL of an empty database of any kind.")] = None,
    cancel: Annotated[bool, Option("--cancel", help="Give up a move that did not end, and take work again.")] = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    if (to is None) != cancel:
        raise InvalidInput("Give either --to URL or --cancel.")
    require_database(app)
    if to is None:
        app.cancel_move(by=by)
        return report(format, {"cancelled": True}, f"{app.context.db.label} takes work again.")
    with progress("Moving") as on_progress:
        result = app.move(to, by=by, on_progress=on_progress)
    moved = f"Moved and checked {counted(sum(result.rows.values()), 'row')}."
    report(format, result, moved, f"Point every process at {result.to}; the old database takes no more work.")


@command()
def status(
    app: App, max_lag: Annotated[str, Option(help="How far retention may be behind.")] = "6h", format: Format = TABLE
) -> None:
    found = app.status(max_lag)
    if format == "table":
        _list_queues(format, found.queues)
        say()
        rows = [
            (w.name, w.state, w.role, w.queues or "all", w.running, w.concurrency, w.seen_at) for w in found.workers
        ]
        table(("worker", "state", "role", "queues", "running", "concurrency", "seen_at"), rows) if rows else say(
            "No live workers."
        )
        say()
        lags = [(lag.step, lag.queue, lag.tier, roughly(lag.seconds), lag.oldest_at) for lag in found.lag]
        table(("step", "queue", "tier", "behind_by", "oldest"), lags) if lags else say("Retention is up to date.")
        if found.sources:
            say()
            read = [(one.name, one.action, one.taken, one.last_run_at, not one.error) for one in found.sources]
            table(("source", "action", "taken", "last_run_at", "ok"), read)
    last = found.last_pass
    last_pass = f"{text_of(last.at)} UTC, {'failed' if last.errors else 'fine'}" if last else "none yet"
    verdict = [f"Warning: {text}" for text in found.warnings] + [f"Problem: {text}" for text in found.problems]
    report(format, found, f"Last pass: {last_pass}.", "", *verdict, "Healthy." if found.healthy else "Unhealthy.")
    if not found.healthy:
        fail()


@command()
def logs(
    app: App,
    level: Annotated[str, Option(help="From this level up: debug, info, warning, error, critical.")] = "info",
    source: Annotated[str | None, Option(help="job, worker, schedule, database, archive or api.")] = None,
    job: Annotated[str | None, Option(help="Only about this job.")] = None,
    since: Annotated[str | None, Option(help="From this date, such as '2h ago'.")] = None,
    until: Annotated[str | None, Option(help="Before this date.")] = None,
    text: Annotated[str | None, Option(help="With this text.")] = None,
    limit: Limit = None,
    format: RowsFormat = TABLE,
) -> None:
    read = partial(app.monitor.logs, level=level, source=source, job_id=job, since=since, until=until, text=text)

    def entries(most: int) -> Iterator[LogEntry]:
        after = None
        while page := read(after=after, limit=min(most, _LOGS_PER_READ)):
            yield from page
            after, most = page[-1].id, most - len(page)

    columns = ("at", "level", "source", "message")
    found = entries(rows_to_read(format, limit))
    listing(format, found, (*columns, "job_id"), in_table=columns, empty="No logs.", cut=limit is None)


@command(queues, "list")
def list_queues(app: App, format: RowsFormat = TABLE) -> None:
    """List the queues that have unfinished jobs or limits."""
    _list_queues(format, app.queues.list())


def _list_queues(format: str, found: list[QueueInfo]) -> None:
    listing(format, found, _QUEUE_COLUMNS, in_table=_QUEUE_TABLE, empty="No unfinished jobs.")


@command(queues)
def pause(app: App, queue: str, by: By = None, format: Format = TABLE) -> None:
    """Stop workers from claiming a queue's jobs."""
    if queue not in (known := [one.name for one in app.queues.list()]) and known:
        complain(f"Note: that queue has no unfinished jobs; these have: {', '.join(known[:20])}.")
    app.queues.pause(queue, by=by)
    report(format, {"name": queue, "paused": True}, f"Paused {queue}; jobs that are already running will finish.")


@command(queues)
def resume(app: App, queue: str, by: By = None, format: Format = TABLE) -> None:
    """Let workers claim a paused queue's jobs again."""
    app.queues.resume(queue, by=by)
    report(format, {"name": queue, "paused": False}, f"Resumed {queue}.")


@command(queues)
def limit(
    app: App,
    queue: str,
    limits: Annotated[Given, options_of(QueueLimits)],
    lift: Annotated[list[str] | None, Option(help="concurrency or rate: back to what is configured.")] = None,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Limit a queue, over what is configured. With no option, lift both limits."""
    app.queues.limit(queue, by=by, **dict.fromkeys(lift or ()) | limits)
    now = app.queues.get(queue)
    report(format, now, f"Queue {queue}: concurrency {now.concurrency or 'unlimited'}, rate {now.rate or 'unlimited'}.")


@command(schedules, "list")
def list_schedules(
    app: App,
    status: Annotated[str | None, Option(help="active or terminated.")] = None,
    limit: Limit = None,
    format: RowsFormat = TABLE,
) -> None:
    """List schedules, with the terminated ones from every tier."""
    found = app.schedules.list(status, limit=rows_to_read(format, limit))
    shown = ("name", "cron", "timezone", "status", "next_at", "terminated_at", "termination")
    listing(format, found, ("id", "task", "queue", *shown), in_table=shown, empty="No schedules.", cut=limit is None)


@command(schedules)
def show(app: App, name: str, format: Format = TABLE) -> None:
    """Show one schedule, by name or id."""
    schedule = app.schedules.get(name)
    facts = asdict(schedule)
    report(format, schedule, *(f"{key:<15}{text_of(value)}" for key, value in facts.items() if value is not None))


@command(schedules)
def cancel(app: App, name: str, by: By = None, format: Format = TABLE) -> None:
    """Terminate a schedule, by name or id."""
    schedule = app.schedules.cancel(name, by=by)
    report(format, schedule, f"Cancelled schedule {schedule.name}.")
