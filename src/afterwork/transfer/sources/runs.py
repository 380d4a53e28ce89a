"""Runs the sources, each alone, and remembers how each run ended, so that `status` need not ask them."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from hashlib import sha256

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.archive.retention.last_pass import forget_errors
from afterwork.config.sources import SourceSettings
from afterwork.model.durations import format_duration
from afterwork.model.errors import AfterworkError, ConfigError, DatabaseUnavailable, OutOfStep
from afterwork.model.instants import SECOND, span, to_datetime
from afterwork.model.results import OnProgress, SourceResult
from afterwork.model.status import SourceInfo
from afterwork.store import meta
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx
from afterwork.store.urls import describe, parse_url
from afterwork.transfer.sources.backlog import Backlog
from afterwork.transfer.sources.reader import Reader, kind_of
from afterwork.transfer.sources.take import Take


class _State(msgspec.Struct):
    first_at: int
    last_at: int
    caught_up_at: int | None = None
    error: str | None = None
    warnings: list[str] = []
    taken: int = 0
    table: str | None = None  # a digest of where it is
    receipts_name: str | None = None


def run_sources(
    context: ArchiveContext,
    sources: Iterable[SourceSettings],
    by: str,
    reason: str,
    *,
    dry_run: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
    on_progress: OnProgress | None = None,
) -> list[SourceResult]:
    """The caller has compared the database with its tiers: a restored one cannot tell what it has taken or erased."""
    results: list[SourceResult] = []

    def report() -> None:
        if on_progress:
            on_progress(sum(one.taken + one.updated + one.already_present + one.erased for one in results), 0)

    for source in sources:
        if should_stop():
            break
        details = {"source": source.name, "action": source.keys.action}
        operation = Operation("import", by, context.db.now(), None, reason, details)
        results.append(result := SourceResult(source.name, dry_run))
        caught_up, states = False, context.db.read(_states)
        receipts_name, table = _receipts_name(context, source, states), _table_digest(source)
        others = {one.receipts_name or name for name, one in states.items() if one.table != table} - {receipts_name}
        try:
            caught_up = Take(context, source, receipts_name, others, operation, result).run(should_stop, report)
        except (DatabaseUnavailable, OutOfStep):
            raise
        except (AfterworkError, OSError) as error:
            result.error = f"{_failure(source.name)}{error}"
        if not dry_run:
            remember = partial(_remember, source=source, receipts_name=receipts_name, result=result)
            context.db.write(partial(remember, at=operation.at, caught_up=caught_up))
            if result.taken or result.updated:
                context.log.write(
                    logging.INFO, "archive", f"Took {result.taken + result.updated:,} job(s) from source {source.name}."
                )
        result.warnings += _pruner_warnings(context, source)
    return results


def describe_sources(context: ArchiveContext, *, measure: bool) -> list[SourceInfo]:
    states, now = context.db.read(_states), context.db.now()
    return [_describe(context, one, states, now, measure) for one in context.settings.sources.values()]


def _describe(
    context: ArchiveContext, source: SourceSettings, states: dict[str, _State], now: int, measure: bool
) -> SourceInfo:
    info = SourceInfo(source.name, source.keys.kind, source.keys.action, source.after.total_seconds())
    with suppress(ConfigError):
        info.database = describe(parse_url(source.plain_url))
    if state := states.get(source.name):
        info.taken, info.last_run_at, info.error = state.taken, to_datetime(state.last_at), state.error
        info.lag_seconds, info.warnings = max(now - (state.caught_up_at or state.first_at), 0) / SECOND, state.warnings
    elif not measure:
        info.warnings = [f"Source {source.name} has not been read yet."]
    if measure:
        cutoff = now - span(source.after)
        try:
            with Reader(source, context.settings.max_payload_size) as reader:
                backlog = Backlog(context, source.name, _receipts_name(context, source, states), reader, cutoff)
                info.backlog, oldest = backlog.measure()
            info.lag_seconds, info.warnings = (
                0 if oldest is None else max(cutoff - oldest, 0) / SECOND,
                backlog.warnings,
            )
        except DatabaseUnavailable:
            raise
        except (AfterworkError, OSError) as error:
            info.error = f"{_failure(source.name)}{error}"
    info.warnings += _pruner_warnings(context, source)
    return info


def _pruner_warnings(context: ArchiveContext, source: SourceSettings) -> list[str]:
    keys, kind = source.keys, kind_of(source)
    pruned = keys.pruned_after if "pruned_after" in keys.given else kind.pruned_after
    if (
        pruned is None
        or source.after.total_seconds() + (context.settings.passes.check_interval or 0) < pruned.total_seconds()
    ):
        return []
    return [
        f"Source {source.name} may lose jobs: {kind.pruner} deletes them after {format_duration(pruned)}, and they are "
        f"taken on the first pass after {format_duration(source.after)}. Lower after, or change that pruner and say "
        'so with pruned_after (an age, or "never").'
    ]


def _failure(name: str) -> str:
    return f"Source {name} failed: "


def _states(tx: Tx) -> dict[str, _State]:
    return msgspec.json.decode(meta.get(tx, "sources") or "{}", type=dict[str, _State])


def _table_digest(source: SourceSettings) -> str | None:
    with suppress(ConfigError):
        url = parse_url(source.plain_url)
        options = sorted((name, value) for name, value in url.query.items() if "pass" not in name)
        place = url.username, url.host, url.port, url.database, options, source.keys.table or kind_of(source).table
        return sha256(repr(place).encode()).hexdigest()[:32]
    return None


def _receipts_name(context: ArchiveContext, source: SourceSettings, states: dict[str, _State]) -> str:
    """A source that was renamed goes on with the receipts of its former name, or purged jobs would come back."""
    own, table = states.get(source.name), _table_digest(source)
    if table and not (own and own.taken):
        for name, state in states.items():
            if state.table == table and state.taken and name not in context.settings.sources:
                return state.receipts_name or name
    return (own and own.receipts_name) or source.name


def _remember(
    tx: Tx, source: SourceSettings, receipts_name: str, result: SourceResult, at: int, caught_up: bool
) -> None:
    meta.lock_for_adding_history(tx)
    states = _states(tx)
    state = states.setdefault(result.name, _State(at, at))
    state.last_at, state.error, state.warnings = at, result.error, result.warnings
    state.taken += result.taken
    state.table, state.receipts_name = _table_digest(source) or state.table, receipts_name
    if caught_up:
        state.caught_up_at = at
        forget_errors(tx, _failure(result.name))
    meta.put(tx, "sources", msgspec.json.encode(states).decode())
