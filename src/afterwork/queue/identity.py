"""Names a task's function, and tells whether two functions are one."""

import inspect
import sys
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from afterwork.model.errors import InvalidInput

_DEEPEST_WRAPPING = 10


def module_name(script: Path) -> tuple[Path, str]:
    """The folder that a file is imported from, and the name that it then has."""
    folder, name = script.absolute().parent, script.stem
    while (folder / "__init__.py").exists():
        folder, name = folder.parent, f"{folder.name}.{name}"
    return folder, name


def default_name(function: Callable[..., Any]) -> str:
    if not hasattr(function, "__name__"):
        raise InvalidInput(f"A {type(function).__name__} has no name of its own; give the task name=.")
    module = function.__module__
    if module == "__main__":
        # A worker imports the script under its file's name, and must arrive at the same task name.
        main = sys.modules[module]
        module = main.__spec__.name if main.__spec__ else module_name(Path(getattr(main, "__file__", module)))[1]
    return f"{module}.{function.__name__}"


def is_same(one: Any, other: Any, depth: int = _DEEPEST_WRAPPING) -> bool:
    """True also for a function that was defined again, as when a script is imported by the worker that it starts.

    A decorator without `functools.wraps` gives all its functions one name, so what they enclose is compared too.
    """
    if one is other or not depth:
        return True
    if isinstance(one, partial) and isinstance(other, partial):
        return is_same(one.func, other.func, depth - 1) and (one.args, one.keywords) == (other.args, other.keywords)
    if inspect.ismethod(one) and inspect.ismethod(other):
        return is_same(one.__func__, other.__func__, depth - 1) and is_same(one.__self__, other.__self__, depth - 1)
    if not (inspect.isfunction(one) and inspect.isfunction(other)):
        # Objects of a class that was itself defined again cannot be compared.
        return bool(one == other) if type(one) is type(other) else type(one).__name__ == type(other).__name__
    if _place(one) != _place(other):
        return False
    pairs = list(zip(_enclosed(one), _enclosed(other), strict=False))
    if wrapped := [pair for pair in pairs if all(map(inspect.isfunction, pair))]:
        pairs = wrapped  # the rest is the decorator's own state
    elif one.__code__ is not other.__code__:
        return True
    return all(is_same(*pair, depth - 1) for pair in pairs)


def _place(function: Any) -> tuple[object, ...]:
    return (
        default_name(function),
        function.__qualname__,
        function.__name__ == "<lambda>" and function.__code__.co_firstlineno,
    )


def _enclosed(function: Any) -> list[Any]:
    # An empty cell equals another, and has no contents to ask for.
    return [None if cell == types.CellType() else cell.cell_contents for cell in function.__closure__ or ()]
