"""The one loop that runs every background duty of a worker."""

import logging
import threading
from collections.abc import Callable

from afterwork.context.oplog import OperationalLog, logger
from afterwork.model.errors import AfterworkError, DatabaseError

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0


class Service:
    """Calls `run_once` on a thread, again after the seconds that it returns, or sooner when woken."""

    def __init__(self, name: str, run_once: Callable[[], float], log: OperationalLog) -> None:
        self._name = name
        self._run_once = run_once
        self._log = log
        self._woken = threading.Event()
        self._pause = 0.0  # after the last error, until it works again
        self.stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop, name=f"afterwork-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self.stopping.set()
        self._woken.set()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def note_working(self) -> None:
        """For a `run_once` that returns only when it is stopped."""
        if self._pause:
            self._pause = 0.0
            self._log.note(logging.INFO, "worker", f"The {self._name} works again.")

    def _loop(self) -> None:
        while True:
            self._woken.clear()
            if self.stopping.is_set():
                return
            try:
                delay = self._run_once()
            except Exception as error:
                if not self._pause:  # an outage is reported once
                    self._report(error)
                self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
                self.stopping.wait(self._pause)
                continue
            self.note_working()
            self._woken.wait(min(delay, threading.TIMEOUT_MAX))

    def _report(self, error: Exception) -> None:
        if isinstance(error, AfterworkError):
            message = f"The {self._name} keeps trying. {error}"
            self._log.note(logging.ERROR, "database" if isinstance(error, DatabaseError) else "worker", message)
        else:
            logger.exception("Unexpected error in the %s", self._name)
            self._log.note(logging.CRITICAL, "worker", f"The {self._name} hit a {type(error).__name__}.")
