"""`app.limits`: the keys that have unfinished jobs."""

import builtins

from afterwork.context import Context
from afterwork.model.async_wrappers import to_async
from afterwork.model.status import KeyInfo
from afterwork.model.text import check_int
from afterwork.store import key_sizes


class Limits:
    def __init__(self, context: Context) -> None:
        self._context = context

    def list(self, *, limit: int = 20) -> builtins.list[KeyInfo]:
        """The keys with the most unfinished jobs, the fullest first."""
        most = check_int(limit, "limit", 0, 1000)
        return self._context.db.snapshot(lambda tx: key_sizes.fullest(tx, most))

    alist = to_async(list)
