"""Status, logs, /health and /metrics"""

from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from afterwork.contrib.prometheus import AfterworkCollector
from afterwork.model.errors import AfterworkError
from afterwork.model.status import ActivityPoint, LogEntry, SystemStatus, TaskStats, WorkerInfo
from afterwork.web.api.routing import Items, Limit, router
from afterwork.web.replies import Json
from afterwork.web.site import Core, site_of

routes = router("monitoring")


@dataclass
class Health:
    healthy: bool
    problems: list[str]
    warnings: list[str]


@routes.get("/api/status", response_model=SystemStatus)
def read_status(request: Request, app: Core, max_lag: str | None = None) -> Json:
    """Queues, workers, retention lag and the last pass."""
    return Json(app.status(site_of(request).max_lag if max_lag is None else max_lag))


@routes.get("/api/activity", response_model=Items[ActivityPoint])
def read_activity(app: Core, last: str = "1h", step: str = "1m", queue: str | None = None) -> Json:
    """Attempts by outcome and step of time, for up to eight days. Steps without any are left out."""
    return Json(Items(app.monitor.activity(last, step, queue)))


@routes.get("/api/tasks", response_model=Items[TaskStats])
def list_tasks(app: Core, last: str = "1h") -> Json:
    """Each task's throughput, failure rate and durations, for up to eight days."""
    return Json(Items(app.monitor.tasks(last)))


@routes.get("/api/workers", response_model=Items[WorkerInfo])
def list_workers(app: Core) -> Json:
    """The workers that are alive, then those that were lost in the last day."""
    return Json(Items(app.monitor.workers()))


@routes.get("/api/logs", response_model=Items[LogEntry])
def read_logs(
    app: Core,
    level: str = "info",
    source: str | None = None,
    job_id: str | None = None,
    since: str | None = None,
    until: str | None = None,
    text: str | None = None,
    after: str | None = None,
    newest_first: bool = True,
    limit: Limit = 100,
) -> Json:
    """Operational logs from this level up. `after` is the id of the last line of the page before."""
    entries = app.monitor.logs(
        level=level,
        source=source,
        job_id=job_id,
        since=since,
        until=until,
        text=text,
        after=after,
        newest_first=newest_first,
        limit=limit,
    )
    return Json(Items(entries))


@routes.get("/health", response_model=Health, responses={503: {"model": Health, "description": "Unhealthy."}})
def check_health(request: Request, app: Core) -> Json:
    """503 if the database cannot be read, retention is too far behind, or its last pass failed."""
    try:
        status = app.status(site_of(request).max_lag)
        health = Health(status.healthy, status.problems, status.warnings)
    except AfterworkError as error:
        health = Health(False, [str(error)], [])
    return Json(health, 200 if health.healthy else 503)


@routes.get("/metrics", response_class=PlainTextResponse)
def read_metrics(request: Request, app: Core) -> Response:
    """For Prometheus."""
    registry = CollectorRegistry()
    registry.register(AfterworkCollector(app, max_lag=site_of(request).max_lag))
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(registry), media_type=content_type)
