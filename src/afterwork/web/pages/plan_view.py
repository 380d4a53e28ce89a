"""A plan in the words of its page. Everything here is plain text."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from afterwork.model.plan import Plan
from afterwork.model.results import ArchiveResult, EraseResult, PurgeResult, RetryResult
from afterwork.model.text import counted, size_text
from afterwork.web.pages.wording import words

_OPTIONS = {"older_than": "Archived longer ago than", "before": "Archived before", "rate": "Rate", "reason": "Reason"}


@dataclass
class PlanView:
    plan: Plan

    @property
    def verb(self) -> str:
        return "Redact" if self.plan.options.get("redact") else self.plan.kind.capitalize()

    @property
    def title(self) -> str:
        return f"{self.verb} preview" if self.plan.dry_run else self.verb

    @property
    def section(self) -> str:
        return "archive" if self.plan.kind in ("archive", "purge", "import") else "jobs"

    @property
    def button(self) -> tuple[str, str]:
        """Its text and its style."""
        text = f"{self.verb} {counted(self.plan.jobs)}" if self.plan.jobs else f"{self.verb} what is left"
        return text, "primary" if self.plan.kind in ("archive", "retry") else "danger"

    @property
    def has_lapsed(self) -> bool:
        plan = self.plan
        return plan.dry_run and plan.result is not None and bool(plan.jobs) and not plan.can_confirm

    @property
    def facts(self) -> Iterator[tuple[str, str]]:
        plan, result = self.plan, self.plan.result
        yield from ((label, str(plan.options[name])) for name, label in _OPTIONS.items() if name in plan.options)
        if isinstance(result, RetryResult) and result.last_run_at and "rate" in plan.options:
            yield "The last one starts", _exact(result.last_run_at)
        if isinstance(result, PurgeResult) and result.bytes_freed:
            yield "Space to be freed" if plan.dry_run else "Space freed", size_text(result.bytes_freed)
        if isinstance(result, EraseResult) and result.unreachable:
            yield "To finish", "Run the erasure again once every tier can be reached."
        if isinstance(result, ArchiveResult):
            yield "Before compression", size_text(result.original_bytes)
            if result.bytes_archived:
                yield "Stored", f"{size_text(result.bytes_archived)} ({result.compression_ratio:.1f} times smaller)"
            for queue, cutoffs in result.cutoffs.items():
                others = "other queues" if len(result.cutoffs) > 1 else "all queues"
                yield f"Finished up to, in {others if queue == '*' else queue}", _cutoffs(cutoffs)


def _cutoffs(cutoffs: dict[str, datetime | None]) -> str:
    texts = {status: _exact(at) if at else "never" for status, at in cutoffs.items()}
    if len(set(texts.values())) == 1:
        return texts["completed"]
    return "; ".join(f"{words(status)}: {text}" for status, text in texts.items())


def _exact(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"
