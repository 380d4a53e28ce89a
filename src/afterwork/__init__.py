"""Afterwork: a job queue on SQLite, PostgreSQL or MySQL that keeps every job's history."""

from importlib import import_module
from typing import TYPE_CHECKING

# The names of public.py are loaded when the first is used, so that `afterwork --help` need not wait for them.
if TYPE_CHECKING:
    from afterwork.public import *  # noqa: F403
else:

    def __getattr__(name):
        public = import_module("afterwork.public")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module 'afterwork' has no attribute {name!r}")
        return globals().setdefault(name, getattr(public, name))

    def __dir__():
        return {*globals(), *__getattr__("__all__")}
