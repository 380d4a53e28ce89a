"""The tasks that test_processes.py runs in real worker processes. Each run leaves a line in the file `runs`."""

import asyncio
import os
import signal
import time

from afterwork import App, Limit, current_job

app = App()


def note(name):
    with open("runs", "a") as runs:
        runs.write(f"{name} {os.getpid()}\n")


@app.task
def sleep(name: str, seconds: float = 0):
    note(name)
    time.sleep(seconds if current_job().attempt == 1 else 0)
    return current_job().attempt


@app.task(timeout="60s")
def sleep_in_child(name: str, seconds: float):
    sleep(name, seconds)
    note(f"{name}-end")


@app.task
async def block_loop(name: str, seconds: float):
    note(name)
    time.sleep(seconds)
    await asyncio.sleep(0)


@app.task(limit=Limit("tenant", concurrency=2))
def hold_slot(name: str):
    sleep(name, 100)


@app.task(max_attempts=2)
def kill_worker():
    note("killer")
    os.kill(os.getpid(), signal.SIGKILL)
