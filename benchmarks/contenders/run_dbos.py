"""DBOS on PostgreSQL: a workflow enqueues a workflow for each job, and waits for them all."""

import time

from dbos import DBOS

from workload import main, payloads


@DBOS.workflow()
def work(call):
    pass


@DBOS.workflow()
def run_all(jobs):
    for handle in [DBOS.enqueue_workflow("work", work, call) for call in payloads(jobs)]:
        handle.get_result(polling_interval_sec=0.05)


def batch(url, jobs):
    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    DBOS.register_queue("work", polling_interval_sec=0.05)
    started = time.perf_counter()
    run_all(jobs)
    rate = jobs / (time.perf_counter() - started)
    DBOS.destroy()
    return rate


main({"set_up": lambda *_: 0, "batch": batch})
