"""The bodies of the requests that may take long. Each becomes a plan."""

import re
from typing import Any, ClassVar

from pydantic import Field, field_validator

from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.web.bodies import Body, Config, FilterBody, Policy

_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.IGNORECASE)


class Command(Body):
    kind: ClassVar[str]
    dry_run: bool = Field(description="Only preview it. The reply names a plan to confirm.")

    def asked(self) -> dict[str, Any]:
        """As `app.plans` takes it."""
        keys = self.as_keys()
        wanted: Body = keys.pop("filter", Body())
        return keys | wanted.as_keys()


class ArchiveCommand(Command):
    kind = "archive"
    dry_run: bool = False
    queue: str | None = None
    reason: str = Field(default="manual", description="manual, compliance, maintenance or automatic.")
    policy: Policy | None = None
    config: Config | None = None

    def asked(self) -> dict[str, Any]:
        policy = ArchivalPolicy(**self.policy.given()) if self.policy else None
        config = ArchivalConfig(**self.config.given()) if self.config else None
        return super().asked() | {"policy": policy, "config": config}


class PurgeCommand(Command):
    kind = "purge"
    older_than: str = Field(description="Jobs archived before this go.", json_schema_extra={"format": "date-time"})
    queue: str | None = None
    status: str | list[str] | None = None
    reason: str | None = Field(default=None, description="For the journal.")

    @field_validator("older_than")
    @classmethod
    def _leave_no_doubt(cls, text: str) -> str:
        if not _RFC_3339.fullmatch(text):
            raise ValueError("older_than must be an RFC 3339 instant, such as 2025-03-01T00:00:00Z.")
        return text

    def asked(self) -> dict[str, Any]:
        return super().asked() | {"older_than": None, "before": self.older_than}


class RetryCommand(Command):
    kind = "retry"
    filter: FilterBody
    rate: str | None = Field(default=None, description="Spreads the jobs out.", examples=["5/s"])


class CancelCommand(Command):
    kind = "cancel"
    filter: FilterBody


class EraseCommand(Command):
    kind = "erase"
    filter: FilterBody
    redact: bool = Field(default=False, description="Blank the contents, and keep the record that the job ran.")
    reason: str | None = Field(default=None, description="For the journal. Leave personal data out of it.")
