"""The one process that children are forked from. It is made before the worker starts a thread or a job.

A fork inherits every lock as it is, and none of the threads that would release them. This process has no other thread,
so its children inherit no held lock. It also kills them with all that they started, and reaps what they leave behind.
"""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from afterwork.worker.signals import STOP_SIGNALS

Serve = Callable[[int], object]  # a child's whole life, given its end of a socket

_PARENT_CHECK = 0.25
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class ForkServer:
    """Workers of one App that run side by side share it, so that the second does not fork the first one's jobs."""

    def __init__(self, serve: Serve, prepare: Callable[[], object]) -> None:
        self._serve, self._prepare = serve, prepare
        self._lock = threading.Lock()
        self._users = self._pid = 0
        self.before_fork: list[Callable[[], object]] = []
        self.tasks: frozenset[str] = frozenset()  # those that it can run: it has a copy of the memory of that time
        self.is_broken = False

    @contextmanager
    def running(self, tasks: frozenset[str]) -> Iterator[None]:
        with self._lock:
            if tasks and not self._pid:
                self._start()
                self.tasks, self.is_broken = tasks, False
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._pid and not self._users:
                    self._stop()

    def spawn(self) -> tuple[socket.socket, socket.socket]:
        """A socket to a new child, and its control: a byte sent there kills it, and its exit code comes back."""
        (channel, childs), (control, servers) = socket.socketpair(), socket.socketpair()
        with self._lock, childs, servers:
            try:
                socket.send_fds(self._requests, [b"+"], [childs.fileno(), servers.fileno()])
            except OSError:
                self.is_broken = True
        return channel, control

    def _start(self) -> None:
        import psutil  # noqa: F401  # not at start-up, for its cost, nor as late as a kill

        for step in self.before_fork:
            step()
        flush_output()
        self._requests, theirs = socket.socketpair()
        parent = os.getpid()
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the host's own threads
            self._pid = os.fork()
            if not self._pid:
                self._become_server(theirs, parent)

    def _become_server(self, requests: socket.socket, parent: int) -> NoReturn:
        try:
            gc.freeze()  # collecting the parent's connections would close them for the parent too
            self._requests.close()
            os.setsid()
            signal.set_wakeup_fd(-1)
            for number in STOP_SIGNALS:
                signal.signal(number, lambda *_: None)  # the worker decides; SIG_IGN would outlast an exec
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            _reopen_output()
            self._prepare()
            _Server(requests, self._serve).run(parent)
        finally:
            os._exit(0)

    def _stop(self) -> None:
        with suppress(OSError):
            self._requests.shutdown(socket.SHUT_RDWR)
        self._requests.close()
        with suppress(ChildProcessError):  # the host program reaps children itself
            os.waitpid(self._pid, 0)
        self._pid, self.tasks = 0, frozenset()


class _Server:
    def __init__(self, requests: socket.socket, serve: Serve) -> None:
        self._requests, self._serve = requests, serve
        self._controls: dict[int, int] = {}  # by the child's pid
        self._events = select.poll()
        self._wakeup = socket.socketpair()

    def run(self, parent: int) -> None:
        for end in self._wakeup:
            end.setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._events.register(self._requests, select.POLLIN)
        self._events.register(self._wakeup[0], select.POLLIN)
        while os.getppid() == parent:
            ready = {descriptor for descriptor, _ in self._events.poll(_PARENT_CHECK * 1000)}
            with suppress(BlockingIOError):
                self._wakeup[0].recv(4096)
            for pid in [pid for pid, control in self._controls.items() if control in ready]:
                self._end(pid)
            self._reap()
            if self._requests.fileno() in ready:
                request, descriptors, _, _ = socket.recv_fds(self._requests, 1, 2)
                if not request:
                    break
                self._fork(descriptors)
        for pid in list(self._controls):  # or their jobs would go on beside their own retries
            self._end(pid)

    def _fork(self, descriptors: list[int]) -> None:
        try:
            channel, control = descriptors
            pid = os.fork()
        except (OSError, ValueError):  # out of processes or descriptors; the worker sees its sockets close
            for descriptor in descriptors:
                os.close(descriptor)
            return
        if not pid:
            self._become_child(channel, control)
        os.close(channel)
        self._controls[pid] = control
        self._events.register(control, select.POLLIN)

    def _become_child(self, channel: int, control: int) -> NoReturn:
        try:
            os.setsid()
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.set_inheritable(channel, False)
            for descriptor in (
                control,
                *self._controls.values(),
                *(end.detach() for end in (self._requests, *self._wakeup)),
            ):
                os.close(descriptor)
            self._serve(channel)
            os._exit(0)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._controls:
                    self._end(*ended)

    def _end(self, pid: int, status: int | None = None) -> None:
        """Tells the worker only once nothing of the job is left, so that a retry cannot meet it."""
        _kill_family(pid)
        status = os.waitpid(pid, 0)[1] if status is None else status
        control = self._controls.pop(pid)
        self._events.unregister(control)
        with suppress(OSError):
            os.write(control, b"%d" % os.waitstatus_to_exitcode(status))
        os.close(control)


def _kill_family(leader: int) -> None:
    """Its session and all that descends from that. They are stopped first, so that none can start another unseen."""
    import psutil

    family: dict[int, psutil.Process] = {}
    while True:
        found = {}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):
                related = leader in (process.pid, os.getsid(process.pid)) or process.ppid() in family
                if related and process.pid not in family:
                    process.suspend()
                    found[process.pid] = process
        if not found:
            break
        family |= found
    for process in family.values():
        with suppress(psutil.Error):
            process.kill()
    with suppress(OSError):  # where orphans go to init, and so are out of sight
        os.killpg(leader, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105  # a child comes here after every job
            stream.flush()
        except (OSError, ValueError, AttributeError):
            pass


def _reopen_output() -> None:
    """A thread of the host program may have been in the middle of a print. By line, so that a kill loses none."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if (old := getattr(sys, name)) is getattr(sys, f"__{name}__") and old:
            setattr(sys, name, open(descriptor, "w", 1, old.encoding, old.errors, closefd=False))  # noqa: SIM115
