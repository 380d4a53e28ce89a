"""Works out when a cron expression next fires."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from afterwork.model.errors import InvalidInput
from afterwork.model.instants import SECOND, to_datetime, to_micros
from afterwork.model.text import check_name
from afterwork.schedules.cron_spellings import plain_fields

_LONGEST_SHIFT = timedelta(hours=2)


class Cron:
    """A schedule with fixed hours fires once a day across a clock change; any other follows real time."""

    def __init__(self, expression: str, timezone: str = "UTC") -> None:
        fields = plain_fields(str(expression))
        self._expression = check_name(" ".join(fields), "cron")
        try:
            self._zone = ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise InvalidInput(f"Unknown time zone {timezone!r:.60}; use a name like 'Europe/Amsterdam'.") from None
        try:
            hours = CronSim(self._expression, datetime(2000, 1, 1)).hours
            self._fixed_hours = not fields[-4].startswith("*") and len(hours) < 24
            self.next_after(0)
        except (CronSimError, StopIteration) as error:
            raise InvalidInput(
                f"The cron expression {expression!r} is not valid ({str(error).lower() or 'it never fires'}); "
                "give 5 fields, 6 with seconds first, or a name like '@daily'."
            ) from None

    def next_after(self, instant: int) -> int:
        after = to_datetime(instant // SECOND * SECOND)
        # Near a clock change a wall time can be read with either offset, so ticks are tried under each.
        offsets = {self._offset(after + shift) for shift in (-_LONGEST_SHIFT, timedelta(), _LONGEST_SHIFT)}
        return to_micros(min(next(self._ticks(after, offset)) for offset in offsets))

    def _ticks(self, after: datetime, offset: timedelta) -> Iterator[datetime]:
        # In naive local time, because cronsim's own handling of clock changes is wrong for six fields.
        for wall in CronSim(self._expression, (after + offset).replace(tzinfo=None)):
            # For a wall time that a change skips, the first reading lies just as far past the change.
            first, second = (wall.replace(tzinfo=self._zone, fold=fold).astimezone(UTC) for fold in (0, 1))
            if first > after:
                yield first
            elif second > after and not self._fixed_hours:
                yield second

    def _offset(self, moment: datetime) -> timedelta:
        return moment.astimezone(self._zone).utcoffset() or timedelta()
