"""Hooks Afterwork into Django's start and into `migrate`."""

from typing import Any

from django.apps import AppConfig
from django.core.exceptions import ImproperlyConfigured
from django.db.models.signals import post_migrate

from afterwork.contrib.django.bridge import bridge_of, close_bridges
from afterwork.contrib.django.discovery import discover
from afterwork.contrib.django.options import BackendOptions, aliases
from afterwork.model.errors import InvalidInput


class AfterworkConfig(AppConfig):  # type: ignore[misc]
    name = "afterwork.contrib.django"
    label = "afterwork"

    def ready(self) -> None:
        post_migrate.connect(_migrate, sender=self)
        for alias in aliases(may_import=False):  # Django imports a backend only when it is used
            try:
                options = BackendOptions(alias)
            except InvalidInput as error:
                raise ImproperlyConfigured(f"TASKS[{alias!r}]: {error}") from None
            discover(options)


def _migrate(using: str, **_: object) -> None:
    """Only the database that Django migrates: a test run must not touch the real archive tiers."""
    for bridge in map(bridge_of, aliases()):
        if bridge.options.database == using:
            with bridge.app as app:
                app.context.db.migrate("queue")
            _close_before_drop(bridge.connection.creation)


def _close_before_drop(creation: Any) -> None:
    """PostgreSQL will not drop a test database that has connections, and Django sends no signal beforehand."""

    def destroy_test_db(*args: Any, **kwargs: Any) -> None:
        close_bridges()
        type(creation).destroy_test_db(creation, *args, **kwargs)

    creation.destroy_test_db = destroy_test_db
