"""Reads a cron expression, in the dialects of crontab and Hangfire, and lists the wall-clock times that it names."""

import re
from calendar import monthrange
from collections.abc import Callable, Iterator
from datetime import date, datetime, time
from functools import lru_cache
from typing import NamedTuple

_DayRule = Callable[[date], bool]

_MACROS = {
    "@every_second": "* * * * * *",
    "@every_minute": "* * * * *",
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LONGEST_GAP = 40  # years: February 29 takes that long to return to one weekday
_SATURDAY, _SUNDAY = 6, 7


class BadExpression(ValueError):
    """Its text names the part that is wrong."""


class _Field(NamedTuple):
    title: str
    low: int
    high: int
    names: str = ""

    def values(self, part: str) -> list[int]:
        """What a value, a range or `*` names, each with or without a step. A range may wrap, as `22-2` does."""
        if re.search(r"^r\b|~", part):
            raise self.refusal(part, "is random, so it would differ between processes")
        if not (found := re.fullmatch(r"(?:[*?]|(\w+)(?:-(\w+))?)(?:/(\d{1,9}))?", part, re.ASCII)):
            raise self.refusal(part, "is not a value, a range or a step")
        start, end, step = found.groups()
        if step and not int(step):
            raise self.refusal(part, "has a step of zero")
        first = self.value(start) if start else self.low
        last = self.value(end) if end else first if start and not step else self.high
        if last < first:
            last += 7 if self is _WEEKDAY else self.high - self.low + 1
        named = range(first, last + 1, int(step or 1))
        if self is _WEEKDAY:  # Sunday is both 0 and 7
            return [each % 7 for each in named]
        return [self.low + (each - self.low) % (self.high - self.low + 1) for each in named]

    def value(self, word: str) -> int:
        for number, name in enumerate(self.names.split(), self.low):
            if len(word) >= 3 and name.startswith(word):
                return number
        if not re.fullmatch("[0-9]{1,9}", word):
            raise self.refusal(word, "is not a number or a name" if self.names else "is not a number")
        if not self.low <= int(word) <= self.high:
            raise self.refusal(word, f"is out of range ({self.low} to {self.high})")
        return int(word)

    def all_values(self, text: str) -> list[int]:
        return sorted({value for part in text.split(",") for value in self.values(part)})

    def refusal(self, part: str, problem: str) -> BadExpression:
        return BadExpression(f"{part!r} in the {self.title} field {problem}")


_SECOND = _Field("second", 0, 59)
_MINUTE = _Field("minute", 0, 59)
_HOUR = _Field("hour", 0, 23)
_DAY = _Field("day-of-month", 1, 31)
_MONTH = _Field("month", 1, 12, "january february march april may june july august september october november december")
_WEEKDAY = _Field("day-of-week", 0, 7, "sunday monday tuesday wednesday thursday friday saturday")


class CronExpression:
    """Raises `BadExpression`. `is_interval` is false if the time fields list only fixed times of day."""

    def __init__(self, text: str) -> None:
        text = text.lower()
        if text.startswith("@") and text not in _MACROS:
            raise BadExpression(f"{text!r} is not one of {', '.join(_MACROS)}")
        fields = _MACROS.get(text, text).split()
        if len(fields) not in (5, 6):
            raise BadExpression(f"it has {len(fields)} fields, and needs 5, or 6 with seconds first")
        second, minute, hour, day, month, weekday = ["0", *fields][-6:]
        self.is_interval = bool(re.search("[*?/-]", second + minute + hour))
        self._seconds = _SECOND.all_values(second)
        self._minutes = _MINUTE.all_values(minute)
        self._hours = _HOUR.all_values(hour)
        self._days = [_day_rule(part) for part in day.split(",")]
        self._months = _MONTH.all_values(month)
        self._weekdays = [_weekday_rule(part) for part in weekday.split(",")]
        # In crontab either day field is enough, unless one starts with a star. In Hangfire both must match, so
        # that holds for `15W`, `5#3` and `5L`, which crontab does not have.
        self._needs_both_days = day[0] in "*?" or weekday[0] in "*?" or "w" in day or "#" in weekday or "l" in weekday

    def times_after(self, start: datetime) -> Iterator[datetime]:
        """Naive times, in order. There are none if the days never occur, as February 30."""
        for day in self._days_from(start.date()):
            earliest = start.time() if day == start.date() else time.min
            for hour in self._hours:
                for minute in self._minutes:
                    if (hour, minute) >= (earliest.hour, earliest.minute):
                        times = (datetime.combine(day, time(hour, minute, second)) for second in self._seconds)
                        yield from (each for each in times if each > start)

    def _days_from(self, start: date) -> Iterator[date]:
        for year in range(start.year, start.year + _LONGEST_GAP + 2):
            for month in self._months:
                if (year, month) >= (start.year, start.month):
                    days = (date(year, month, number + 1) for number in range(monthrange(year, month)[1]))
                    yield from (day for day in days if day >= start and self._is_named(day))

    def _is_named(self, day: date) -> bool:
        matches = (any(rule(day) for rule in rules) for rules in (self._days, self._weekdays))
        return all(matches) if self._needs_both_days else any(matches)


parsed = lru_cache(1024)(CronExpression)


def _day_rule(part: str) -> _DayRule:
    if found := re.fullmatch(r"l(?:-([0-9]{1,9}))?(w?)", part):
        if (before_last := int(found[1] or 0)) > 30:
            raise _DAY.refusal(part, "is out of range (L-0 to L-30)")
        is_day = _is_nearest_weekday if found[2] else _is_day
        return lambda day: is_day(day, _month_length(day) - before_last)
    if found := re.fullmatch(r"([0-9]+)w|w([0-9]+)", part):
        number = _DAY.value(found[1] or found[2])
        return lambda day: _is_nearest_weekday(day, number)
    numbers = _DAY.values(re.sub(r"-l\b", "-31", part))
    return lambda day: day.day in numbers


def _weekday_rule(part: str) -> _DayRule:
    if found := re.fullmatch(r"(.+)l|l(.+)", part):
        weekdays = _WEEKDAY.values(found[1] or found[2])
        return lambda day: day.isoweekday() % 7 in weekdays and day.day + 7 > _month_length(day)
    named, has_week, week = part.partition("#")
    weekdays = _WEEKDAY.values(named)
    if not has_week:
        return lambda day: day.isoweekday() % 7 in weekdays
    if not re.fullmatch("0*[1-5]", week):
        raise _WEEKDAY.refusal(part, "needs a number from 1 to 5 after the #")
    return lambda day: day.isoweekday() % 7 in weekdays and (day.day + 6) // 7 == int(week[-1])


def _is_day(day: date, number: int) -> bool:
    return day.day == number


def _is_nearest_weekday(day: date, number: int) -> bool:
    """Whether `day` is the Monday to Friday of its month that is nearest to the day `number`."""
    length = _month_length(day)
    if not 1 <= number <= length:
        return False
    weekday = day.replace(day=number).isoweekday()
    if weekday == _SATURDAY:
        number += -1 if number > 1 else 2
    elif weekday == _SUNDAY:
        number += 1 if number < length else -2
    return day.day == number


def _month_length(day: date) -> int:
    return monthrange(day.year, day.month)[1]
