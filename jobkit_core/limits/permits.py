"""What an attempt needs of its limits, and what the store knows of each limit's use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json, to_json

from jobkit_core.api.limits import Rate
from jobkit_core.api.options import JobOptions
from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.ids import digest
from jobkit_core.model.job import Job
from jobkit_core.model.times import SECOND, micros, seconds
from jobkit_core.stores.contract import Entry

_RECHECK_HOLDERS = 2 * SECOND
_MOST_MARKS = 16
_STEPS_PER_WINDOW = 100  # starts are rounded up to these, which bounds an entry's size


@dataclass(slots=True, eq=False)
class Permit:
    """One attempt's need of one limit, for one value of its key. `window` is 0 for concurrency."""

    key: str
    n: int
    window: int
    job: Job
    expected: bool = False  # its worker keeps a place ready for it
    taken_at: int | None = None
    lapsed: bool = False  # its start was counted ahead, and came too late
    used: bool = False  # the attempt started on it
    awaited: bool = False  # the job is parked on it
    released: bool = False


def permits_for(options: JobOptions, job: Job, record: object) -> list[Permit]:
    """Rates come last, since a start that was counted in vain costs a write to take back."""
    found = {}
    for position, limit in enumerate(options.limits):
        window = max(1, micros(seconds(limit.per, "per"))) if isinstance(limit, Rate) else 0
        value = limit.key(record) if callable(limit.key) else job.tenant if limit.key else None
        owner = ("shared", limit.name) if limit.name else (options.name, str(position))
        key = digest(*owner, str(window), None if value is None else _as_text(value))
        found[key] = Permit(key, limit.n, window, job)
    return sorted(found.values(), key=lambda each: (each.window, each.key))


def _as_text(value: object) -> str:
    kind: Any = type(value)
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
        raise ConfigurationError(
            f"A limit's key returned a {kind.__name__}, whose text is its address, so no two jobs would share "
            "the limit. Return a string or a number."
        )
    return str(value)


@dataclass(slots=True)
class Usage:
    """A limit's entry. `uses` has the places of each worker, or for a rate the starts at each instant."""

    entry: Entry
    n: int
    window: int
    uses: dict[Any, int]
    awaited: bool = False  # jobs may be parked on it
    marks: Sequence[str] = ()
    spoils_sweep: bool = False  # write it even if unchanged, so that whoever judged it idle loses their swap

    @classmethod
    def of(cls, entry: Entry, now: int) -> "Usage":
        n, window, uses, *rest = from_json(entry.value or "")
        return cls(entry, n, window, {by: count for by, count in uses if not window or by + window > now}, *rest)

    @property
    def room(self) -> int:
        return self.n - sum(self.uses.values())

    def keep_workers(self, holds_a_job: Callable[[str], bool]) -> None:
        if not self.window:
            self.uses = {worker: places for worker, places in self.uses.items() if places and holds_a_job(worker)}

    def lend(self, worker: str | None, held: int, wanted: int) -> int:
        """Returns how many places the worker may use. Those that it holds stay listed in any case."""
        self.uses[worker] = 0
        size = max(0, min(wanted, self.room))
        self.uses[worker] = max(size, held)
        self.spoils_sweep |= size > 0
        return size

    def count_starts(self, instant: int, wanted: int) -> int:
        """Returns how many there was room for."""
        starts, step = max(0, min(wanted, self.room)), self._step(instant)
        self.uses[step] = self.uses.get(step, 0) + starts
        return starts

    def take_back(self, unused: list[Permit]) -> None:
        """Uncounts starts that did not happen. A swap whose reply was lost is made again, so each leaves its mark."""
        steps = [self._step(each.taken_at) for each in unused if each.taken_at]
        if steps and (mark := f"{unused[0].job.id[-8:]}{unused[0].job.token}") not in self.marks:
            self.marks = [*self.marks, mark][-_MOST_MARKS:]
            for step in steps:
                self.uses[step] = max(0, self.uses.get(step, 0) - 1)

    def _step(self, instant: int) -> int:
        return instant + -instant % max(1, self.window // _STEPS_PER_WINDOW)

    def to_entry(self, now: int) -> Entry:
        """It is due when there may be room that no worker would tell of, or when it can go."""
        uses = [use for use in self.uses.items() if use[1]]
        if not uses and not self.awaited:
            return replace(self.entry, value=None)
        due_at = now + _RECHECK_HOLDERS
        if self.window and uses:
            due_at = (min if self.awaited else max)(uses)[0] + self.window
        if self.awaited or not self.window:
            due_at = min(due_at, self.entry.due_at or due_at)
        value = to_json((self.n, self.window, uses, self.awaited, self.marks)).decode()
        return replace(self.entry, value=value, due_at=due_at)
