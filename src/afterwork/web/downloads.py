"""Sends an export as a download."""

import shutil
import tempfile
from pathlib import Path

from fastapi.responses import FileResponse
from starlette.types import Receive, Scope, Send

from afterwork.app import App
from afterwork.web.bodies import Export
from afterwork.web.credentials import User

EXPORT_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


class _Download(FileResponse):
    """Removes its folder afterwards, also when the client hangs up."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            shutil.rmtree(Path(self.path).parent)


def export(app: App, user: User, wanted: Export) -> FileResponse:
    """The file is whole before its first byte is sent, so that a failure cannot pass for a short export."""
    path = Path(tempfile.mkdtemp(prefix="afterwork-export-")) / f"jobs.{wanted.format}"
    try:
        app.jobs.export(path, by=user.name, **wanted.filter.as_keys())
    except BaseException:
        shutil.rmtree(path.parent)
        raise
    return _Download(path, media_type=EXPORT_TYPES[wanted.format], filename=path.name)
