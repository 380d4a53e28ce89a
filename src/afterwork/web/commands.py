"""The work that may take long. The API's bodies and the dashboard's forms both become one of these."""

import re
from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import Field, field_validator

from afterwork.app import App
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.model import results
from afterwork.model.results import OnProgress
from afterwork.web.bodies import Body, Config, FilterBody, Policy

_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.IGNORECASE)


class Command(Body):
    kind: ClassVar[str]
    dry_run: bool = Field(description="Report what would happen, and change nothing.")

    @abstractmethod
    def run(self, app: App, by: str, on_progress: OnProgress) -> Any: ...


class ArchiveCommand(Command):
    kind = "archive"
    dry_run: bool = False
    queue: str | None = None
    reason: str = Field(default="manual", description="manual, compliance, maintenance or automatic.")
    policy: Policy | None = None
    config: Config | None = None

    def run(self, app: App, by: str, on_progress: OnProgress) -> results.ArchiveResult:
        return app.archive.run(
            policy=ArchivalPolicy(**self.policy.given()) if self.policy else None,
            config=ArchivalConfig(**self.config.given()) if self.config else None,
            queue=self.queue,
            reason=self.reason,
            by=by,
            dry_run=self.dry_run,
            on_progress=on_progress,
        )


class PurgeCommand(Command):
    kind = "purge"
    older_than: str = Field(description="Jobs archived before this go.", json_schema_extra={"format": "date-time"})
    queue: str | None = None
    status: str | list[str] | None = None

    @field_validator("older_than")
    @classmethod
    def _leave_no_doubt(cls, text: str) -> str:
        if not _RFC_3339.fullmatch(text):
            raise ValueError("older_than must be an RFC 3339 instant, such as 2025-03-01T00:00:00Z.")
        return text

    def run(self, app: App, by: str, on_progress: OnProgress) -> results.PurgeResult:
        return app.archive.purge(
            before=self.older_than,
            queue=self.queue,
            status=self.status,
            dry_run=self.dry_run,
            by=by,
            on_progress=on_progress,
        )


class RetryCommand(Command):
    kind = "retry"
    filter: FilterBody
    rate: str | None = Field(default=None, description="Spreads the jobs out.", examples=["5/s"])

    def run(self, app: App, by: str, on_progress: OnProgress) -> results.RetryResult:
        keys = self.filter.as_keys()
        return app.jobs.retry_matching(rate=self.rate, dry_run=self.dry_run, by=by, on_progress=on_progress, **keys)


class CancelCommand(Command):
    kind = "cancel"
    filter: FilterBody

    def run(self, app: App, by: str, on_progress: OnProgress) -> results.CancelResult:
        return app.jobs.cancel_matching(dry_run=self.dry_run, by=by, **self.filter.as_keys())


class EraseCommand(Command):
    kind = "erase"
    filter: FilterBody
    redact: bool = Field(default=False, description="Blank the contents, and keep the record that the job ran.")
    reason: str | None = Field(default=None, description="For the journal. Leave personal data out of it.")

    def run(self, app: App, by: str, on_progress: OnProgress) -> results.EraseResult:
        keys = self.filter.as_keys()
        return app.jobs.erase(
            redact=self.redact, reason=self.reason, dry_run=self.dry_run, by=by, on_progress=on_progress, **keys
        )
