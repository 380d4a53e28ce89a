"""Test your tasks on a scratch SQLite file, with no worker process and a clock that you move."""

from afterwork.testing.sandbox import Sandbox

__all__ = ["Sandbox"]
