import logging
import os
import time


def test_each_job_among_short_ones_runs_once_and_keeps_its_own_outcome(sqlite_app):
    def work(n, how, filler=""):
        with open("runs", "a") as runs:
            runs.write(f"{n}\n")
        if how == "logs":
            logging.warning("line %d", n)
        if how == "exits":
            os._exit(3)
        time.sleep({"slow": 0.05, "hangs": 60}.get(how, 0))
        return [n / (how != "fails"), "x" * 200_000 * (how == "returns much")]

    async def on_loop(n, how, filler=""):
        return work(n, how)

    timed = sqlite_app.task(work, name="timed", timeout="50s", max_attempts=1)
    tasks = {
        "hangs": sqlite_app.task(work, name="brief", timeout="0.3s", max_attempts=1),
        "thread": sqlite_app.task(work, name="thread"),
        "async": sqlite_app.task(on_loop),
    }
    odd = ["logs", "exits", "slow", "hangs", "fails", "returns much", "is large", "thread", "async"]
    hows = [how for kind in odd * 2 for how in (*["short"] * 15, kind)]
    jobs = [tasks.get(how, timed).enqueue(n, how, "y" * 300_000 * (how == "is large")) for n, how in enumerate(hows)]
    sqlite_app.run_worker(drain=True, concurrency=4)

    with open("runs") as runs:
        ran = sorted(map(int, runs))
    assert len(set(ran)) == len(ran)
    for n, how in enumerate(hows):
        job = sqlite_app.jobs.get(jobs[n].id)
        [attempt] = job.attempts
        assert job.status == {"exits": "dead", "fails": "dead", "hangs": "timed_out"}.get(how, "completed")
        assert job.status != "completed" or job.result[0] == n
        assert [line.message for line in attempt.logs] == [f"line {n}"] * (how == "logs")


def test_a_worker_that_is_late_to_read_loses_no_line_and_no_outcome(sqlite_app, monkeypatch):
    class Slow(logging.Handler):
        def handle(self, entry):
            if entry.getMessage() == "first":
                time.sleep(2)

    def work(seconds):
        for line in "first", "second", "third":
            logging.getLogger("slow").warning(line)
        time.sleep(seconds)

    monkeypatch.setattr(logging.getLogger("slow"), "handlers", [Slow()])
    task = sqlite_app.task(work, timeout="2s", max_attempts=1)
    jobs = {"completed": task.enqueue(0), "timed_out": task.enqueue(60)}
    sqlite_app.run_worker(drain=True)
    for status, job in jobs.items():
        [attempt] = sqlite_app.jobs.get(job.id).attempts
        assert (attempt.outcome, [line.message for line in attempt.logs]) == (status, ["first", "second", "third"])
