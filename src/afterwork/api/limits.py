"""`app.limits`: the keys that have unfinished jobs."""

import builtins

from afterwork.context import Context
from afterwork.model.async_wrappers import to_async
from afterwork.model.results import KeyInfo
from afterwork.model.text import check_int
from afterwork.store import limit_keys, lookup
from afterwork.store.transaction import Tx


class Limits:
    def __init__(self, context: Context) -> None:
        self._context = context

    def list(self, *, limit: int = 20) -> builtins.list[KeyInfo]:
        """The keys with the most unfinished jobs, the fullest first."""
        most = check_int(limit, "limit", 0, 1000)

        def read(tx: Tx) -> builtins.list[KeyInfo]:
            fullest, running = limit_keys.fullest(tx, most), limit_keys.running(tx)
            # From a job, because a key has no row until a worker has seen it.
            names = {record.id: record.limit_key for record, _ in lookup.rows_by_id(tx, [row[2] for row in fullest])}
            busy = {key_id: len(ids) for key_id, ids in running.items()}
            return [KeyInfo(str(names[one]), jobs - busy.get(key, 0), busy.get(key, 0)) for key, jobs, one in fullest]

        return self._context.db.snapshot(read)

    alist = to_async(list)
