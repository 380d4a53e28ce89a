import asyncio
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel

from afterwork import Conflict, InvalidArguments, InvalidInput, JobNotFound, PayloadTooLarge
from support import AT_ONCE, count


@dataclass
class Line:
    sku: str
    price: Decimal


class Customer(BaseModel):
    name: str
    since: datetime


def test_a_job_is_stored_as_it_was_returned(app):
    @app.task(queue="emails", max_attempts=5)
    def send(to: str, subject: str = "Hi"):
        return to

    job = send.using(priority=10, tags=["user:7"]).enqueue("ada@example.com")
    assert app.jobs.get(job.id) == app.jobs.get(str(job.id).upper()) == job
    assert (job.id.version, job.task, job.queue, job.status) == (7, "test_enqueue.send", "emails", "pending")
    assert (job.payload, job.priority, job.max_attempts, job.tags) == ({"to": "ada@example.com"}, 10, 5, ["user:7"])
    assert send("plain call") == "plain call"
    assert count(app, "jobs") == 1


def test_arguments_arrive_as_annotated(sqlite_app):
    seen = []

    @sqlite_app.task
    def bill(lines: list[Line], at: datetime, ref: UUID, who: Customer, file: Path, /, *rest: int, **extra: Decimal):
        seen.append((lines, at, ref, who, file, rest, extra))

    now = datetime.now(UTC)
    arguments = ([Line("a", Decimal("1.10"))], now, uuid4(), Customer(name="Ada", since=now), Path("/a"))
    bill.enqueue(*arguments, 1, 2, tip=Decimal("0.50"))
    sqlite_app.run_worker(drain=True)
    assert seen == [(*arguments, (1, 2), {"tip": Decimal("0.50")})]


def test_large_integers_and_odd_text_are_exact_everywhere(app):
    @app.task(queue="Ünï 'q\"", name="it's %(a)s :b \\")
    def echo(value):
        return value

    value = [3889108265204450030, 2**70, "nul\0 \n 😀 \\ ' %s", 0.1]
    job = echo.enqueue(value)
    app.run_worker(drain=True, queues=[job.queue])
    assert app.jobs.get(job.id).result == value
    app.archive.run(policy=AT_ONCE)
    assert app.jobs.get(job.id).payload == {"value": value}
    assert app.jobs.count(where={"value": 3889108265204450030}, task=job.task) == 1
    assert app.jobs.count(where={"value": 3889108265204450031}) == 0


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "missing required field `n`"),
        ({"n": "7"}, "Expected `int`, got `str`"),
        ({"n": 1, "typo": 2}, "unknown field `typo`"),
        ({"n": 1, "ratio": math.nan}, "NaN"),
        ({"n": 1, "extra": {"deep": [math.inf]}}, "NaN"),
        ({"n": 1, "extra": object()}, "object objects are not JSON"),
        ({"n": 1, "extra": "\ud800"}, "lone surrogate"),
        ({"n": 1, "extra": {1: 2}}, "would arrive changed"),
        ({"n": 1, "extra": b"bytes"}, "would arrive changed"),
        ({"n": 1, "extra": nested(101)}, "deeper than 100"),
        ({"n": 1, "extra": nested(100_000)}, "deeper than 100"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(sqlite_app, arguments, cause):
    @sqlite_app.task
    def work(n: int, ratio: float | None = None, extra=None): ...

    with pytest.raises(InvalidArguments, match=cause):
        work.enqueue(**arguments)
    assert count(sqlite_app, "jobs") == 0


def test_one_bad_item_writes_none_of_a_bulk(app):
    @app.task
    def work(n: int): ...

    with pytest.raises(InvalidArguments, match="Item 20000"):
        work.enqueue_many({"n": n if n < 20_000 else "x"} for n in range(20_001))
    assert count(app, "jobs") == 0
    assert work.enqueue_many([]) == []
    assert len(set(work.enqueue_many({"n": n} for n in range(3000)))) == count(app, "jobs") == 3000


def test_the_payload_limit_is_exact_and_settable(make_app, url):
    app = make_app(url)

    @app.task
    def echo(s: str):
        return s

    room = (1 << 20) - len('{"s":""}')
    job = echo.enqueue("x" * room)
    with pytest.raises(PayloadTooLarge, match="1,048,577 bytes"):
        echo.enqueue("x" * (room + 1))
    app.run_worker(drain=True)
    app.archive.run(policy=AT_ONCE)
    assert app.jobs.get(job.id).result == "x" * room
    with pytest.raises(PayloadTooLarge):
        make_app(url, max_payload_size=20).task(echo.function).enqueue("x" * 13)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delay": 30}, "number with a unit"),
        ({"delay": "-1s"}, "negative"),
        ({"priority": 1001}, "priority"),
        ({"queue": ""}, "queue name"),
        ({"queue": "q" * 101}, "queue name"),
        ({"queue": "@schedules"}, "reserved"),
        ({"tags": [str(n) for n in range(33)]}, "32 tags"),
        ({"tags": ["t" * 201]}, "A tag"),
        ({"max_attempts": 1001}, "max_attempts"),
        ({"unique_key": "k" * 1001}, "unique_key"),
        ({"dealy": "5m"}, "did you mean 'delay'"),
    ],
)
def test_bad_options_are_refused_by_name(sqlite_app, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        sqlite_app.task(lambda: None).using(**options)


def test_options_at_their_limits_are_stored(app):
    task = app.task(name="n" * 200, max_attempts=1000)(lambda: None)
    options = {"queue": "é" * 100, "tags": [f"{n:0200}" for n in range(32)], "unique_key": "k" * 1000}
    jobs = [task.using(priority=-1000, **options).enqueue(), task.using(priority=1000, delay="1000y").enqueue()]
    assert [app.jobs.get(job.id) for job in jobs] == jobs


def test_concurrent_enqueues_each_get_their_own_job(app):
    @app.task
    def work(n: int): ...

    async def many():
        return await asyncio.gather(*(work.aenqueue(n) for n in range(300)), work.aenqueue_many([{"n": 300}]))

    *jobs, last = asyncio.run(many())
    with ThreadPoolExecutor(8) as threads:
        jobs += [app.jobs.get(last[0]), *threads.map(work.enqueue, range(301, 400))]
    assert [app.jobs.get(job.id).payload["n"] for job in jobs] == list(range(400))


def test_a_unique_key_is_held_by_one_unfinished_job(app):
    @app.task
    def work(n: int): ...

    unique = work.using(unique_key="k")
    with ThreadPoolExecutor(8) as threads:
        assert len({job.id for job in threads.map(unique.enqueue, range(40))}) == 1
    first = unique.enqueue(99)
    assert work.using(unique_key="K").enqueue(1).id != first.id
    app.run_worker(drain=True)
    app.archive.run(policy=AT_ONCE)
    assert unique.enqueue(2).id != first.id
    with pytest.raises(Conflict, match="unique key"):
        app.archive.restore(first.id)
    assert app.jobs.get(first.id).archived


def test_templates_give_each_job_its_own_tags_and_key(app):
    @app.task(tags=["employee:{employee}", "month:{month}"], unique_key="pay:{employee}:{month}")
    def pay(employee: int, month: str = "2025-01"): ...

    ids = pay.enqueue_many([{"employee": 1}, {"employee": 2}, {"employee": 1}])
    assert ids[0] == ids[2] != ids[1]
    assert app.jobs.get(ids[1]).tags == ["employee:2", "month:2025-01"]
    with pytest.raises(InvalidInput, match="would add one job"):
        pay.using(unique_key="same").enqueue_many([{"employee": 3}])


def test_cancel(app):
    task = app.task(lambda: None)
    waiting, done = task.using(run_after=timedelta(hours=1)).enqueue(), task.enqueue()
    app.run_worker(drain=True)
    assert app.jobs.cancel(waiting.id).status == app.jobs.cancel(waiting.id).status == "cancelled"
    with pytest.raises(Conflict, match="already completed"):
        app.jobs.cancel(done.id)
    with pytest.raises(JobNotFound):
        app.jobs.cancel(uuid4())
    task.using(queue="other").enqueue_many([{}] * 1500)
    assert app.jobs.cancel_matching(queue="other", dry_run=True).cancelled == count(app, "jobs") == 1500
    assert app.jobs.cancel_matching(queue="other").cancelled == app.jobs.count(queue="other", status="cancelled")


def test_two_functions_cannot_share_a_name(sqlite_app):
    sqlite_app.task(name="same")(math.floor)
    with pytest.raises(InvalidInput, match="Two functions"):
        sqlite_app.task(name="same")(math.ceil)


def test_mypy_checks_the_arguments():
    Path("typed.py").write_text(
        "from afterwork import App\napp = App('sqlite:///x.db')\n@app.task(queue='q')\ndef f(n: int) -> None: ...\n"
        "f.enqueue(n=1)\nf.using(delay='5m').enqueue(n='one')\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    source = str(Path(__file__).parents[2] / "src")
    output = subprocess.run([*mypy, "typed.py"], capture_output=True, text=True, env={"MYPYPATH": source}).stdout
    assert [line.split(":")[1] for line in output.splitlines() if ": error" in line] == ["6"]
