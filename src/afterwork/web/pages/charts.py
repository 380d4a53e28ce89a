"""Attempts over time, shaped for the templates' SVG."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from afterwork.app import App
from afterwork.model.instants import span, to_datetime
from afterwork.model.job import FAILURES, Outcome
from afterwork.model.status import ActivityPoint
from afterwork.model.text import check_choice

# Each range's step, and how many of them it has.
RANGES = {"1h": (timedelta(minutes=1), 60), "24h": (timedelta(minutes=30), 48), "7d": (timedelta(hours=3), 56)}

# Of a chart's height of 100. One failure among thousands still gets a mark.
_LEAST_MARK = 1.5


@dataclass(slots=True)
class Bar:
    at: datetime
    completed: int = 0
    failed: int = 0


@dataclass
class Chart:
    bars: list[Bar]
    step: timedelta

    @cached_property
    def completed(self) -> int:
        return sum(bar.completed for bar in self.bars)

    @cached_property
    def failed(self) -> int:
        return sum(bar.failed for bar in self.bars)

    @property
    def failure_rate(self) -> float:
        return self.failed / (self.completed + self.failed or 1)

    @cached_property
    def top(self) -> int:
        """A round number at or above the tallest bar, whose half is whole too."""
        tallest = max(2, *(bar.completed + bar.failed for bar in self.bars))
        power: int = 10 ** (len(str(tallest)) - 1)
        rounds = (power * tenths // 10 for tenths in (10, 12, 16, 20, 30, 40, 60, 80, 100))
        return next(top for top in rounds if top >= tallest and top % 2 == 0)

    def paths(self) -> tuple[str, str]:
        """The completed attempts and, below them, the failed ones: one upright stroke for each bar."""
        completed, failed, scale = [], [], 100 / self.top
        for n, bar in enumerate(self.bars):
            base = 100 - max(bar.failed * scale, _LEAST_MARK) if bar.failed else 100
            failed += [f"M{n}.5 100V{base:.3g}"] if bar.failed else []
            completed += [f"M{n}.5 {base:.3g}v-{bar.completed * scale:.3g}"] if bar.completed else []
        return "".join(completed), "".join(failed)


class Charts:
    """The charts of all queues over one range, from one query."""

    def __init__(self, app: App, last: str) -> None:
        self._step, steps = RANGES[check_choice(last, "range", RANGES)]
        self._points = defaultdict(list, app.monitor.activity_by_queue(self._step * steps, self._step))
        latest = to_datetime(app.clock.micros() // span(self._step) * span(self._step))
        self._starts = [latest - self._step * ago for ago in reversed(range(steps))]

    def of(self, queue: str | None = None) -> Chart:
        return self._chart(self._points[queue] if queue else (one for many in self._points.values() for one in many))

    def _chart(self, points: Iterable[ActivityPoint]) -> Chart:
        bars = {at: Bar(at) for at in self._starts}
        for point in points:
            if bar := bars.get(point.at):
                bar.completed += point.attempts * (point.outcome == Outcome.COMPLETED)
                bar.failed += point.attempts * (point.outcome in FAILURES)
        return Chart([*bars.values()], self._step)
