"""Jobs that wait, for each other, for their keys or for a worker, and what shows them."""

from afterwork import Fail, Limit
from benchmarks.wide.steps import drain, search


async def nothing(n: int): ...


def numbers(count):
    return ({"n": n} for n in range(count))


def watch(site, app, beside):
    """These count the unfinished jobs, in an index."""
    site.read(f"status, {beside}", app.status, awaited=app.monitor.astatus, command="status", http="GET /api/status")
    site.read(f"metrics, {beside}", http="GET /metrics")
    site.read(f"overview page, {beside}", http="GET /")


def batches(site, jobs):
    """Batches, dependencies and approval."""
    app = site.open()
    step = app.task(name="step")(nothing)

    @app.task(name="pay")
    async def pay(n: int):
        if n == jobs - 1:
            raise Fail("There is no such account")

    def fill(name="payroll", count=jobs):
        with app.batch(name) as block:
            pay.using(batch=block).enqueue_many(numbers(count))

    async def afill():
        async with app.batch("payroll") as block:
            await pay.using(batch=block).aenqueue_many(numbers(jobs))

    site.change("fill a batch", fill, each=True, awaited=afill)
    [batch] = app.batches.list()
    after = step.using(after=batch.id)
    site.change(
        "enqueue after a batch",
        lambda: after.enqueue_many(numbers(jobs)),
        each=True,
        awaited=lambda: after.aenqueue_many(numbers(jobs)),
    )
    gated = step.using(after=batch.id, needs_approval=True)
    site.change(
        "enqueue one for approval",
        lambda: gated.enqueue(0),
        awaited=lambda: gated.aenqueue(0),
        command=f"""jobs enqueue step '{{"n": 0}}' --after {batch.id} --needs-approval""",
        http=("POST /api/jobs", {"task": "step", "payload": {"n": 0}, "after": str(batch.id), "needs_approval": True}),
    )
    [last] = app.jobs.list(limit=1, newest_first=True)
    drain(site, app, "drain a batch, whose last fails")
    watch(site, app, "all wait for it")
    site.change(
        "approve",
        lambda: app.jobs.approve(last.id),
        awaited=lambda: app.jobs.aapprove(last.id),
        command=f"jobs approve {last.id}",
        http=f"POST /api/jobs/{last.id}/approve",
    )
    site.read(
        "a batch's failures",
        lambda: app.batches.failures(batch),
        each=True,
        awaited=lambda: app.batches.afailures(batch),
        command=f"batches show {batch.id}",
        http=f"GET /api/batches/{batch.id}",
    )
    site.read("a batch's page", each=True, http=f"GET /batches/{batch.id}")
    site.read("a waiting job's page", http=f"GET /jobs/{last.id}")
    site.read("a batch's dependents", lambda: app.jobs.dependents(batch.id))
    search(site, app, "find by batch, past its dependents", each=True, batch=batch.id)
    search(site, app, "find by dependency", each=True, depends_on=batch.id)
    site.change(
        "cancel what waits",
        lambda: app.jobs.cancel_matching(depends_on=batch.id),
        each=True,
        command=f"jobs cancel --depends-on {batch.id} --confirm",
        http=("POST /api/jobs/cancel", {"filter": {"depends_on": str(batch.id)}, "dry_run": False}),
    )

    def fan_in():
        ids = step.enqueue_many(numbers(jobs))
        for start in range(0, jobs, 1000):
            step.using(after=ids[start : start + 1000]).enqueue(start)

    def chain():
        job = step.enqueue(0)
        for n in range(jobs // 100):
            job = step.using(after=job).enqueue(n)

    site.change("enqueue one after each 1,000", fan_in, each=True)
    site.change("enqueue a chain of a hundredth", chain, each=True)
    site.change("fill a batch of 1 for each 100", lambda: [fill("small", 1) for _ in range(jobs // 100)], each=True)
    drain(site, app, "drain those")
    site.read(
        "list batches", app.batches.list, awaited=app.batches.alist, command="batches list", http="GET /api/batches"
    )
    fill()
    [batch] = app.batches.list(limit=1)
    site.change(
        "cancel a batch",
        lambda: app.batches.cancel(batch),
        each=True,
        awaited=lambda: app.batches.acancel(batch),
        command=f"batches cancel {batch.id}",
        http=f"POST /api/batches/{batch.id}/cancel",
    )
    assert not app.queues.list()


def keys(site, jobs):
    """Limits for each key, unique keys and debounce."""
    app = site.open()
    tasks = {
        "one key": app.task(name="one", limit=Limit("all", concurrency=100))(nothing),
        "a key each": app.task(name="each", limit=Limit("key:{n}", rate="5/s"))(nothing),
        "unique keys": app.task(name="unique", unique_key="unique:{n}")(nothing),
        "debounce, a tenth": app.task(name="debounced", unique_key="debounced:{n}", debounce="1h")(nothing),
    }

    def enqueue(step, task):
        calls = [*numbers(jobs // 10 if task.options.debounce else jobs)]
        site.change(step, lambda: task.enqueue_many(calls), each=True, awaited=lambda: task.aenqueue_many(calls))

    for name, task in tasks.items():
        enqueue(f"enqueue, {name}", task)
        if task.options.unique_key:
            enqueue(f"enqueue again, {name}", task)
        site.change(
            f"enqueue one more, {name}",
            lambda: task.enqueue(1),  # noqa: B023
            awaited=lambda: task.aenqueue(1),  # noqa: B023
            command=f"""jobs enqueue {task.name} '{{"n": 1}}'""",
            http=("POST /api/jobs", {"task": task.name, "payload": {"n": 1}}),
        )
        if task.options.limit:
            forms = {"awaited": app.limits.alist, "command": "limits list", "http": "GET /api/limits"}
            site.read(f"list limits, {name}", app.limits.list, **forms)
            watch(site, app, name)
            search(site, app, f"list jobs, {name}", status="pending")
            drain(site, app, f"drain, {name}")
    [job] = app.jobs.list(limit=1, newest_first=True)
    site.change(
        "run now",
        lambda: app.jobs.run_now(job.id),
        awaited=lambda: app.jobs.arun_now(job.id),
        command=f"jobs run-now {job.id}",
        http=f"POST /api/jobs/{job.id}/run-now",
    )
    site.change(
        "limit another queue",
        lambda: app.queues.limit("other", rate="5/s"),
        command="queues limit other --rate 5/s",
        http=("PUT /api/queues/other/limits", {"rate": "5/s"}),
    )


def trouble(site, jobs):
    """Failures, stuck jobs and plans."""
    app = site.open()

    @app.task(name="call", max_attempts=2, backoff="1h")
    async def call(n: int):
        raise (Fail if n % 2 else OSError)(f"Host {n % 7} gave up on order {n + 10_000}")

    call.enqueue_many(numbers(jobs))
    drain(site, app, "drain, all fail")
    site.read(
        "group by error",
        lambda: app.jobs.group("error"),
        each=True,
        awaited=lambda: app.jobs.agroup("error"),
        command="jobs list --group-by error",
        http="GET /api/jobs/groups",
    )
    site.read("failures page", each=True, http="GET /failures")
    search(site, app, "find by error", each=True, error_contains="order 10099")
    site.read("tasks", app.monitor.tasks, awaited=app.monitor.atasks, command="tasks", http="GET /api/tasks")
    site.read("workers", app.monitor.workers, awaited=app.monitor.aworkers, command="workers", http="GET /api/workers")
    site.read("logs", app.monitor.logs, awaited=app.monitor.alogs, command="logs", http="GET /api/logs")
    plan(site, app, "retry", "jobs retry --status failed", "POST /api/jobs/retry", status="failed")
    app.clock.advance("1d")
    watch(site, app, "all are stuck")
    plan(site, app, "cancel", "jobs cancel --task call", "POST /api/jobs/cancel", task="call")
    plan(site, app, "erase", "erase --task call", "POST /api/jobs/erase", task="call")
    assert not app.jobs.count()
    site.read("list plans", app.plans.list, awaited=app.plans.alist, command="plans list", http="GET /api/operations")


def plan(site, app, kind, command, request, **wanted):
    site.change(
        f"preview: {kind}",
        lambda: app.plans.preview(kind, **wanted),
        each=True,
        awaited=lambda: app.plans.apreview(kind, **wanted),
        command=f"{command} --plan",
        http=(request, {"filter": wanted, "dry_run": True}),
    )
    [made] = app.plans.list(limit=1)
    site.change(
        f"confirm: {kind}",
        lambda: app.plans.confirm(made.id),
        each=True,
        awaited=lambda: app.plans.aconfirm(made.id),
        command=f"plans confirm {made.id}",
        http=f"POST /api/operations/{made.id}/confirm",
    )
