"""Quartz cron expressions: ``second minute hour day-of-month month day-of-week [year]``."""

import re
from calendar import monthrange
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import product
from typing import NamedTuple

from airflow_redcap_etl.core.errors import EtlError

_FIX = "Write second, minute, hour, day of month, month and weekday, as in '0 30 6 ? * *'."
_PART = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)?(?:/(?P<step>[0-9]{1,4}))?")
_SATURDAY, _SUNDAY = 7, 1


class _Field(NamedTuple):
    title: str
    low: int
    high: int
    names: str = ""

    def refuse(self, text: str) -> EtlError:
        cause = f"'{text}' is not a valid {self.title} ({self.low} to {self.high})."
        return EtlError(cause, _FIX)

    def number(self, text: str) -> int:
        if text in (names := self.names.split()):
            return self.low + names.index(text)
        if not re.fullmatch("[0-9]{1,4}", text) or not self.low <= int(text) <= self.high:
            raise self.refuse(text)
        return int(text)

    def values(self, text: str) -> list[int]:
        return sorted({value for part in text.split(",") for value in self._range(part)})

    def _range(self, text: str) -> list[int]:
        part = _PART.fullmatch(text)
        if not text or not part or not 0 < (step := int(part["step"] or 1)) <= self.high:
            raise self.refuse(text)
        first = self.number(part["first"]) if part["first"] else self.low
        last = first if part["first"] and not part["step"] else self.high
        if part["last"]:
            last = self.number(part["last"])
        if first > last and self is _YEAR:
            raise self.refuse(text)
        span = self.high - self.low + 1  # a range such as 22-2 wraps around
        offsets = range(0, (last - first) % span + 1, step)
        return [(first - self.low + offset) % span + self.low for offset in offsets]


_CLOCK = (_Field("hour", 0, 23), _Field("minute", 0, 59), _Field("second", 0, 59))
_DAY = _Field("day of the month", 1, 31)
_MONTH = _Field("month", 1, 12, "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC")
_WEEKDAY = _Field("day of the week", 1, 7, "SUN MON TUE WED THU FRI SAT")
_YEAR = _Field("year", 1970, 2199)


def _weekday(day: date) -> int:
    return day.isoweekday() % 7 + 1


def _length(day: date) -> int:
    return monthrange(day.year, day.month)[1]


def _nearest_working_day(day: date) -> date:
    """Return the nearest working day within the same month."""
    if _weekday(day) == _SATURDAY:
        return day + timedelta(2 if day.day == 1 else -1)
    if _weekday(day) == _SUNDAY:
        return day + timedelta(-2 if day.day == _length(day) else 1)
    return day


def _days_of_month(text: str) -> Callable[[date], bool]:
    special = re.fullmatch(r"L(?:-(?P<back>[12]?[0-9]|30))?W?|(?P<day>[0-9]+)W", text)
    if not special:
        numbers = _DAY.values(text)
        return lambda day: day.day in numbers
    fixed = special["day"] and _DAY.number(special["day"])

    def matches(day: date) -> bool:
        number = int(fixed or _length(day) - int(special["back"] or 0))
        if not 1 <= number <= _length(day):
            return False
        named = day.replace(day=number)
        return day == (_nearest_working_day(named) if text.endswith("W") else named)

    return matches


def _days_of_week(text: str) -> Callable[[date], bool]:
    if special := re.fullmatch(r"(?P<day>\w+)(?:L|#(?P<week>[1-5]))", text):
        number = _WEEKDAY.number(special["day"])
        if week := special["week"]:
            return lambda day: _weekday(day) == number and (day.day + 6) // 7 == int(week)
        return lambda day: _weekday(day) == number and day.day + 7 > _length(day)
    numbers = [_SATURDAY] if text == "L" else _WEEKDAY.values(text)
    return lambda day: _weekday(day) in numbers


class Quartz:
    """A parsed expression. A time that the clocks skip fires after the change, and none twice."""

    def __init__(self, expression: str) -> None:
        fields = expression.upper().split()
        if len(fields) not in (6, 7):
            raise EtlError(f"A Quartz cron has 6 or 7 fields, not {len(fields)}.", _FIX)
        second, minute, hour, day, month, weekday, year, *_ = *fields, "*"
        if (day == "?") == (weekday == "?"):
            raise EtlError("Exactly one of the two day fields must be '?'.", _FIX)
        self._clock = list(map(_Field.values, _CLOCK, (hour, minute, second)))
        self._is_due = _days_of_month(day) if weekday == "?" else _days_of_week(weekday)
        self._months = _MONTH.values(month)
        self._years = _YEAR.values(year)

    def after(self, moment: datetime, zone: tzinfo) -> datetime | None:
        """Return the first tick later than the moment, in UTC."""
        today = moment.astimezone(zone).date()
        for day in self._days(today, forward=True):
            if later := [tick for tick in self._ticks(day, zone) if tick > moment]:
                return min(later)
        return None

    def at_or_before(self, moment: datetime, zone: tzinfo) -> datetime | None:
        today = moment.astimezone(zone).date()
        for day in self._days(today, forward=False):
            if earlier := [tick for tick in self._ticks(day, zone) if tick <= moment]:
                return max(earlier)
        return None

    def _days(self, start: date, forward: bool) -> Iterator[date]:
        way = 1 if forward else -1
        for year, month in product(self._years[::way], self._months[::way]):
            if way * (year - start.year) >= 0:
                for number in range(1, monthrange(year, month)[1] + 1)[::way]:
                    day = date(year, month, number)
                    if way * (day - start).days >= 0 and self._is_due(day):
                        yield day

    def _ticks(self, day: date, zone: tzinfo) -> Iterator[datetime]:
        for hour, minute, second in product(*self._clock):
            yield datetime.combine(day, time(hour, minute, second), zone).astimezone(UTC)
