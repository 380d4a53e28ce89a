"""Spreads the conversion of a large input over the machine's cores.

A fork would inherit the caller's locks, and `multiprocessing` would run the caller's script again. So each helper is a
fresh interpreter. Whatever one fails to do is done here, so no result and no error depends on them.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Generic, Self, TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_MOST = 4  # with more, reading and storing are the limit
_PIPE_BYTES = 1 << 20  # a thread waits for the interpreter's lock after each read
# The caller's path comes last, since it may begin with a folder that has its own queue.py.
_PROGRAM = f"import pickle, sys; sys.path += pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"
_FLAGS = ["-P", *["-E"] * sys.flags.ignore_environment, *["-s"] * sys.flags.no_user_site]
_ANSWER = b"afterwork answers\n"  # what comes before was printed by something else, such as a sitecustomize
_CGROUP = Path("/sys/fs/cgroup")
# So that a process which has outlived an upgrade gets no answer from the new release.
_INSTALLED_AT = Path(__file__).stat().st_mtime_ns if Path(__file__).exists() else 0


def available(fewest_cores: int = 2) -> int:
    """How many are worth starting."""
    # In uWSGI or a frozen program, the executable is that program.
    if not Path(sys.executable or "").name.lower().startswith("python") or getattr(sys, "frozen", False):
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, _quota())
    return min(cores, _MOST) if cores >= fewest_cores else 0


def _quota() -> int:
    """In whole cores. A container sees all those of its host."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return quota // period
    return sys.maxsize


class Helpers(Generic[_In, _Out]):
    """`convert` must be picklable, and have no effect but its result."""

    def __init__(self, convert: Callable[[_In], _Out], count: int) -> None:
        self._convert, self._count = convert, count
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()  # None for one that has failed

    def __enter__(self) -> Self:
        for _ in range(self._count):
            self._idle.put(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            with suppress(OSError):
                process.__exit__(None, None, None)
            process.wait()

    def __call__(self, item: _In) -> _Out:
        """From any thread."""
        process = self._idle.get() if self._count else None
        try:
            if process and process.stdout:
                _send(process.stdin, item)
                next(line for line in process.stdout if line.endswith(_ANSWER))
                answer: list[_Out] = pickle.load(process.stdout)
                if answer:
                    return answer[0]
        except Exception:
            process = None
        finally:
            if self._count:
                self._idle.put(process)
        return self._convert(item)

    def map(self, items: Iterable[_In]) -> Iterator[_Out]:
        """Results and errors come in the order of the items, of which it reads only a few ahead."""
        if not self._count:
            yield from map(self._convert, items)
            return
        under_way: deque[Future[_Out]] = deque()
        threads = ThreadPoolExecutor(self._count, "afterwork-convert")
        try:
            for future in _submitted(threads, self, items):
                under_way.append(future)
                if len(under_way) > 3 * self._count:
                    yield under_way.popleft().result()
            while under_way:
                yield under_way.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)

    def _start(self) -> subprocess.Popen[bytes] | None:
        with suppress(Exception):
            pipe, command = subprocess.PIPE, [sys.executable, *_FLAGS, "-c", _PROGRAM]
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, pipesize=_PIPE_BYTES
            )
            self._processes.append(process)
            _send(process.stdin, sys.path)
            _send(process.stdin, (_INSTALLED_AT, self._convert))
            return process
        return None


def serve() -> None:
    """A helper's life. It ends with its input, and so with its parent."""
    installed_at, convert = pickle.load(sys.stdin.buffer)
    while installed_at == _INSTALLED_AT:
        item, answer = pickle.load(sys.stdin.buffer), []
        with suppress(Exception):
            answer = [convert(item)]
        sys.stdout.buffer.write(_ANSWER)
        _send(sys.stdout.buffer, answer)


def _send(pipe: IO[bytes] | None, value: object) -> None:
    assert pipe
    pipe.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _submitted(
    threads: ThreadPoolExecutor, convert: Callable[[_In], _Out], items: Iterable[_In]
) -> Iterator[Future[_Out]]:
    try:
        for item in items:
            yield threads.submit(convert, item)
    except Exception as error:  # in reading, which waits its turn
        failed: Future[_Out] = Future()
        failed.set_exception(error)
        yield failed
