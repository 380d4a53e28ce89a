"""What a producer enqueues. Each kind returns the id and the key of every job that it was promised."""

import os
import random
import time
from contextlib import contextmanager
from functools import partial
from itertools import count, cycle, repeat

from sqlalchemy import text

from support import other_session
from tasks import ANY_KEY, DEBOUNCED, LIMITED, ORDERED, TENANT, new_key, open_ledger, payload_for

_LONGEST_CATCH_UP = 2  # seconds
_numbers = count()


class Producer:
    def __init__(self, plan, app):
        self._plan, self._app, self._calls = plan, app, open_ledger(plan, "calls")
        self._chance, self._bulk_at = random.Random(plan.seed + os.getpid()), time.monotonic()
        self._connection, self._mark = None, "0"

    def plain_rounds(self):
        return repeat(
            [self.in_bulk, self.by_itself, self.under_a_limit, self.under_a_unique_key, self.in_a_transaction]
        )

    def tied_rounds(self):
        """Two in five are enqueued in the caller's transaction."""
        kinds = [self.a_batch, self.in_order, self.debounced, self.a_chain, self.for_tenants]
        for kind in cycle(self._chance.sample(kinds, len(kinds))):
            yield [partial(kind, self._chance.random() < 0.4)]

    def in_bulk(self):
        """It keeps to the plan's rate, so that a busy machine does not make the run longer."""
        since, self._bulk_at = self._bulk_at, time.monotonic()
        size = int(self._plan.rate * min(self._bulk_at - since, _LONGEST_CATCH_UP))
        payloads = [self._payload() for _ in range(max(1, size))]
        return self._many(self._chance.choice(["async", "async", "sync"]), payloads)

    def by_itself(self):
        seconds = self._plan.lease if self._plan.without_fence else self._any_length()  # so that a freeze meets one
        return [self._one(self._any_task(), self._payload(seconds))]

    def under_a_limit(self):
        return [self._one(self._any_task(), self._payload(self._mostly_short(), LIMITED), queue=LIMITED)]

    def under_a_unique_key(self):
        name = self._any_task()
        lane = f"{name}-{self._chance.randrange(2)}"
        return [(self._one(name, self._payload(self._any_length(), lane), unique_key=lane)[0], ANY_KEY)]

    def in_a_transaction(self):
        with self._transaction(True) as promised:
            promised.append(self._one(self._any_task(), self._payload()))
        return promised

    def a_batch(self, callers):
        """Some members add members, and one may fail. Its follow-ups come with it, or just as it ends."""
        group, fails, size = self._key(), self._chance.random() < 0.3, self._chance.randint(1, 6)

        def follow(when):
            ends = "cancelled" if when == "failed" and not fails else "completed"
            return self._one("async", self._payload(after=[group], ends=ends), after=batch, when=when)

        with self._transaction(callers) as promised, self._app.batch(group, connection=self._connection) as batch:
            for n in range(size):
                ends, adds = "failed" if fails and not n else "completed", self._chance.choice([0, 0, 0, 1, 2])
                member = self._payload(self._chance.choice([0, 0.1]), group=group, size=size, ends=ends, adds=adds)
                if self._chance.random() < 0.2:
                    member["lane"] = f"{TENANT}0"
                name = TENANT + "sync" if member["lane"] != "-" else self._chance.choice(["async", "sync"])
                promised.append(self._one(name, member, batch=batch))
            promised += [follow("finished" if fails else "completed"), follow("failed")]
        yield from promised
        if promised:
            with self._transaction(self._chance.random() < 0.5) as promised:
                promised.append(follow("finished"))
            yield from promised

    def a_chain(self, callers):
        """Each step waits for one or two earlier ones, which may be pending, running or archived by then."""
        steps = {}
        for _ in range(3):
            after, group = dict(list(steps.items())[-self._chance.randint(1, 2) :]), self._key()
            with self._transaction(callers) as promised:
                payload = self._payload(self._chance.choice([0, 0.02]), group=group, after=list(after))
                promised.append(self._one("async", payload, **{"after": [*after.values()]} if after else {}))
            if promised:
                steps[group] = promised[0][0]
            yield from promised

    def for_tenants(self, callers):
        with self._transaction(callers) as promised:
            lanes = [f"{TENANT}{self._chance.randrange(2)}" for _ in range(8)]
            payloads = [self._payload(self._mostly_short() + 0.04, lane) for lane in lanes]
            promised += self._many(TENANT + "async", payloads[:5]) + self._many(TENANT + "sync", payloads[5:])
        return promised

    def in_order(self, callers):
        lane, began = f"{ORDERED}{self._chance.randrange(2)}", time.monotonic()
        with self._transaction(callers) as promised:
            payloads = [self._payload(self._mostly_short(), lane) for _ in range(5)]
            promised += self._many(ORDERED + "async", payloads[:3])
            promised += [self._one(ORDERED + "sync", payload) for payload in payloads[3:]]
        return self._noted(promised, lane, began)

    def debounced(self, callers):
        for _ in range(2):
            lane, began = f"{DEBOUNCED}{self._chance.randrange(2)}", time.monotonic()
            with self._transaction(callers, replaceable=True) as promised:
                promised.append(self._one(DEBOUNCED, self._payload(0.3, lane)))
            yield from [(job_id, ANY_KEY) for job_id, _ in self._noted(promised, lane, began)]

    @contextmanager
    def _transaction(self, callers, replaceable=False):
        """Gives a list for the jobs, and empties it on a rollback. Each job whose key has a t gets an order."""
        promised, commits = [], self._chance.random() < 0.7
        if not callers:
            yield promised
            return
        with other_session(self._app) as self._connection:
            self._mark = "0" if replaceable and commits else "t"
            try:
                yield promised
                for key in [key for _, key in promised if key[0] == "t"]:
                    self._connection.execute(text("INSERT INTO orders VALUES (:key)"), {"key": key})
                time.sleep(self._chance.choice([0, 0.02]))
                self._connection.commit() if commits else promised.clear()
            finally:
                self._connection, self._mark = None, "0"

    def _noted(self, promised, lane, began):
        lines = [f"{job_id} {key} {lane} {began} {time.monotonic()}\n" for job_id, key in promised]
        os.write(self._calls, "".join(lines).encode())
        return promised

    def _one(self, name, payload, **options):
        return self._task(name, **options).enqueue(**payload).id, payload["key"]

    def _many(self, name, payloads):
        return list(zip(self._task(name).enqueue_many(payloads), [one["key"] for one in payloads], strict=True))

    def _task(self, name, **options):
        return self._app.tasks[name].using(**options, **{"connection": self._connection} if self._connection else {})

    def _payload(self, seconds=0, lane="-", **ties):
        return payload_for(self._mark + self._key()[1:], seconds, lane, **ties)

    def _key(self):
        return new_key(next(_numbers))

    def _any_task(self):
        return self._chance.choice(["async", "sync", "timed"])

    def _any_length(self):
        return self._plan.lease * 1.5 if self._chance.random() < 0.2 else self._chance.choice([0, 0.1])

    def _mostly_short(self):
        return self._any_length() if self._chance.random() < 0.1 else 0.02
