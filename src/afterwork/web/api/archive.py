"""/api/archive"""

from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Query, Request
from pydantic import Field

from afterwork.model.checkpoint import parse_checkpoint
from afterwork.model.errors import InvalidInput
from afterwork.model.job import Job
from afterwork.model.results import ArchiveResult, ArchiveStats, JournalEntry, Life, PurgeResult, VerifyResult
from afterwork.web.api.routing import FOLLOWABLE, Items, JobList, Limit, Offset, PageQuery, Prefer, perform, router
from afterwork.web.bodies import Body
from afterwork.web.commands import ArchiveCommand, PurgeCommand
from afterwork.web.replies import Json
from afterwork.web.site import Caller, Core

routes = router("archive")

_LATEST_OPERATIONS = 10
_JOURNAL_SEARCHED = 500


@dataclass
class ArchiveReport(ArchiveResult):
    """`duration` is in seconds."""

    duration: float = 0  # type: ignore[assignment]


@dataclass
class Stats(ArchiveStats):
    recent_operations: list[JournalEntry] = field(default_factory=list)


@dataclass
class CheckpointText:
    checkpoint: str


@dataclass
class Verdict(VerifyResult):
    ok: bool = True


class Verification(Body):
    checkpoint: str | None = Field(default=None, description="The text of a checkpoint, or of an export's manifest.")
    public_keys: list[str] = Field(default=[], max_length=100, description="Trust only these signing keys.")


@routes.get("/api/archive/jobs", response_model=JobList)
def list_archived_jobs(app: Core, user: Caller, query: Annotated[PageQuery, Query()]) -> Json:
    """Archived jobs from every tier, in the order of their ids, without payloads."""
    if query.archived is False:
        raise InvalidInput("This lists only archived jobs; /api/jobs takes archived=false.")
    query.archived = True
    return query.read(app, user)


@routes.post("/api/archive/jobs", response_model=ArchiveReport, responses=FOLLOWABLE)
async def run_archival(request: Request, command: ArchiveCommand | None = None, prefer: Prefer = "") -> Json:
    """Archives every eligible job. It never deletes one."""
    return await perform(request, command or ArchiveCommand(), prefer)


@routes.post("/api/archive/jobs/{id}/restore", response_model=Job)
def restore_job(app: Core, user: Caller, id: str) -> Json:
    """Makes an archived job pending, so that it runs again."""
    return Json(app.archive.restore(id, by=user.name))


@routes.delete("/api/archive/purge", response_model=PurgeResult, responses=FOLLOWABLE)
async def purge(request: Request, command: PurgeCommand, prefer: Prefer = "") -> Json:
    """Deletes archived jobs from every tier, but for those that a hold, a floor or "never" keeps."""
    return await perform(request, command, prefer)


@routes.get("/api/archive/stats", response_model=Stats)
def archive_stats(app: Core, queue: str | None = None) -> Json:
    """Totals, by queue, tier and status, and the latest operations that may have touched them."""
    stats = app.archive.stats(queue)
    journal = app.archive.history(limit=_JOURNAL_SEARCHED if queue else _LATEST_OPERATIONS)
    latest = [entry for entry in journal if queue is None or entry.queue in (None, queue)]
    return Json(Stats(**vars(stats), recent_operations=latest[:_LATEST_OPERATIONS]))


@routes.get("/api/archive/explain", response_model=Items[Life])
def explain_policy(app: Core, queue: str | None = None) -> Json:
    """The life of a job under this configuration, by queue and status."""
    return Json(Items(app.archive.explain(queue)))


@routes.post("/api/archive/checkpoint", response_model=CheckpointText)
def make_checkpoint(app: Core) -> Json:
    """A few lines that pin the history as it is now, for an auditor to keep elsewhere."""
    return Json(CheckpointText(str(app.archive.checkpoint())))


@routes.post("/api/archive/verify", response_model=Verdict)
def verify_archive(app: Core, asked: Verification | None = None) -> Json:
    """Checks the ledger, the journal and every segment. It reads the whole archive before it answers."""
    asked = asked or Verification()
    checkpoint = None if asked.checkpoint is None else parse_checkpoint(asked.checkpoint)
    result = app.archive.verify(against=checkpoint, public_key=asked.public_keys)
    return Json(vars(result) | {"ok": result.ok})


@routes.get("/api/journal", response_model=Items[JournalEntry])
def read_journal(app: Core, action: str | None = None, limit: Limit = 50, offset: Offset = 0) -> Json:
    """Who moved, revived or destroyed jobs, newest first."""
    return Json(Items(app.archive.history(limit=limit, offset=offset, action=action)))
