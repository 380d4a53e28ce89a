"""`app.monitor`: health, workers, operational logs and throughput."""

import logging
from datetime import timedelta
from uuid import UUID

from afterwork.api.deadline_states import deadline_states
from afterwork.api.queues import Queues
from afterwork.api.sources import Sources, source_problems
from afterwork.api.stuck import failure_warnings, stuck_work, workers_of
from afterwork.api.task_stats import task_stats
from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.floors import refused_deadlines
from afterwork.archive.integrity.verify import last_verification
from afterwork.archive.retention import lag
from afterwork.archive.retention.deadlines import DEADLINE_KEYS
from afterwork.archive.retention.last_pass import last_pass
from afterwork.archive.tiers.custody import RECONCILE
from afterwork.archive.tiers.reachability import Reachability
from afterwork.context.oplog import LEVELS, SOURCES, Source
from afterwork.model.async_wrappers import to_async
from afterwork.model.durations import Duration, parse_duration, roughly
from afterwork.model.filter import parse_filter
from afterwork.model.ids import parse_id
from afterwork.model.instants import MINUTE, Instant, span, to_micros
from afterwork.model.status import ActivityPoint, DurationBucket, Lag, LogEntry, SystemStatus, TaskStats, WorkerInfo
from afterwork.model.text import check_choice, check_int, check_name, counted
from afterwork.store import activity, failed_waits, logs, workers
from afterwork.store.transaction import Tx

# Seconds. Vacuum cannot remove the queue's dead rows while an older transaction is open.
_OLD_TRANSACTION = 10
# A worker checks in every five or six seconds.
_SILENCE = timedelta(seconds=13)
_RECENT_LOSS = timedelta(hours=1)


class Monitor:
    def __init__(self, context: ArchiveContext) -> None:
        self._context = context
        self._reachability = Reachability(context)

    def status(self, max_lag: Duration = "6h") -> SystemStatus:
        """Unhealthy when retention is behind by more than `max_lag`, its last pass failed, or work is stuck."""
        context, allowed = self._context, parse_duration(max_lag, "max_lag").total_seconds()
        last, verified, oldest = context.db.read(
            lambda tx: (last_pass(tx), last_verification(tx), tx.dialect.oldest_transaction(tx))
        )
        known, tiers = self.workers(), self._reachability.check()
        alive, lost = [one for one in known if one.state != "lost"], [one for one in known if one.state == "lost"]
        queues = Queues(context).list()
        lags = lag.measure_lag(context) if context.db.identity.role == "queue" else []
        problems = [_describe(one) for one in lags if one.seconds > allowed]
        problems += [f"The last pass failed. {error}" for error in (last.errors if last else ())]
        if not any(RECONCILE in problem for problem in problems):
            problems += [tier.problem for tier in tiers if tier.problem and tier.state == "up"][:1]
        refused = refused_deadlines(context)
        problems += [why for why in refused.values() if not (last and why in last.errors)]
        problems += stuck_work(context, queues, alive, allowed)
        if context.db.identity.role not in ("queue", "archive"):
            problems.append(f"{context.db.label} takes no work: it is the old or unfinished end of `afterwork move`.")
        # Only a warning, since the workers may reach what this process cannot. If they cannot, their pass fails.
        warnings = [tier.problem for tier in tiers if tier.problem and tier.state != "up" and self._has_url(tier.name)]
        warnings += _losses([one for one in lost if context.clock.now() - one.seen_at < _RECENT_LOSS])
        if verified and verified.problems:
            found = counted(verified.problems, "problem")
            warnings.append(f"The last verification found {found}. {verified.first_problem}")
        warnings += [
            f"Queue {queue.name} has no worker, and its jobs have waited for {roughly(queue.oldest_wait_seconds)}."
            for queue in sorted(queues, key=lambda one: -one.oldest_wait_seconds)
            if queue.oldest_wait_seconds and not queue.paused and not workers_of(queue, alive)
        ]
        if oldest and oldest[1] > min(_OLD_TRANSACTION, allowed):
            warnings.append(
                f"Database session {oldest[0]} has had a transaction open for {roughly(oldest[1])}, "
                "which keeps dead rows from being removed."
            )
        held = lag.held_past_deadline(context)
        warnings += [
            f"Holds keep {counted(jobs)} of queue {queue} past its {DEADLINE_KEYS[step]}."
            for queue, steps in held.items()
            for step, jobs in steps.items()
        ]
        sources = Sources(context).list(measure=False) if context.db.identity.role == "queue" else []
        problems += source_problems(sources, last.errors if last else (), allowed)
        warnings += [warning for source in sources for warning in source.warnings]
        failures = context.db.probe(failed_waits.awaited_failures)
        warnings += failure_warnings(failures)
        more = lost, tiers, verified, deadline_states(context.policies, refused, lags, held), sources, failures
        return SystemStatus(not problems, problems, warnings, queues, alive, lags, last, held, *more)

    def workers(self) -> list[WorkerInfo]:
        """Those that are alive, by name, then those that were lost in the last day, the latest first."""

        def read(tx: Tx) -> list[WorkerInfo]:
            alive, lost, now = workers.alive(tx), workers.lost(tx), self._context.clock.now()
            for worker in alive:
                if now - worker.seen_at > _SILENCE:
                    worker.state = "lost" if worker.jobs_left else "silent"  # its jobs may be rescued before it expires
            for worker in lost:
                worker.state = "lost"
            workers.add_claimed(tx, [worker for worker in (*alive, *lost) if worker.state != "alive"])
            return sorted([*alive, *lost], key=lambda worker: worker.state == "lost")

        return self._context.db.snapshot(read)

    def tasks(self, last: Duration = "1h") -> list[TaskStats]:
        """Each task's throughput, failure rate and durations, for up to eight days. The most failing comes first."""
        length, now = span(parse_duration(last, "last")), self._context.clock.micros()
        since, buckets = self._context.db.read(lambda tx: activity.by_task(tx, length, now))
        return task_stats(buckets, since, now)

    def logs(
        self,
        *,
        level: str = "info",
        source: str | None = None,
        job_id: UUID | str | None = None,
        since: Instant | None = None,
        until: Instant | None = None,
        text: str | None = None,
        after: UUID | str | None = None,
        newest_first: bool = True,
        limit: int = 100,
    ) -> list[LogEntry]:
        """Operational logs from this level up. `after` is the id of the last line of the page before."""
        self._context.log.flush()
        return self._context.db.probe(
            lambda tx: logs.find(
                tx,
                level=_level(level),
                source=None if source is None else check_choice(source, "source", SOURCES),
                job_id=None if job_id is None else parse_id(job_id),
                since=None if since is None else to_micros(since, "since"),
                until=None if until is None else to_micros(until, "until"),
                text=check_name(text, "The text to look for") if text else None,
                after=None if after is None else parse_id(after, "log line"),
                newest_first=newest_first,
                limit=check_int(limit, "limit", 0, 1_000_000),
            )
        )

    def log(self, level: str, source: Source, message: str) -> None:
        self._context.log.write(_level(level), source, message)

    def activity(self, last: Duration = "1h", step: Duration = "1m", queue: str | None = None) -> list[ActivityPoint]:
        """Attempts by outcome and step of time. Steps without any are left out."""
        window, name = self._window(last, step), parse_filter(queue=queue).queue
        return self._context.db.read(lambda tx: activity.series(tx, *window, name))

    def activity_by_queue(self, last: Duration = "1h", step: Duration = "1m") -> dict[str, list[ActivityPoint]]:
        window = self._window(last, step)
        return self._context.db.read(lambda tx: activity.series_by_queue(tx, *window))

    def durations(self) -> list[DurationBucket]:
        """All attempts ever, by queue, outcome and duration."""
        return self._context.db.read(activity.all_time)

    astatus = to_async(status)
    aworkers = to_async(workers)
    atasks = to_async(tasks)
    alogs = to_async(logs)

    def _has_url(self, tier: str) -> bool:
        """It may be in a variable that only the workers are meant to have."""
        return isinstance(self._context.settings.tiers[tier].url, str)

    def _window(self, last: Duration, step: Duration) -> tuple[int, int]:
        since = self._context.clock.micros() - span(parse_duration(last, "last"))
        return since, max(1, span(parse_duration(step, "step")) // MINUTE)


def _level(name: str) -> int:
    return logging.getLevelNamesMapping()[check_choice(name, "level", LEVELS).upper()]


def _losses(lost: list[WorkerInfo]) -> list[str]:
    if not lost:
        return []
    who = f"Worker {lost[0].name} was" if len(lost) == 1 else f"{len(lost)} workers were"
    return [f"{who} lost in the last hour, with {counted(sum(one.jobs_left for one in lost))}."]


def _describe(late: Lag) -> str:
    if late.step in DEADLINE_KEYS:
        return (
            f"Queue {late.queue} has missed its {DEADLINE_KEYS[late.step]} by {roughly(late.seconds)} in tier "
            f"{late.tier}; the oldest overdue job finished {late.oldest_at:%Y-%m-%d %H:%M} UTC."
        )
    step = {"archive": "Archiving", "move": f"Moving out of {late.tier}", "purge": f"Purging {late.tier}"}[late.step]
    oldest = f"job {late.job_id}, finished" if late.job_id else "job was archived"
    return (
        f"{step} is {roughly(late.seconds)} behind in queue {late.queue}; "
        f"the oldest overdue {oldest} {late.oldest_at:%Y-%m-%d %H:%M} UTC."
    )
