"""One App for each of Afterwork's entries in TASKS. Django makes a backend for every thread, and they share it."""

import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from django.apps import apps
from django.core.signals import setting_changed
from django.db import connections

from afterwork.app import App
from afterwork.contrib.django.connections import around_sync_job, close_before_fork
from afterwork.contrib.django.databases import is_in_memory, url_of
from afterwork.contrib.django.discovery import declared, discover
from afterwork.contrib.django.marks import mark_of
from afterwork.contrib.django.options import BackendOptions
from afterwork.contrib.django.running import runner_of
from afterwork.contrib.django.transactions import driver_of, holds_sqlite_lock, in_transaction, on_thread_of_transaction
from afterwork.model.errors import ConfigError, Conflict, InvalidInput
from afterwork.queue.transactions import Mark, Transactions


class Bridge:
    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.options = BackendOptions(alias)
        self._name, self._url = self.connection.settings_dict["NAME"], url_of(self.connection)
        self._app = App(self._url, settings=self.options.app_settings)
        self._app.around_job(around_sync_job)
        self._app.parts.forks.before_fork.append(close_before_fork)
        self._app.enqueuer.transactions = _DjangoTransactions(self)
        self._registered: set[str] = set()
        self._discovered = False
        self._lock = threading.Lock()

    @property
    def connection(self) -> Any:
        """Django's connection for this thread."""
        return connections[self.options.database]

    @property
    def app(self) -> App:
        """The App, with every task declared so far, on the database that Django uses now."""
        if not self._discovered and apps.ready:  # the start of Django passes over a subclass of the backend
            self._discovered = True  # first, because a module of tasks may ask for the App
            discover(self.options)
        name = self.connection.settings_dict["NAME"]  # the test runner changes it
        if name != self._name or len(self._registered) != len(declared):
            with self._lock:
                if name != self._name:
                    self._url = url_of(self.connection)
                    self._app.use_database(self._url)
                    self._name = name
                for task in declared.copy().keys() - self._registered:
                    self._register(task)
        self._app.context.db.before_write = self._refuse_own_lock  # a new URL brings a new Database
        return self._app

    @property
    def is_redirected(self) -> bool:
        """Whether a Sandbox or --database-url has pointed the App away from Django's database."""
        return self.app.settings.url != self._url

    @property
    def shares_database(self) -> bool:
        return not self.is_redirected and not is_in_memory(self.connection)

    def lend_connection(self) -> AbstractContextManager[Any]:
        """The driver's connection under Django's, or None if the jobs are not in that database."""
        if self.shares_database:
            return driver_of(self.connection)
        if not self.is_redirected:
            warnings.warn(
                f"Database {self.options.database!r} is in memory, so jobs go to a scratch file and survive a "
                "rollback; name a file in its TEST setting, or use afterwork.testing.Sandbox.",
                RuntimeWarning,
                stacklevel=1,
            )
        return nullcontext()

    def _refuse_own_lock(self) -> None:
        if holds_sqlite_lock(self.connection) and self._app.settings.url == self._url:
            raise Conflict(
                "This change commits by itself, so on SQLite it would wait for the lock that your atomic() block "
                "holds; make it after the block, or in transaction.on_commit."
            )

    def _register(self, name: str) -> None:
        options = self.options.of_task(name, getattr(declared[name], "declared_options", {})) | {
            "queue": declared[name].queue_name
        }
        try:
            self._app.task(name=name, priority=int(declared[name].priority), **options)(runner_of(name, self.alias))
        except InvalidInput as error:
            raise ConfigError(f"Task {name}: {error}") from None
        self._registered.add(name)


class _DjangoTransactions(Transactions):
    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self.run_sync = partial(on_thread_of_transaction, lambda: in_transaction(bridge.connection))

    def join(self) -> AbstractContextManager[Any]:
        bridge = self._bridge
        _ = bridge.app  # a task that was declared at import must follow Django to its test database
        return bridge.lend_connection() if in_transaction(bridge.connection) else nullcontext()

    def mark(self) -> Mark | None:
        return mark_of(self._bridge.connection)


_bridges: dict[str, Bridge] = {}


def bridge_of(alias: str) -> Bridge:
    return _bridges.get(alias) or _bridges.setdefault(alias, Bridge(alias))


def close_bridges() -> None:
    for bridge in _bridges.values():
        bridge.app.close()


def _forget_bridges(setting: str, **_: object) -> None:
    if setting == "TASKS":
        close_bridges()
        _bridges.clear()


setting_changed.connect(_forget_bridges)
