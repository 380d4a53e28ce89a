"""Prometheus metrics. They are read from the database, so one exporter speaks for every worker."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import accumulate

from afterwork.app import App
from afterwork.archive.retention.deadlines import DEADLINE_KEYS
from afterwork.model.durations import Duration
from afterwork.model.errors import needs_extra
from afterwork.model.job import Outcome
from afterwork.model.results import Usage
from afterwork.model.status import (
    QUEUE_STATES,
    DurationBucket,
    KeyInfo,
    OpenBatches,
    QueueInfo,
    SourceInfo,
    SystemStatus,
)
from afterwork.store.activity import BOUNDS_IN_SECONDS
from afterwork.worker.options import ROLES

with needs_extra("metrics", "The Prometheus collector"):
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString

# Each key is a series of its own, so the many that have a few jobs for a moment get none.
_MOST_KEYS, _LEAST_JOBS = 10, 10


class AfterworkCollector(Collector):
    """A series is exported at zero rather than left out, because an alert cannot fire on one that is absent."""

    def __init__(self, app: App, *, max_lag: Duration = "6h") -> None:
        self._app = app
        self._max_lag = max_lag

    def describe(self) -> list[Metric]:
        """Nothing, or registering would open the database."""
        return []

    def collect(self) -> Iterator[Metric]:
        app = self._app
        status, buckets = app.status(self._max_lag), app.monitor.durations()
        queues = {one.queue: QueueInfo(one.queue) for one in buckets} | {one.name: one for one in status.queues}
        yield from _queues(queues)
        yield from _attempts(buckets, queues)
        yield from _batches(app.batches.totals())
        yield from _keys(app.limits.list(limit=_MOST_KEYS))
        yield from _health(status)
        yield from _sources(status.sources)
        yield from _tiers({name: Usage() for name in app.settings.tiers} | app.archive.stats().by_tier)


def _gauge(name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"afterwork_{name}", help, labels=[label])
    for key, value in sorted(values.items()):
        gauge.add_metric([key], value)
    return gauge


def _queues(queues: Mapping[str, QueueInfo]) -> Iterator[Metric]:
    depth = GaugeMetricFamily("afterwork_queue_jobs", "Unfinished jobs.", labels=["queue", "state"])
    for name, queue in sorted(queues.items()):
        for state in QUEUE_STATES:
            depth.add_metric([name, state], getattr(queue, state))
    yield depth
    waits = {name: queue.oldest_wait_seconds for name, queue in queues.items()}
    yield _gauge("queue_oldest_wait_seconds", "How long the oldest due job has waited.", "queue", waits)
    yield _gauge("queue_paused", "1 if paused.", "queue", {name: queue.paused for name, queue in queues.items()})


def _attempts(buckets: list[DurationBucket], queues: Mapping[str, QueueInfo]) -> Iterator[Metric]:
    by_outcome: Counter[tuple[str, str]] = Counter()
    by_bound: Counter[tuple[str, float]] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    for bucket in buckets:
        by_outcome[bucket.queue, bucket.outcome] += bucket.attempts
        by_bound[bucket.queue, bucket.up_to_seconds] += bucket.attempts
        seconds[bucket.queue] += bucket.seconds
    outcomes = CounterMetricFamily("afterwork_attempts", "Attempts that ended.", labels=["queue", "outcome"])
    durations = HistogramMetricFamily("afterwork_attempt_duration_seconds", "How long they ran.", labels=["queue"])
    for name in sorted(queues):
        for outcome in Outcome:
            if outcome != Outcome.RUNNING:
                outcomes.add_metric([name, outcome.value], by_outcome[name, outcome.value])
        totals = accumulate(by_bound[name, bound] for bound in BOUNDS_IN_SECONDS)
        durations.add_metric(
            [name], list(zip(map(floatToGoString, BOUNDS_IN_SECONDS), totals, strict=True)), seconds[name]
        )
    yield outcomes
    yield durations


def _batches(open: OpenBatches) -> Iterator[Metric]:
    yield GaugeMetricFamily("afterwork_open_batches", "Batches that have not finished.", open.batches)
    members = {state: getattr(open, state) for state in ("completed", "failed", "unfinished")}
    yield _gauge("open_batch_jobs", "Their members.", "state", members)
    yield GaugeMetricFamily("afterwork_open_batch_oldest_seconds", "The age of the oldest.", open.oldest_seconds)


def _keys(fullest: list[KeyInfo]) -> Iterator[Metric]:
    sizes = {one.key: one.waiting + one.running for one in fullest}
    yield GaugeMetricFamily("afterwork_fullest_key_jobs", "Its unfinished jobs.", max(sizes.values(), default=0))
    gauge = GaugeMetricFamily("afterwork_key_jobs", "Unfinished jobs of the fullest keys.", labels=["key", "state"])
    for one in fullest:
        if sizes[one.key] >= _LEAST_JOBS:
            gauge.add_metric([one.key, "waiting"], one.waiting)
            gauge.add_metric([one.key, "running"], one.running)
    yield gauge


def _health(status: SystemStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("afterwork_healthy", "1 if `afterwork status` would succeed.", status.healthy)
    awaited = len(status.awaited_failures)
    yield GaugeMetricFamily("afterwork_awaited_failures", "Failed jobs and batches that others wait for.", awaited)
    roles = {role: sum(one.role == role for one in status.workers) for role in ROLES}
    yield _gauge("workers", "Live workers.", "role", roles)
    steps = ("archive", "move", "purge", *DEADLINE_KEYS)
    lags = {step: max((lag.seconds for lag in status.lag if lag.step == step), default=0) for step in steps}
    yield _gauge("retention_lag_seconds", "How overdue the most overdue job is.", "step", lags)
    held = {step: sum(one.get(step, 0) for one in status.held_past_deadline.values()) for step in DEADLINE_KEYS}
    yield _gauge("held_past_deadline_jobs", "Jobs that holds keep past their deadline.", "step", held)
    last = status.last_pass
    yield _instant("last_pass", "When a retention pass last ended", last.at if last else None)
    yield _instant("last_good_pass", "When one last ended without errors", last.last_good_at if last else None)


def _sources(sources: list[SourceInfo]) -> Iterator[Metric]:
    failed = {one.name: one.error is not None for one in sources}
    yield _gauge("source_failed", "1 if the last run on the source failed.", "source", failed)
    lags = {one.name: one.lag_seconds or 0 for one in sources}
    yield _gauge("source_lag_seconds", "The time since a run last took all that was due.", "source", lags)
    taken = CounterMetricFamily("afterwork_source_jobs", "Jobs taken from the source.", labels=["source"])
    for one in sources:
        taken.add_metric([one.name], one.taken)
    yield taken


def _instant(name: str, help: str, at: datetime | None) -> Metric:
    return GaugeMetricFamily(f"afterwork_{name}_timestamp_seconds", f"{help}; 0 if never.", at.timestamp() if at else 0)


def _tiers(tiers: Mapping[str, Usage]) -> Iterator[Metric]:
    for name, field, help in (
        ("archive_jobs", "jobs_archived", "Archived jobs."),
        ("archive_bytes", "bytes_archived", "Their size as stored."),
        ("archive_original_bytes", "original_bytes", "Their size before compression."),
    ):
        yield _gauge(name, help, "tier", {tier: getattr(usage, field) for tier, usage in tiers.items()})
