import threading

from common import start_django, ticks, wait_for

start_django("django_tasks", "django_tasks_db", TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}})

from django_tasks import task  # noqa: E402
from django_tasks_db.management.commands.db_worker import Worker  # noqa: E402
from django_tasks_db.models import DBTaskResult  # noqa: E402


@task
def pay(employee, amount):
    return {"paid": employee}


@task
def fail():
    raise ValueError("no funds")


@task
def tick(n):
    return n


def is_idle():
    return not DBTaskResult.objects.filter(finished_at=None).exists()


options = {"interval": 0.01, "batch": False, "startup_delay": False, "max_tasks": None, "worker_id": "w1"}
worker = Worker(queue_names=["*"], excluded_queue_names=[], backend_name="default", **options)
threading.Thread(target=worker.run, daemon=True).start()
pay.enqueue(7, amount="1.50"), fail.enqueue()
wait_for(is_idle)
for number in ticks():
    tick.enqueue(number)
    wait_for(is_idle)
