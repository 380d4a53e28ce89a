"""Formats an error as Python does. When a service is down every job fails at the same lines, so those are kept."""

import sys
import traceback
from types import TracebackType
from typing import Any

_MOST_STACKS = 256
_MOST_KINDS = 16  # of errors at one stack
# Python adds members, source lines or suggestions to these.
_WITH_MORE = (BaseExceptionGroup, SyntaxError, NameError, AttributeError, ImportError)


class _Formatted(traceback.StackSummary):
    def __init__(self, frames: TracebackType | None) -> None:
        super().__init__(traceback.extract_tb(frames))
        self._lines = ["".join(super().format())]
        self.beginnings: dict[type, str] = {}  # all that stands before an error's text, by its class

    def format(self, **_: Any) -> list[str]:
        return self._lines


_stacks: dict[tuple[object, ...], _Formatted] = {}


def format_error(error: BaseException, frames: TracebackType | None) -> str:
    if not _stands_alone(error) or not (text := _text(error)):
        return _format_whole(error, frames)
    # Only the text differs from one such error to the next.
    beginnings = _stack(frames).beginnings
    if (beginning := beginnings.get(type(error))) is None:
        whole = _format_whole(error, frames)
        if whole.endswith(f": {text}\n") and len(beginnings) < _MOST_KINDS:
            beginnings[type(error)] = whole[: -len(text) - 1]
        return whole
    return f"{beginning}{text}\n"


def _stands_alone(error: BaseException) -> bool:
    """Whether Python would show nothing but its stack, its class and its text."""
    is_chained = error.__cause__ is not None or (error.__context__ is not None and not error.__suppress_context__)
    return not (is_chained or isinstance(error, _WITH_MORE) or hasattr(error, "__notes__"))


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _format_whole(error: BaseException, frames: TracebackType | None) -> str:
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
    places, frame = [vars(sys).get("tracebacklimit")], frames
    while frame:
        code = frame.tb_frame.f_code  # equal code may be in two files
        places += code, code.co_filename, frame.tb_lasti, frame.tb_lineno
        frame = frame.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _Formatted(frames)
    return stack
