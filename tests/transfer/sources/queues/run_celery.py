import queue
import sys
from decimal import Decimal

from celery import Celery, chord, group
from celery.contrib.testing.worker import start_worker
from celery.signals import task_postrun
from common import URL, start_django, ticks, wait_for

DJANGO = sys.argv[2] == "django-celery-results"
if DJANGO:
    start_django("django_celery_results")
backend = "db+" + URL.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
app = Celery(broker="memory://", backend="django-db" if DJANGO else backend)
app.conf.update(result_extended=True, broker_transport_options={"polling_interval": 0.01}, worker_prefetch_multiplier=0)
app.conf.update(database_engine_options={"connect_args": {"timeout": 60}} if URL.startswith("sqlite") else {})


@app.task(name="pay")
def pay(employee, amount=None):
    return {"paid": employee}


@app.task(name="fail")
def fail():
    raise ValueError("no funds")


@app.task(name="member")
def member(n):
    return n


@app.task(name="tick")
def tick(n):
    return n


# A row may be gone before anyone could read its state there.
ticked = queue.Queue()
task_postrun.connect(lambda task, state, **_: task.name == "tick" and ticked.put(state), weak=False)

with start_worker(app, perform_ping_check=False, loglevel="critical"):
    saved = group(member.s(n) for n in (1, 2)).delay()
    saved.save()
    results = [pay.delay(7, amount=Decimal("1.50")), fail.delay(), *saved.results]
    if DJANGO:  # its second member goes to a queue that nobody reads, so it stays open
        waiting = chord([member.s(3), member.s(4).set(queue="idle")], member.s()).delay()
        results.append(waiting.parent.results[0])
    wait_for(lambda: all(one.ready() for one in results))
    for number in ticks():
        tick.delay(number)
        assert ticked.get(timeout=60) == "SUCCESS"
    assert app.GroupResult.restore(saved.id).get(timeout=10) == [1, 2]
