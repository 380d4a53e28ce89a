import traceback
from collections import deque

import pytest

from afterwork.context import oplog
from afterwork.worker import writer
from afterwork.worker.tracebacks import format_error


def plain(n):
    return {}[n] if n % 2 else 1 / (n - n)


def chained(n):
    try:
        plain(n)
    except Exception as error:
        error.add_note(f"note {n}")
        if n == 2:
            raise ValueError(n)  # noqa: B904
        raise ValueError(n) from (error if n else None)


def grouped(n):
    raise ExceptionGroup("several", [caught(chained, n), caught(plain, n + 1), OSError("never raised")])


def circular(n):
    first, second = caught(plain, n), caught(plain, n + 1)
    first.__cause__, second.__cause__ = second, first
    raise first


def deep(n):
    deep(n - 1) if n > -10 else compile("1 +", "text", "exec")


def in_equal_code(n):
    exec(compile("1 / 0", f"file{n}", "exec"))


class Mute(Exception):
    def __str__(self):
        raise RuntimeError


def at_one_line(n):
    noted = OSError("noted")
    noted.add_note("a note")
    errors = [OSError(f"a: {n}\nb"), KeyError(n), OSError(), OSError(f"{n}"), noted, Mute(), NameError("x", name="nn")]
    return [caught(throw, error) for error in errors]


def throw(error):
    raise error


def caught(function, n):
    try:
        function(n)
    except Exception as error:
        return error


@pytest.mark.parametrize("function", [plain, chained, grouped, circular, deep, in_equal_code])
def test_a_traceback_reads_as_pythons_own_however_often_it_comes(function):
    for n in [0, 1, 2, 3] * 2:
        error = caught(function, n)
        assert format_error(error, error.__traceback__) == "".join(traceback.format_exception(error))


def test_errors_from_one_line_each_keep_their_own_class_text_and_notes():
    for error in [*at_one_line(1), *at_one_line(2)]:
        assert format_error(error, error.__traceback__) == "".join(traceback.format_exception(error))


def test_every_failure_is_logged_however_fast_they_come(sqlite_app, monkeypatch):
    monkeypatch.setattr(oplog, "_MAX_UNWRITTEN", 100)
    monkeypatch.setattr(sqlite_app.context.log, "_unwritten", deque(maxlen=100))
    monkeypatch.setattr(writer, "BATCH", 0)
    monkeypatch.setattr(writer, "largest_claim", lambda _: 50)
    sqlite_app.task(max_attempts=1)(lambda: 1 / 0).enqueue_many([{}] * 400)
    sqlite_app.run_worker(drain=True)
    assert len(sqlite_app.monitor.logs(level="error", limit=1000)) == 400
