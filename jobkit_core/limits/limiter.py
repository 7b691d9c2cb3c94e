"""Takes and returns permits, and unblocks the jobs that wait for them.

Each limit has one entry in the store. A rate's entry lists recent starts. A concurrency limit's entry lists how many
permits each worker has reserved. Those count only while the worker holds a job, so a crash frees them with its jobs.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from pydantic_core import from_json, to_json

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.concurrency.group_commit import GroupCommit
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.limits.permits import Permit, PermitPool
from jobkit_core.model import transitions
from jobkit_core.model.job import PROCESSING, Job
from jobkit_core.model.times import SECOND
from jobkit_core.stores import Query
from jobkit_core.stores.contract import PAGE, Entry, Store, first_page, size_of_job
from jobkit_core.updater import Updater

KIND = "limit"

_REMEMBER_FULL = 0.05  # seconds, so that the jobs behind a full limit do not each ask the store
_MOST_AHEAD = SECOND // 4  # by then a prefetched job has started or is put back
_SHORTEST_RECHECK, _LONGEST_RECHECK = 60 * SECOND, 3600 * SECOND
_RECHECK_HOLDERS = 2 * SECOND
_MOST_REFUNDS = 16
_STEPS_PER_WINDOW = 100  # starts are rounded up to these, which bounds an entry's size

_Edit = Callable[["Usage", list[Permit]], int]  # changes a limit's usage for some permits of one worker


def recheck_delay(job: Job, now: int) -> int:
    """How long a blocked job is scheduled for. Only a safety net: it is unblocked as soon as its limit has room."""
    return min(max(now - job.created_at, _SHORTEST_RECHECK), _LONGEST_RECHECK)


@dataclass(slots=True)
class Usage:
    """A limit's entry as of `now`. `uses` has each worker's permits, or for a rate the starts at each instant."""

    entry: Entry
    now: int
    n: int
    window: int
    uses: dict[Any, int]
    has_blocked: bool = False  # jobs may be waiting for it
    refunds: Sequence[str] = ()  # the ids of the latest ones
    ahead: int = 0  # new starts are counted this long after `now`
    must_write: bool = False  # even if unchanged, so that a sweep that has just found it idle loses its write

    @classmethod
    def of(cls, entry: Entry, now: int) -> "Usage":
        n, window, uses, *rest = from_json(entry.value or "")
        return cls(entry, now, n, window, {by: count for by, count in uses if not window or by + window > now}, *rest)

    @property
    def room(self) -> int:
        return self.n - sum(self.uses.values())

    def keep_workers(self, holds_a_job: Callable[[str], bool]) -> None:
        if not self.window:
            self.uses = {worker: held for worker, held in self.uses.items() if held and holds_a_job(worker)}

    def reserve(self, worker: str | None, held: int, wanted: int) -> int:
        """Returns how many permits the worker may use. The `held` ones stay listed even if the limit has shrunk."""
        self.uses[worker] = 0
        size = max(0, min(wanted, self.room))
        self.uses[worker] = max(size, held)
        self.must_write |= size > 0
        return size

    def count_starts(self, wanted: int) -> int:
        """Returns how many there was room for."""
        starts, step = max(0, min(wanted, self.room)), self._step(self.now + self.ahead)
        self.uses[step] = self.uses.get(step, 0) + starts
        return starts

    def refund(self, unused: list[Permit]) -> None:
        """Uncounts starts that did not happen. A write may be repeated after a lost reply, so a refund has an id."""
        steps = [self._step(each.taken_at) for each in unused if each.taken_at]
        if steps and (refund_id := f"{unused[0].job.id[-8:]}{unused[0].job.token}") not in self.refunds:
            self.refunds = [*self.refunds, refund_id][-_MOST_REFUNDS:]
            for step in steps:
                self.uses[step] = max(0, self.uses.get(step, 0) - 1)

    def _step(self, instant: int) -> int:
        return instant + -instant % max(1, self.window // _STEPS_PER_WINDOW)

    def to_entry(self) -> Entry:
        """`due_at` is when the sweep should look: when room may open by itself, or the entry can be deleted."""
        uses = [use for use in self.uses.items() if use[1]]
        if not uses and not self.has_blocked:
            return replace(self.entry, value=None)
        due_at = self.now + _RECHECK_HOLDERS
        if self.window and uses:
            due_at = (min if self.has_blocked else max)(uses)[0] + self.window
        if self.has_blocked or not self.window:
            due_at = min(due_at, self.entry.due_at or due_at)
        value = to_json((self.n, self.window, uses, self.has_blocked, self.refunds)).decode()
        return replace(self.entry, value=value, due_at=due_at)


class Limiter(ForkAware):
    def __init__(self, store: Store, updater: Updater, wakeups: Wakeups) -> None:
        self._store = store
        self._updater = updater
        self._wakeups = wakeups
        super().__init__()

    def after_fork(self) -> None:
        self._editing = threading.Lock()
        self._pool = PermitPool(self._store.known_now)
        self._full_until: dict[str, float] = {}
        self._unreturned: list[Permit] = []
        self._requests = GroupCommit(self._request)

    def reserve_for_claim(self, claimed: list[Permit]) -> None:
        """Reserves permits for a whole claim in one write, so that most of its jobs start without the store."""
        with self._editing:
            self._pool.expect(claimed)
            self._obtain(claimed, self._grant_ahead)

    async def acquire(self, wanted: list[Permit], on_loop: bool) -> Permit | None:
        """Takes the permits, or returns the first whose limit is full. Call `return_and_unblock` either way."""
        for each in wanted:
            if each.window and not each.taken_at and self._is_known_full(each):
                return each
        for each in wanted:
            if each.window and each.taken_at and each.taken_at < self._store.known_now():
                wanted.append(replace(each, taken_at=None))  # this loop reaches it, and counts the start again
                each.lapsed = True
            elif not (each.taken_at or await self._take(each, on_loop)):
                return each
        return None

    def release(self, held: Iterable[Permit]) -> None:
        """Frees an attempt's permits for this worker's next job. It never waits, and may be repeated."""
        for each in held:
            if not each.window:
                self._pool.release(each)

    def return_and_unblock(self, ended: Collection[Permit]) -> None:
        """Returns unneeded permits to the store, and unblocks the oldest jobs that there is room for."""
        self.release(ended)
        if not (ended := [each for each in ended if not (each.window and each.used)]) and not self._unreturned:
            return
        with self._editing:
            ended += self._unreturned
            self._unreturned = [each for each in ended if not each.window]  # for the next call, if this one fails
            stored = list(self._edit(ended, self._give_back))
            self._unreturned = []
        for each in ended:
            each.taken_at = None
        self._unblock({usage.entry.key: room for usage, _, room in stored if usage.has_blocked})

    def sweep(self) -> int | None:
        """Finds room that opened as a rate's window moved or a worker crashed. Returns when to sweep next, if soon."""
        self.return_and_unblock(())
        now = self._store.now()
        coming = self._store.read_due(KIND, now + SECOND, 1)
        if not coming or (coming[0].due_at or 0) > now:
            return coming[0].due_at if coming else None
        usages = [Usage.of(replace(entry, due_at=None), now) for entry in self._store.read_due(KIND, now, PAGE)]
        holds_a_job = cache(self._holds_a_job)
        for usage in usages:
            usage.keep_workers(holds_a_job)
        had_blocked = self._unblock({usage.entry.key: usage.room for usage in usages if usage.has_blocked})
        for usage in usages:
            usage.has_blocked &= usage.room <= 0 or usage.entry.key in had_blocked
        self._store.swap([usage.to_entry() for usage in usages])
        return now

    def _is_known_full(self, wanted: Permit) -> bool:
        return self._full_until.get(wanted.key, 0) > time.monotonic()

    async def _take(self, wanted: Permit, on_loop: bool) -> bool:
        if self._pool.take(wanted):
            return True
        if not self._is_known_full(wanted) or self._pool.needs_renewal(wanted):
            await self._requests.submit(wanted, on_loop)
        return self._pool.take(wanted)

    def _request(self, wanted: list[Permit]) -> list[None]:
        with self._editing:
            self._obtain(wanted, self._grant)
            for each in wanted:  # at once, or the next edit might give them up as idle
                self._pool.take(each)
            self._unreturned += (each for each in wanted if each.released)  # their tasks were cancelled meanwhile
        return [None] * len(wanted)

    def _obtain(self, wanted: list[Permit], grant: _Edit) -> None:
        for usage, asking, granted in self._edit(wanted, grant):
            if usage.window:
                for each in asking[:granted]:
                    each.taken_at = usage.now + usage.ahead
            else:
                self._pool.renew(asking, granted)

    def _grant(self, usage: Usage, asking: list[Permit]) -> int:
        """Returns how many starts were counted, or how many permits the worker now has."""
        worker, held = asking[0].job.owner, 0 if usage.window else self._pool.shrink(asking[0])
        wanted = held + len(asking)
        if usage.window:
            granted = usage.count_starts(wanted)
        elif (granted := usage.reserve(worker, held, wanted)) < wanted:
            usage.keep_workers(lambda other: other == worker or self._holds_a_job(other))
            granted = usage.reserve(worker, held, wanted)
        if granted < wanted:
            usage.has_blocked = True
            if len(self._full_until) > PAGE:
                self._full_until.clear()
            self._full_until[usage.entry.key] = time.monotonic() + _REMEMBER_FULL
        return granted

    def _grant_ahead(self, usage: Usage, claimed: list[Permit]) -> int:
        """Starts are counted at the latest instant that they may happen. That wastes room, so half must stay free."""
        if usage.window:
            usage.ahead = min(_MOST_AHEAD, usage.window // 4)
            return usage.count_starts(len(claimed) if usage.room - len(claimed) >= usage.n / 2 else 0)
        held = self._pool.shrink(claimed[0])
        return usage.reserve(claimed[0].job.owner, held, max(held, 1))

    def _give_back(self, usage: Usage, ended: list[Permit]) -> int:
        """Returns how much room the limit then has."""
        if usage.window:
            usage.refund(ended)
        else:
            usage.uses[ended[0].job.owner] = self._pool.shrink(ended[0])
        if any(each.blocked for each in ended):
            usage.has_blocked = usage.must_write = True
        if usage.room > 0:
            self._full_until.pop(usage.entry.key, None)
        return usage.room

    def _edit(self, permits: list[Permit], edit: _Edit) -> Iterator[tuple[Usage, list[Permit], int]]:
        """Applies `edit` for each limit and worker, again if its write loses. Yields each result once it is stored."""
        groups: defaultdict[tuple[str, str | None], list[Permit]] = defaultdict(list)
        for each in permits:
            groups[each.key, each.job.owner].append(each)
        left = list(groups.values())
        while left:
            entries = self._store.read(KIND, {group[0].key for group in left})
            now = self._store.now()
            usages = {entry.key: Usage.of(entry, now) for entry in entries}
            edits = []
            for group in left:
                key = group[0].key
                usage = usages.setdefault(key, Usage(Entry(KIND, key, None), now, 0, group[0].window, {}))
                usage.n = group[0].n
                edits.append((usage, group, edit(usage, group)))
            swaps = [new for each in usages.values() if (new := each.to_entry()) != each.entry or each.must_write]
            lost = self._store.swap(swaps)
            if due := [entry.due_at for entry in swaps if entry.due_at and usages[entry.key].has_blocked]:
                self._wakeups.something_is_due_at(min(due))
            yield from (each for each in edits if each[0].entry.key not in lost)
            left = [group for group in left if group[0].key in lost]

    def _unblock(self, room: dict[str, int]) -> set[str | None]:
        """Makes that many of each limit's oldest blocked jobs due. Returns the limits that had any."""
        had_any: set[str | None] = set()
        blocked = self._blocked_jobs(room)
        while page := first_page(blocked, size_of_job)[0]:
            had_any.update(job.parked_on for job in page)
            distinct = {job.id: job for job in page}.values()  # another limit may have blocked a job meanwhile
            self._updater.apply(distinct, partial(_promote_if_blocked, now=self._store.now()), wait=False)
        return had_any

    def _blocked_jobs(self, room: dict[str, int]) -> Iterator[Job]:
        for key, jobs in room.items():
            if (most := min(jobs, PAGE)) > 0:
                self._full_until.pop(key, None)
                yield from islice(chain.from_iterable(self._store.pages(Query(parked_on=key), most)), most)

    def _holds_a_job(self, worker: str) -> bool:
        return bool(self._store.count(Query(states=(PROCESSING,), owner=worker), cap=1))


def _promote_if_blocked(job: Job, now: int) -> Job | None:
    return transitions.promote(job, now) if job.parked_on else None
