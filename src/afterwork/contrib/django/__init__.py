"""A backend for Django's Tasks API. This package is also the entry for INSTALLED_APPS."""

from typing import Any

import django
from django.apps import apps as _installed

from afterwork.app import App
from afterwork.contrib.django.backend import AfterworkBackend
from afterwork.contrib.django.bridge import bridge_of
from afterwork.contrib.django.options import choose_alias
from afterwork.contrib.django.task import AfterworkTask

__all__ = ["AfterworkBackend", "AfterworkTask", "get_app"]


def get_app(alias: str | None = None) -> App:
    """The App behind an entry of TASKS, by default the first that uses Afterwork. Sets Django up if need be."""
    if not _installed.loading:
        django.setup()
    return bridge_of(choose_alias(alias)).app


def __getattr__(name: str) -> Any:
    """Serves `--app afterwork.contrib.django:app`, and `...:app:ALIAS`."""
    attribute, _, alias = name.partition(":")
    if attribute != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return get_app(alias or None)
