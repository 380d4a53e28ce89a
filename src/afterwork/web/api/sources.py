"""/api/sources"""

from fastapi import Request

from afterwork.model.results import SourcesReport
from afterwork.model.status import SourceInfo
from afterwork.web.api.routing import FOLLOWABLE, Items, Prefer, perform, router
from afterwork.web.commands import Command
from afterwork.web.replies import Json
from afterwork.web.site import Core

routes = router("sources")


class SourcesCommand(Command):
    kind = "import"
    dry_run: bool = False
    name: str | None = None


@routes.get("/api/sources", response_model=Items[SourceInfo])
def list_sources(app: Core, measure: bool = True) -> Json:
    """Asks each source for its backlog and lag. With `measure=false` it tells only what the last run found."""
    return Json(Items(app.sources.list(measure=measure)))


@routes.post("/api/sources/run", response_model=SourcesReport, responses=FOLLOWABLE)
async def run_sources(request: Request, command: SourcesCommand | None = None, prefer: Prefer = "") -> Json:
    """Takes the finished jobs that are due from the named source, or from all."""
    return await perform(request, command or SourcesCommand(), prefer)
