"""The scheduled pass, with the sources as one of its steps."""

from collections.abc import Callable

from afterwork.archive.context import ArchiveContext
from afterwork.archive.retention import scheduled_pass
from afterwork.model.results import PassResult, SourceResult


def run_pass(context: ArchiveContext, by: str, should_stop: Callable[[], bool] = lambda: False) -> PassResult:
    def take() -> list[SourceResult]:
        from afterwork.transfer.sources.runs import run_sources

        return run_sources(
            context, context.settings.sources.values(), by, scheduled_pass.REASON, should_stop=should_stop
        )

    return scheduled_pass.run_pass(context, by, should_stop, take if context.settings.sources else list)
