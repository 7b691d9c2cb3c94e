"""The declaration of a recurring job."""

from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo

from jobkit_core.model.cron import check_expression, check_zone, next_tick
from jobkit_core.model.errors import InvalidSchedule
from jobkit_core.model.text import label, queue_name
from jobkit_core.model.times import Duration, from_datetime, micros, positive_seconds, to_datetime


@dataclass(frozen=True)
class Recurring:
    """Enqueues `record` on a `cron` expression in `timezone`, or `every` so many seconds.

    `cron` has five fields, or six with seconds first. `every` may be a `timedelta`, and counts from the end of the
    previous run. For ticks that were missed while no worker ran, `misfire` makes one job, all, or none. Unless
    `overlap` is set, a tick is skipped while the previous job is unfinished. `queue` replaces the record's.
    A bad expression, zone or option raises `InvalidSchedule`.
    """

    id: str
    record: Any
    _: KW_ONLY
    cron: str | None = None
    every: Duration | None = None
    timezone: str | ZoneInfo = "UTC"
    misfire: Literal["once", "all", "skip"] = "once"
    overlap: bool = False
    queue: str | None = None

    def __post_init__(self) -> None:
        if (self.cron is None) == (self.every is None):
            raise InvalidSchedule(f"Give schedule {self.id!r} either cron or every.")
        if isinstance(self.record, type):
            raise InvalidSchedule(f"A schedule takes a record, not its class: {self.record.__name__}(...).")
        misfire = str(self.misfire).strip().lower()
        if misfire not in ("once", "all", "skip"):
            raise InvalidSchedule(f'misfire must be "once", "all" or "skip", not {self.misfire!r}.')
        if self.overlap not in (True, False):
            raise InvalidSchedule(f"overlap must be True or False, not {self.overlap!r}.")
        vars(self).update(
            id=label(self.id, "A schedule's id", InvalidSchedule),
            cron=None if self.cron is None else check_expression(str(self.cron)),
            every=None if self.every is None else positive_seconds(self.every, "every", InvalidSchedule),
            timezone=check_zone(self.timezone),
            misfire=misfire,
            overlap=bool(self.overlap),
            queue=None if self.queue is None else queue_name(self.queue, InvalidSchedule),
        )

    def next_after(self, instant: datetime) -> datetime:
        """The first tick later than `instant`, in UTC. A naive `instant` raises `InvalidSchedule`."""
        after = from_datetime(instant, "instant", InvalidSchedule)
        return to_datetime(tick_after(self.cron, self.every, str(self.timezone), after))


def tick_after(cron: str | None, every: Duration | None, timezone: str, after: int) -> int:
    if cron is None:
        return after + max(1, micros(positive_seconds(every, "every")))
    # Ticks fall on whole seconds, so schedules that share an expression share the cached answer.
    whole_second = to_datetime(after).replace(microsecond=0)
    return from_datetime(next_tick(cron, timezone, whole_second), "The next tick", InvalidSchedule)
