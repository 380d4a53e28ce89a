"""Makes the `a...` form of a method, so that its logic is written once."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_BATCH = 200


def to_async(method: Callable[_P, _R]) -> Callable[_P, Coroutine[Any, Any, _R]]:
    @wraps(method)
    async def on_a_thread(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return await asyncio.to_thread(method, *args, **kwargs)

    return on_a_thread


async def iterate_on_a_thread(items: Iterator[_R]) -> AsyncIterator[_R]:
    while True:
        batch: list[_R] = []
        failure = None
        try:
            await asyncio.to_thread(batch.extend, islice(items, _BATCH))
        except Exception as error:
            failure = error
        for item in batch:
            yield item
        if failure:
            raise failure
        if len(batch) < _BATCH:
            return
