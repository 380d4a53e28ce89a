"""Formats an error as Python does. When a service is down every job fails at the same lines, so those are kept."""

import sys
import traceback
from types import TracebackType
from typing import Any

_MOST_STACKS = 256


class _Formatted(traceback.StackSummary):
    def __init__(self, frames: TracebackType | None) -> None:
        super().__init__(traceback.extract_tb(frames))
        self._lines = ["".join(super().format())]

    def format(self, **_: Any) -> list[str]:
        return self._lines


_stacks: dict[tuple[object, ...], _Formatted] = {}


def format_error(error: BaseException, frames: TracebackType | None) -> str:
    whole = traceback.TracebackException(type(error), error, frames, limit=0, compact=True)
    parts: list[tuple[Any, Any, TracebackType | None]] = [(whole, error, frames)]
    while parts:
        part, error, frames = parts.pop()
        part.stack = _stack(frames)
        linked = [(part.__cause__, error.__cause__), (part.__context__, error.__context__)]
        if isinstance(error, BaseExceptionGroup):
            linked += zip(part.exceptions or (), error.exceptions, strict=False)
        parts += [(shown, other, other.__traceback__) for shown, other in linked if shown and other is not None]
    return "".join(whole.format())


def _stack(frames: TracebackType | None) -> _Formatted:
    places, frame = [getattr(sys, "tracebacklimit", None)], frames
    while frame:
        code = frame.tb_frame.f_code  # equal code may be in two files
        places += code, code.co_filename, frame.tb_lasti, frame.tb_lineno
        frame = frame.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _Formatted(frames)
    return stack
