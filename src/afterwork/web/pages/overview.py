"""The overview, and the pages of queues, tasks and workers."""

from datetime import timedelta
from heapq import nlargest

from fastapi import APIRouter, Request, Response

from afterwork.app import App
from afterwork.model.status import QUEUE_STATES, QueueInfo, SystemStatus
from afterwork.model.text import check_choice
from afterwork.web.pages.charts import RANGES, Chart, Charts
from afterwork.web.pages.forms import Form
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.site import Caller, Core, site_of

routes = APIRouter()

_OVERVIEW_QUEUES = 12
_OVERVIEW_WAITS = 4
_OVERVIEW_WORKERS = 8
_MOST_KEYS = 10

_QueueRow = tuple[QueueInfo, Chart]


@routes.get("/")
def overview(request: Request, app: Core, last: str = "1h", queue: str | None = None) -> Response:
    status, charts, stats = app.status(site_of(request).max_lag), Charts(app, last), app.archive.stats()
    queues = _with_idle(app, status.queues)
    worst = _worst([(one, charts.of(one.name)) for one in queues])
    # A crash loop must not push every live worker off the list.
    workers = status.lost_workers[: _OVERVIEW_WORKERS // 2] + sorted(status.workers, key=lambda w: w.state == "alive")
    has_work = stats.jobs_archived or any(getattr(one, state) for one in queues for state in QUEUE_STATES)
    return render(
        request,
        "overview",
        system=status,
        queues=queues,
        # Depths change by the second, so they choose the rows but do not order them.
        rows=sorted(worst, key=lambda row: (-row[1].failure_rate, not row[0].paused, row[0].name)),
        workers=workers[:_OVERVIEW_WORKERS],
        chart=charts.of(queue),
        ranges=RANGES,
        last=last,
        queue=queue,
        stats=stats,
        is_retention_well=_is_retention_well(status, site_of(request).max_lag),
        is_empty=not (has_work or app.jobs.page(limit=1, archived=False).items),
    )


@routes.get("/queues")
def queues_page(request: Request, app: Core) -> Response:
    status, charts = app.status(site_of(request).max_lag), Charts(app, "1h")
    rows = [(one, charts.of(one.name)) for one in _with_idle(app, status.queues)]
    return render(request, "queues", system=status, rows=rows)


@routes.get("/tasks")
def tasks_page(request: Request, app: Core, last: str = "1h") -> Response:
    tasks = app.monitor.tasks(check_choice(last, "range", RANGES))
    idle = sorted(app.tasks.keys() - {one.task for one in tasks})
    keys = app.limits.list(limit=_MOST_KEYS)
    return render(request, "tasks", tasks=tasks, idle=idle, keys=keys, ranges=RANGES, last=last)


@routes.get("/workers")
def workers_page(request: Request, app: Core) -> Response:
    return render(request, "workers", workers=app.monitor.workers())


@routes.post("/queues/pause")
def pause(request: Request, app: Core, user: Caller, form: Form) -> Response:
    app.queues.pause(form.get("queue", ""), by=user.name)
    return go_to(request, "/queues", f"Paused {form['queue']}. Jobs that are already running will finish.")


@routes.post("/queues/resume")
def resume(request: Request, app: Core, user: Caller, form: Form) -> Response:
    app.queues.resume(form.get("queue", ""), by=user.name)
    return go_to(request, "/queues", f"Resumed {form['queue']}.")


def _with_idle(app: App, busy: list[QueueInfo]) -> list[QueueInfo]:
    """A queue keeps its row while it is empty, so that the table does not jump about."""
    idle = {one.queue for one in app.monitor.durations()} | {task.options.queue for task in app.tasks.values()}
    queues = {name: QueueInfo(name) for name in idle} | {one.name: one for one in busy}
    return [queues[name] for name in sorted(queues)]


def _worst(rows: list[_QueueRow]) -> list[_QueueRow]:
    """Some places are kept for the longest waits, since every busy queue may fail a little."""
    waiting = [queue for queue, _ in rows if queue.paused or queue.oldest_wait_seconds]
    longest = {queue.name for queue in nlargest(_OVERVIEW_WAITS, waiting, key=lambda one: one.oldest_wait_seconds)}
    return sorted(rows, key=lambda row: (row[0].name not in longest, _urgency(row)))[:_OVERVIEW_QUEUES]


def _is_retention_well(status: SystemStatus, max_lag: timedelta) -> bool:
    behind = [*(lag.seconds for lag in status.lag), *(source.lag_seconds or 0 for source in status.sources)]
    return not (
        max(behind, default=0) > max_lag.total_seconds()
        or (status.last_pass and status.last_pass.errors)
        or (status.last_verification and status.last_verification.problems)
        or any(tier.state == "down" for tier in status.tiers)
        or any(deadline.obstacle for deadline in status.deadlines)
        or any(source.error for source in status.sources)
    )


def _urgency(row: _QueueRow) -> tuple[float, ...]:
    queue, chart = row
    return (
        -round(chart.failure_rate, 2),
        not queue.paused,
        -queue.ready,
        -chart.failed,
        -queue.running,
        -chart.completed,
    )
