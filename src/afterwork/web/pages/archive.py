"""The archive with its tiers."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from afterwork.archive.retention.explain import policy_in_words
from afterwork.config.sections import Route
from afterwork.config.settings import TierSettings
from afterwork.model.job import LOCAL
from afterwork.model.results import ArchiveStats, Usage
from afterwork.model.status import Lag, SystemStatus, TierState
from afterwork.web.pages.rendering import render
from afterwork.web.site import Core, site_of

routes = APIRouter()

_LATEST_OPERATIONS = 6
_PLACES = {
    "sqlite": "SQLite",
    "postgres": "PostgreSQL",
    "postgresql": "PostgreSQL",
    "mysql": "MySQL",
    "mariadb": "MariaDB",
    "file": "Parquet folder",
}


@dataclass
class Stage:
    name: str
    place: str
    usage: Usage
    lag: Lag | None
    reach: TierState
    onward: Route | None  # set where the next stage is this one's target


@routes.get("/archive")
def archive_page(request: Request, app: Core, measure: bool = False) -> Response:
    """Measuring a backlog reads another system's table, so it is done only on request."""
    site = site_of(request)
    status, stats = app.status(site.max_lag), app.archive.stats()
    return render(
        request,
        "archive",
        system=status,
        stats=stats,
        max_lag=site.max_lag.total_seconds(),
        archive_lag=next((lag for lag in status.lag if lag.step == "archive"), None),
        stages=_stages(app.settings.tiers, stats, status),
        deadlines=status.deadlines,
        sources=app.sources.list() if measure else status.sources,
        measured=measure,
        policy=policy_in_words(app.archive.explain()),
        running=site.operations.running(),
        holds=len(app.holds.list()),
        entries=app.archive.history(limit=_LATEST_OPERATIONS),
    )


@routes.post("/archive/checkpoint")
def download_checkpoint(app: Core) -> Response:
    checkpoint = str(app.archive.checkpoint())
    name = f"afterwork-checkpoint-{app.clock.now():%Y-%m-%d-%H%M%S}.txt"
    return PlainTextResponse(checkpoint, headers={"Content-Disposition": f'attachment; filename="{name}"'})


def _stages(tiers: dict[str, TierSettings], stats: ArchiveStats, status: SystemStatus) -> list[Stage]:
    """The tiers in the order that jobs pass them, then any that are off that route."""
    route, reach = [LOCAL], {LOCAL: TierState(LOCAL, "up", None)} | {one.name: one for one in status.tiers}
    while target := tiers[route[-1]].route.target:
        route.append(target)
    return [
        Stage(
            name,
            _place(tiers.get(name)),
            stats.by_tier.get(name, Usage()),
            next((lag for lag in status.lag if lag.tier == name and lag.step != "archive"), None),
            reach.get(name, TierState(name, "unknown", None)),
            tiers[name].route if name in route[:-1] else None,
        )
        for name in dict.fromkeys([*route, *tiers, *stats.by_tier])
    ]


def _place(tier: TierSettings | None) -> str:
    # Only the scheme is used: the rest of a URL may hold a password.
    if tier is None:
        return "Not configured here"
    if not isinstance(tier.url, str):
        return "Its URL is not set here"
    return _PLACES.get(tier.url.partition(":")[0].partition("+")[0].lower(), "Parquet bucket")
