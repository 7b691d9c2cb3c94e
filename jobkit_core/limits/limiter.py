"""Concurrency and rate limits across workers.

Each limit is one entry. A rate's lists recent starts. A concurrency limit's lists how many places each worker
has borrowed, and those count only while that worker holds a job, so a crash frees them with its jobs.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import TypeVar

from jobkit_core.concurrency.forks import reset_after_fork
from jobkit_core.concurrency.group_commit import GroupCommit
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.limits.permits import Permit, Usage
from jobkit_core.limits.pool import PermitPool
from jobkit_core.model import transitions
from jobkit_core.model.job import PROCESSING, Job
from jobkit_core.model.times import SECOND
from jobkit_core.stores.contract import PAGE, Entry, Store, first_page, pages, size_of_job
from jobkit_core.stores.query import Query
from jobkit_core.updater import Updater

KIND = "limit"

_BELIEVE_FULL = 0.05  # seconds, so that a long line of jobs does not ask the store once each
_MOST_AHEAD = SECOND // 4  # by then a prefetched job has started or is handed back
_SHORTEST_PARKING, _LONGEST_PARKING = 60 * SECOND, 3600 * SECOND

Answer = TypeVar("Answer")
_Edit = Callable[[Usage, list[Permit], int], Answer]
"""Changes a limit's usage for one worker's permits, at an instant."""
_Grant = tuple[int, int]
"""How many starts were counted and for when, or how many places the worker now has."""


def recheck_delay(job: Job, now: int) -> int:
    """Only a safety net: a waiting job is promoted as soon as its limit has room."""
    return min(max(now - job.created_at, _SHORTEST_PARKING), _LONGEST_PARKING)


class Limiter:
    def __init__(self, store: Store, updater: Updater, wakeups: Wakeups) -> None:
        self._store = store
        self._updater = updater
        self._wakeups = wakeups
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._editing = threading.Lock()
        self._places = PermitPool(self._store.known_now)
        self._full_until: dict[str, float] = {}
        self._unreturned: list[Permit] = []
        self._grants = GroupCommit(self._grant_all)

    def expect(self, claimed: list[Permit]) -> None:
        """Provides for a whole claim in one write, so that most of its jobs start without the store."""
        with self._editing:
            self._places.expect(claimed)
            self._hand_out(claimed, self._grant_ahead, self._places.renew)

    async def acquire(self, wanted: list[Permit], on_loop: bool) -> Permit | None:
        """Returns the first limit that is full. Whatever comes of it, `admit_waiting` must get them afterwards."""
        for each in wanted:
            if each.window and not each.taken_at and self._is_known_full(each):
                return each
        for each in wanted:
            if each.window and each.taken_at and each.taken_at < self._store.known_now():
                wanted.append(replace(each, taken_at=None))  # this loop comes to it, and counts the start anew
                each.lapsed = True
            elif not (each.taken_at or await self._take(each, on_loop)):
                return each
        return None

    def release(self, held: Iterable[Permit]) -> None:
        """Frees an attempt's places for this worker's next job. It never waits, and may be repeated."""
        for each in held:
            if not each.window:
                self._places.release(each)

    def admit_waiting(self, ended: Collection[Permit]) -> None:
        """Returns what these attempts no longer need, and promotes the oldest jobs that there is room for."""
        self.release(ended)
        if not (ended := [each for each in ended if not (each.window and each.used)]) and not self._unreturned:
            return
        with self._editing:
            ended += self._unreturned
            self._unreturned = [each for each in ended if not each.window]
            stored = list(self._edit(ended, self._give_back))
            self._unreturned = []
        for each in ended:
            each.taken_at = None
        self._promote({usage.entry.key: usage.room + quick for usage, _, quick in stored if usage.awaited})

    def sweep(self) -> int | None:
        """Looks after limits that nothing else would touch: a window moved on, or a worker crashed.

        Returns when to sweep next, if that is soon.
        """
        self.admit_waiting(())
        now = self._store.now()
        coming = self._store.read_due(KIND, now + SECOND, 1)
        if not coming or (coming[0].due_at or 0) > now:
            return coming[0].due_at if coming else None
        usages = [Usage.of(replace(entry, due_at=None), now) for entry in self._store.read_due(KIND, now, PAGE)]
        holds_a_job = cache(self._holds_a_job)
        for usage in usages:
            usage.keep_workers(holds_a_job)
        awaited = self._promote({usage.entry.key: usage.room for usage in usages if usage.awaited})
        for usage in usages:
            usage.awaited &= usage.room <= 0 or usage.entry.key in awaited
        self._store.swap([usage.to_entry(now) for usage in usages])
        return now

    def _is_known_full(self, wanted: Permit) -> bool:
        return self._full_until.get(wanted.key, 0) > time.monotonic()

    async def _take(self, wanted: Permit, on_loop: bool) -> bool:
        places = self._places
        if places.take(wanted):
            return True
        if not self._is_known_full(wanted) or places.needs_renewal(wanted):
            await self._grants.ask(wanted, on_loop)
        return bool(wanted.taken_at) if wanted.window else await places.wait(wanted, on_loop)

    def _grant_all(self, wanted: list[Permit]) -> list[None]:
        with self._editing:
            self._hand_out(wanted, self._grant, self._places.renew_and_take)
            self._unreturned += (each for each in wanted if each.released)
        return [None] * len(wanted)

    def _hand_out(self, wanted: list[Permit], grant: _Edit[_Grant], lend: Callable[[list[Permit], int], None]) -> None:
        for usage, asking, (size, instant) in self._edit(wanted, grant):
            if usage.window:
                for each in asking[:size]:
                    each.taken_at = instant
            else:
                lend(asking, size)

    def _grant(self, usage: Usage, asking: list[Permit], now: int) -> _Grant:
        held = 0 if usage.window else self._places.shrink(asking[0])
        wanted = held + len(asking)
        if usage.window:
            size = usage.count_starts(now, wanted)
        elif (size := usage.lend(asking[0].job.owner, held, wanted)) < wanted:
            usage.keep_workers(lambda worker: worker == asking[0].job.owner or self._holds_a_job(worker))
            size = usage.lend(asking[0].job.owner, held, wanted)
        if size < wanted:
            usage.awaited = True
            if len(self._full_until) > PAGE:
                self._full_until.clear()
            self._full_until[usage.entry.key] = time.monotonic() + _BELIEVE_FULL
        return size, now

    def _grant_ahead(self, usage: Usage, claimed: list[Permit], now: int) -> _Grant:
        """A start is counted at the latest instant that it may take place, which only a roomy rate can afford."""
        if usage.window:
            latest = now + min(_MOST_AHEAD, usage.window // 4)
            return usage.count_starts(latest, len(claimed) * (usage.room - len(claimed) >= usage.n / 2)), latest
        held = self._places.shrink(claimed[0])
        return usage.lend(claimed[0].job.owner, held, max(held, 1)), now

    def _give_back(self, usage: Usage, ended: list[Permit], now: int) -> int:
        """Returns how many jobs could have a place soon after those that there is room for."""
        quick = min(2 * sum(each.used for each in ended), self._places.room_in_line(ended[0]))
        if usage.window:
            usage.take_back(ended)
        else:
            usage.uses[ended[0].job.owner] = self._places.shrink(ended[0])
        if any(each.awaited for each in ended):
            usage.awaited = usage.spoils_sweep = True
        if usage.room > 0:
            self._full_until.pop(usage.entry.key, None)
        return quick

    def _edit(self, permits: list[Permit], edit: _Edit[Answer]) -> Iterator[tuple[Usage, list[Permit], Answer]]:
        """Edits each limit for each worker's permits, and yields each edit once it is stored."""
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
                usage = usages.setdefault(key, Usage(Entry(KIND, key, None), 0, group[0].window, {}))
                usage.n = group[0].n
                edits.append((usage, group, edit(usage, group, now)))
            swaps = []
            for usage in usages.values():
                if (entry := usage.to_entry(now)) != usage.entry or usage.spoils_sweep:
                    swaps.append(entry)
            lost = self._store.swap(swaps)
            if due := [entry.due_at for entry in swaps if entry.due_at and usages[entry.key].awaited]:
                self._wakeups.something_is_due_at(min(due))
            yield from (each for each in edits if each[0].entry.key not in lost)
            left = [group for group in left if group[0].key in lost]

    def _promote(self, room: dict[str, int]) -> set[str | None]:
        """Makes so many of each limit's oldest jobs due. Returns the limits that had any."""
        had_any: set[str | None] = set()
        waiting = self._waiting(room)
        while page := first_page(waiting, size_of_job)[0]:
            had_any.update(job.parked_on for job in page)
            # A job may be found twice, if it moved on to another limit meanwhile.
            distinct = {job.id: job for job in page}.values()
            self._updater.apply(distinct, partial(_unpark, now=self._store.now()), wait=False)
        return had_any

    def _waiting(self, room: dict[str, int]) -> Iterator[Job]:
        for key, jobs in room.items():
            if jobs > 0:
                self._full_until.pop(key, None)
                most = min(jobs, PAGE)
                yield from islice(chain.from_iterable(pages(self._store, Query(parked_on=key), most)), most)

    def _holds_a_job(self, worker: str) -> bool:
        return bool(self._store.count(Query(states=(PROCESSING,), owner=worker), cap=1))


def _unpark(job: Job, now: int) -> Job | None:
    return transitions.promote(job, now) if job.parked_on else None
