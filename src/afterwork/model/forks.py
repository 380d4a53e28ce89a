"""Fork hooks, on systems that can fork."""

import os
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    """Takes the arguments of `os.register_at_fork`, which Windows lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
