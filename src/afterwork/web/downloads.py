"""Sends an export as a download."""

import shutil
import tempfile
from pathlib import Path
from zipfile import ZipFile

from fastapi import HTTPException
from fastapi.responses import FileResponse
from starlette.types import Receive, Scope, Send

from afterwork.app import App
from afterwork.model.checkpoint import manifest_path
from afterwork.web.bodies import Export
from afterwork.web.credentials import User

ZIP = "application/zip"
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
    if wanted.plain_text and not user.admin:
        raise HTTPException(403, "Only an admin may export encrypted jobs as plain text.")
    path = Path(tempfile.mkdtemp(prefix="afterwork-export-")) / f"jobs.{wanted.format}"
    try:
        keys = wanted.filter.as_keys()
        result = app.jobs.write_export(path, plain_text=wanted.plain_text, decrypt=user.admin, by=user.name, **keys)
        counts = {"Afterwork-Jobs": str(result.exported), "Afterwork-Encrypted-Jobs": str(result.encrypted)}
        if wanted.with_manifest:
            with ZipFile(both := path.with_suffix(".zip"), "w") as archive:
                for part in (path, manifest_path(path)):
                    archive.write(part, part.name)
            return _Download(both, headers=counts, media_type=ZIP, filename=both.name)
    except BaseException:
        shutil.rmtree(path.parent)
        raise
    return _Download(path, headers=counts, media_type=EXPORT_TYPES[wanted.format], filename=path.name)
