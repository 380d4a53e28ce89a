"""`app.sources`: other queues whose finished jobs are kept here."""

import builtins
from collections.abc import Container, Iterable, Iterator

from afterwork.archive.context import ArchiveContext
from afterwork.context import actor
from afterwork.model.async_wrappers import to_async
from afterwork.model.durations import roughly
from afterwork.model.errors import ConfigError, NotFound, unknown_name
from afterwork.model.results import OnProgress, SourceResult
from afterwork.model.status import SourceInfo


class Sources:
    def __init__(self, context: ArchiveContext) -> None:
        self._context = context

    def list(self, *, measure: bool = True) -> builtins.list[SourceInfo]:
        """Asks each source for its backlog and lag. Without `measure` it tells only what the last run found."""
        if not self._context.settings.sources:
            return []
        from afterwork.transfer.sources.runs import describe_sources

        return describe_sources(self._context, measure=measure)

    def run(
        self,
        name: str | None = None,
        *,
        dry_run: bool = False,
        by: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> builtins.list[SourceResult]:
        """Takes what is due from one source, or from all. One that fails stops no other, so check each `ok`."""
        from afterwork.transfer.sources.runs import run_sources

        context, sources = self._context, self._context.settings.sources
        if not sources:
            raise ConfigError("No source is set; write a [sources.NAME] in afterwork.toml.")
        if name is not None and name not in sources:
            raise NotFound(unknown_name("source", name, sources))
        context.db.require_queue("take from a source")
        if not dry_run:
            context.tiers.sync()
        chosen = sources.values() if name is None else [sources[name]]
        results = run_sources(context, chosen, actor(by), "manual", dry_run=dry_run, on_progress=on_progress)
        context.log.flush()
        return results

    alist = to_async(list)
    arun = to_async(run)


def source_problems(sources: Iterable[SourceInfo], known: Container[str], allowed_lag: float) -> Iterator[str]:
    for source in sources:
        if source.error and source.error not in known:
            yield source.error
        if source.lag_seconds and source.lag_seconds > allowed_lag:
            yield f"Source {source.name} is {roughly(source.lag_seconds)} behind."
