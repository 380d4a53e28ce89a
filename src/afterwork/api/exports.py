"""An export, with its line in the journal."""

import logging
from collections.abc import Iterator

from afterwork.archive.context import ArchiveContext
from afterwork.archive.integrity.checkpoint import Manifest
from afterwork.archive.query.get import Hit
from afterwork.archive.query.search import Search
from afterwork.context import actor
from afterwork.model.checkpoint import FilePath
from afterwork.model.errors import AfterworkError
from afterwork.model.filter import Filter
from afterwork.model.keyring import Keyring
from afterwork.model.results import ExportResult, OnProgress
from afterwork.store import journal
from afterwork.transfer.export import export


class Export(Search):
    def __init__(self, context: ArchiveContext, wanted: Filter, keyring: Keyring, plain_text: bool) -> None:
        super().__init__(context, wanted, keyring=keyring)
        self._plain_text = plain_text
        self._result = ExportResult()

    def write(self, path: FilePath, by: str | None, on_progress: OnProgress | None) -> ExportResult:
        context, wanted, result, who = self._context, self._wanted, self._result, actor(by)
        manifest = Manifest(context.db, wanted, who)
        if self._plain_text:  # noted first, so that nothing is ever decrypted without a trace
            operation = context.operation("export", who, wanted.queue, filter=wanted.outline(), plain_text=True)
            context.db.write(lambda tx: journal.record(tx, operation))
        result.exported = export(self, manifest, path, on_progress)
        try:
            if not self._plain_text:
                operation = context.operation("export", who, wanted.queue, filter=wanted.outline())
            context.db.write(lambda tx: journal.record(tx, operation, result.exported))
        except AfterworkError:  # a replica, or a tier that is read alone, can still be exported
            context.log.write(logging.INFO, "api", f"{who} exported {result.exported:,} job(s).")
        return result

    def __iter__(self) -> Iterator[Hit]:
        for hit in super().__iter__():
            if hit.record.key_id and self._plain_text:
                self._result.decrypted += 1
                yield hit._replace(record=self._keyring.decrypt(hit.record))
            else:
                self._result.encrypted += bool(hit.record.key_id)
                yield hit
