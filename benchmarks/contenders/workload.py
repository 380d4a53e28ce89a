"""What every contender is given and how it is timed. It runs in the peers' environment too."""

import asyncio
import gc
import inspect
import logging
import os
import random
import statistics
import sys
import threading
import time

from vocabulary import Writer

KINDS = ("email.send", "webhook.deliver", "invoice.create", "salary.pay", "report.build")

LATENCY_JOBS = 200

# A `real` job waits this many seconds and then calls `report`, with this many under way at once.
WAIT = 0.005
AT_ONCE = 500

_log = logging.getLogger("work")


def report(reference, cents):
    _log.info("Charged %d cents for %s", cents, reference)
    return {"reference": reference, "cents": cents, "paid": True}


def log_to_file():
    """For the peers, which do not keep a job's lines. Their own lines about each job are off."""
    logging.basicConfig(filename=os.devnull, level=logging.WARNING)
    _log.setLevel(logging.INFO)


def payloads(count, seed=0):
    """JSON objects of about 200 bytes, each with its own random numbers, reference and words."""
    write = Writer(seed)
    made = [
        {
            "kind": write.choice(KINDS),
            "customer": write.below(1_000_000),
            "email": write.email(write.name()),
            "reference": write.reference(),
            "cents": write.below(100_000),
            "note": write.words(4, 12),
        }
        for _ in range(count)
    ]
    gc.freeze()
    return made


def keyed_payloads(count, keys=1000):
    """The same, with the customers taking turns."""
    calls = payloads(count)
    for n, call in enumerate(calls):
        call["customer"] = n % keys
    return calls


def orders(count, seed=0):
    """JSON objects of 20 to 40 values and about 630 bytes: a person, an address and a list of items."""
    write = Writer(seed)
    return [_order(write) for _ in range(count)]


def _order(write):
    name = write.name()
    return {
        "reference": write.reference(),
        "customer": {
            "id": write.below(1_000_000),
            "name": name,
            "email": write.email(name),
            "phone": f"+44 7{write.below(10**9):09}",
        },
        "address": write.address(),
        "items": [
            {
                "sku": f"SKU-{write.below(200_000):06}",
                "title": write.words(2, 4),
                "quantity": 1 + write.below(5),
                "price": write.below(20_000) / 100,
            }
            for _ in range(1 + write.below(6))
        ],
        "currency": write.choice(("EUR", "GBP", "USD")),
        "gift": write.random() < 0.1,
        "note": write.words(0, 10),
        # Rare by design, for searches: one job in 10,000 has each branch, and one in 1,100 each campaign.
        "branch": f"B{write.below(10_000)}",
        "campaign": f"C{write.below(1100)}",
        "channel": write.choice(("web", "app", "phone", "shop")),
        "language": write.choice(("en", "de", "fr", "es", "nl")),
    }


class Finish:
    """Times a drain until the database shows every job finished. It asks only once the last job has run."""

    def __init__(self, jobs, all_finished):
        self._jobs, self._ran, self._last = jobs, iter(range(1, 10**9)), threading.Event()
        self._all_finished = all_finished
        gc.freeze()
        self._started = time.perf_counter()

    def job_ran(self):
        if next(self._ran) == self._jobs:
            self._last.set()

    def rate(self, counted=True):
        if counted:
            self._last.wait()
        while not self._all_finished():
            time.sleep(0.002 if counted else 0.05)
        return self._jobs / (time.perf_counter() - self._started)


class Latency:
    def __init__(self):
        self._waits, self._done = [], threading.Event()

    def job_ran(self, sent):
        self._waits.append(time.time() - sent)
        if len(self._waits) == LATENCY_JOBS:
            self._done.set()

    def median_ms(self):
        self._done.wait()
        return statistics.median(self._waits) * 1000


async def paced():
    """The moments at which a producer sends to an idle worker."""
    await asyncio.sleep(1.5)
    for _ in range(LATENCY_JOBS):
        await asyncio.sleep(random.uniform(0.005, 0.015))
        yield


async def rate_of(count, work):
    started = time.perf_counter()
    await work
    return count / (time.perf_counter() - started)


async def in_lanes(items, lanes, send):
    async def lane(share):
        for item in share:
            await send(item)

    await asyncio.gather(*(lane(items[start::lanes]) for start in range(lanes)))


def main(operations, run=asyncio.run):
    """`SCRIPT OPERATION URL JOBS` prints one number."""
    operation, url, jobs = sys.argv[1:]
    result = operations[operation](url, int(jobs))
    print(run(result) if inspect.iscoroutine(result) else result)
