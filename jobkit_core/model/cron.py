"""Cron expressions in a time zone: from the wall-clock times that one names to instants, across clock changes."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

from jobkit_core.model.cron_expression import BadExpression, parsed
from jobkit_core.model.errors import InvalidSchedule

_ONE_SECOND = timedelta(seconds=1)
_ONE_DAY = timedelta(days=1)
_NEVER = datetime(2200, 1, 1, tzinfo=UTC)


def check_zone(zone: object) -> str:
    """The IANA name of a zone given as a `ZoneInfo`, as `UTC`, or as its name in any letter case."""
    if zone == "UTC":  # the default, which should not pay for listing every zone
        return "UTC"
    if name := _zone_names().get(str(zone).strip().lower().replace(" ", "_")):
        return name
    raise InvalidSchedule(f"Unknown time zone {zone!r}. Use an IANA name such as 'UTC' or 'Europe/Paris'.")


@lru_cache(1)
def _zone_names() -> dict[str, str]:
    # "localtime" would differ between the machines that fire a schedule.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


@lru_cache(4096)
def check_expression(text: str) -> str:
    """The expression with single spaces."""
    expression = re.sub(" ?, ?", ",", " ".join(text.split()))
    try:
        if not any(parsed(expression).times_after(datetime(2000, 1, 1))):
            raise BadExpression("its days never occur in its months")
    except BadExpression as problem:
        raise InvalidSchedule(
            f"Bad cron expression {text!r}: {problem}. For example, '30 2 * * mon-fri' is 02:30 on weekdays."
        ) from None
    return expression


@lru_cache(4096)
def next_tick(expression: str, zone_name: str, after: datetime) -> datetime:
    """The first tick later than `after`. Both are in UTC."""
    zone = ZoneInfo(zone_name)
    wall = after.astimezone(zone).replace(tzinfo=None, microsecond=0)
    ticks = [_first_tick(expression, zone, wall, after, fold=0)]
    # A repeated hour holds a second pass of wall times that the walk above has passed or will skip.
    shift = _offset(zone, after - _ONE_DAY) - _offset(zone, after + _ONE_DAY)
    if shift > timedelta(0) and parsed(expression).is_interval:
        ticks.append(_first_tick(expression, zone, wall - shift, after, fold=1))
    return min(ticks)


def _first_tick(expression: str, zone: ZoneInfo, start: datetime, after: datetime, fold: int) -> datetime:
    ticks = (_instant(wall, zone, fold) for wall in parsed(expression).times_after(start))
    # A stored schedule is not checked again, and one without a tick must not keep the others from firing.
    return next((tick for tick in ticks if tick > after), _NEVER)


def _instant(wall: datetime, zone: ZoneInfo, fold: int) -> datetime:
    first, second = (wall.replace(tzinfo=zone, fold=each).astimezone(UTC) for each in (0, 1))
    if first <= second:
        return second if fold else first
    # The wall time lies in a gap, and the two readings bracket the instant at which the clock jumps.
    before, beyond = second, first
    while beyond - before > _ONE_SECOND:
        middle = before + _ONE_SECOND * ((beyond - before) // (2 * _ONE_SECOND))
        if _offset(zone, middle) == _offset(zone, before):
            before = middle
        else:
            beyond = middle
    return beyond


def _offset(zone: ZoneInfo, instant: datetime) -> timedelta:
    return instant.astimezone(zone).utcoffset() or timedelta(0)
