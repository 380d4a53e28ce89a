"""The job whose code is running, for the layers below the worker."""

from contextvars import ContextVar
from typing import Any

current: ContextVar[Any] = ContextVar("afterwork_job")  # a RunningJob
