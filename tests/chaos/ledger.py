"""Compares what the database says with what the processes wrote down."""

import math
import time
from collections import defaultdict

import duckdb
from sqlalchemy import text

import ties
from afterwork import App
from support import other_session
from tasks import ANY_KEY, LIMIT, LIMITED, TENANT, entries, fails_once, payload_for

_DIED_OR_CUT_OFF = {"kill", "freeze", "partition"}
# These keep even a healthy worker from writing: a silent neighbour may hold a lock.
_STALLS = {"lock_table", "crash", "fail_over", "cut_connections", "freeze", "partition"}
_RECOVERY = 3  # seconds: the longest that a worker waits before it tries its database again


def check(plan, app, harms):
    """Returns the figures of the run, and every broken promise."""
    acknowledged, runs, lanes = dict(entries(plan, "acks")), defaultdict(list), defaultdict(dict)
    acknowledged |= {job_id: ANY_KEY for job_id, _ in entries(plan, "additions")}
    started, ended, seen = {}, {}, {}
    epoch = time.time() - time.monotonic()
    for job_id, attempt, pid, lane, event, at in entries(plan, "runs"):
        if event == "start":
            runs[job_id].append((int(attempt), pid))
            started[job_id] = min(float(at), started.get(job_id, math.inf))
        else:
            ended[job_id, int(attempt), pid] = float(at)
        if lane != "-":
            lanes[lane].setdefault((job_id, attempt, pid), []).append(float(at) + epoch)
    figures = {"acknowledged": len(acknowledged), "stored": 0, "ran again": 0}
    broken, keys = [], set()
    for job in app.jobs.find():
        key, ran = job.payload["key"], runs.pop(str(job.id), [])
        if key in keys or acknowledged.pop(str(job.id), key) not in (key, ANY_KEY):
            broken.append(f"{job.id} is stored twice, or under another id")
        keys.add(key)
        if "ties" in job.payload or job.payload["lane"] != "-":
            last = job.attempts and (str(job.id), job.attempts[-1].number, _pid(job.attempts[-1]))
            times = started.get(str(job.id), math.inf), ended.get(last or None, math.inf)
            seen[str(job.id)] = ties.Seen(job.payload, *times)
        figures["stored"] += 1
        figures["ran again"] += len(ran) > 1 + fails_once(key)
        broken += [f"{job.id} ({job.task}) {what}" for what in _faults_of(job, ran, plan, harms)]
    broken += [f"{job_id} was acknowledged or ran, but is lost" for job_id in (*acknowledged, *runs)]
    broken += [f"an enqueue was refused: {' '.join(words)}" for words in entries(plan, "refusals")]
    with other_session(app) as connection:
        orders = set(connection.scalars(text("SELECT * FROM orders")))
    broken += [f"{key} has an order or a job, not both" for key in orders ^ {key for key in keys if key[0] == "t"}]
    broken += [line for lane, spans in lanes.items() for line in _overlaps(lane, spans, harms)]
    if (copies := _copies(plan, app)) != figures["stored"]:
        broken.append(f"the tiers hold {copies} copies of {figures['stored']} jobs")
    tied, broken_ties = ties.check(plan, app, seen, harms)
    return figures | tied, broken + broken_ties + app.archive.verify().problems


def _faults_of(job, ran, plan, harms):
    key, ends = job.payload["key"], job.payload.get("ties", {}).get("ends", "completed")
    whole = ends, payload_for(key)["text"], key if ends == "completed" else None
    if (job.status, job.payload["text"], job.result) != whole:
        yield f"is {job.status}, not whole and {ends}"
        return
    if ends == "cancelled":
        yield from ["ran, though nothing had failed"] if ran else []
        return
    times = job.created_at, job.attempts[-1].started_at, job.finished_at
    if not all(plan.began <= at.timestamp() <= time.time() for at in times):
        yield "has a time from a wrong clock"
    recorded = [(attempt.number, _pid(attempt)) for attempt in job.attempts]
    if recorded[-1] not in ran:
        yield "is recorded as completed by an attempt that never ran"
    if len(set(ran)) != len(ran) or not set(ran) <= set(recorded):
        yield "ran more often than its attempts show"
    for attempt in job.attempts[:-1]:
        planned = fails_once(key) and attempt.number == 1
        if (attempt.number, _pid(attempt)) in ran and not planned and not _had_cause(job, attempt, harms):
            near = sorted({harm.kind for harm in _near(attempt, harms)})
            how = f"{attempt.outcome} in lane {job.payload['lane']}, near {near}: {attempt.error}"
            yield f"ran again without cause, after attempt {attempt.number} was {how}"


def _had_cause(job, attempt, harms):
    during = _near(attempt, harms)
    own = {harm.kind for harm in during if harm.actor and _pid(attempt) in harm.actor.pids}
    if attempt.outcome == "interrupted":
        return "deploy" in own
    # A job that must run alone is stopped when its lease cannot be renewed, and a worker that leaves cannot wait.
    cannot_wait = job.payload["lane"] != "-" or "deploy" in own
    stalled = any(harm.kind in _STALLS for harm in during)
    return attempt.outcome == "lost" and bool(own & _DIED_OR_CUT_OFF or (cannot_wait and stalled))


def _overlaps(lane, spans, harms):
    """A run that was killed wrote no end, and a frozen worker cannot stop its jobs."""
    events = []
    for (job_id, _, pid), times in spans.items():
        frozen = any(harm.kind == "freeze" and pid in harm.actor.pids for harm in _during(harms, times[0], times[-1]))
        if len(times) == 2 and not frozen:
            events += [(times[0], 1, job_id), (times[1], -1, job_id)]
    at_once = 0
    for _, change, job_id in sorted(events):
        at_once += change
        if change > 0 and at_once > (LIMIT if lane.startswith((LIMITED, TENANT)) else 1):
            yield f"{job_id} was one of {at_once} at once under {lane}"


def _near(attempt, harms):
    return _during(harms, attempt.started_at.timestamp() - _RECOVERY, attempt.finished_at.timestamp())


def _during(harms, began, ended):
    return [harm for harm in harms if harm.began <= ended and harm.ended >= began]


def _pid(attempt):
    return attempt.worker.split(":")[-2]


def _copies(plan, app):
    """Counted in each place by itself, because a search shows two copies of a job as one."""
    in_files = duckdb.sql(f"SELECT count(*) FROM '{plan.folder}/cold/**/*.parquet'").fetchall()[0][0]
    with App(plan.warm_url) as warm:
        in_warm = warm.archive.stats().jobs_archived
    local = app.archive.stats().by_tier.get("local")
    return in_files + in_warm + (local.jobs_archived if local else 0) + app.jobs.count(archived=False)
