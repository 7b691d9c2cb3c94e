"""Takes and returns the permits of concurrency and rate limits. A job that gets none is blocked until there is room."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.concurrency.group_commit import GroupCommit
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.limits import lines
from jobkit_core.limits.permits import Permit, PermitPool
from jobkit_core.limits.unblocking import Unblocker
from jobkit_core.limits.usage import KIND, OVERRIDE, Usage, override_keys, override_of, overrides_in
from jobkit_core.model.job import PROCESSING
from jobkit_core.model.times import SECOND
from jobkit_core.stores import PAGE, Entry, Query, Store, wait_keys
from jobkit_core.updater import Updater

_REMEMBER_FULL = 0.05  # seconds, so that the jobs behind a full limit do not each ask the store
_MOST_AHEAD = SECOND // 4  # by then a prefetched job has started or is put back
_AUDIT_INTERVAL, _KEYS_IN_AN_AUDIT = 10 * SECOND, 100
_REFUSED = -1

_Edit = Callable[[Usage, list[Permit]], int]  # changes a limit's usage for some permits of one worker


class Limiter(ForkAware):
    def __init__(self, store: Store, updater: Updater, wakeups: Wakeups) -> None:
        self._store = store
        self._wakeups = wakeups
        self._updater = updater
        self._unblocker = Unblocker(store, updater)
        self._audit_at, self._audit_from = 0, {wait_keys.BLOCKED_BY_LIMITS: "", wait_keys.BLOCKED_IN_LINES: ""}
        super().__init__()

    def after_fork(self) -> None:
        self._editing = threading.Lock()
        self._pool = PermitPool(self._store.known_now)
        self._full_until: dict[str, float] = {}
        self._held_until: dict[str, int] = {}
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
            is_held = self._held_until and self._held_until.get(each.key, 0) > self._store.known_now()
            if each.refused or is_held or (each.window and not each.taken_at and self._is_known_full(each)):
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

    def hold(self, permits: list[Permit], until: int) -> None:
        """Gives these limits no room until then. This worker's prefetched jobs obey at once, too."""

        def hold(usage: Usage, _: list[Permit]) -> int:
            usage.held_until = max(usage.held_until, until)
            return 0

        with self._editing:
            now = self._store.known_now()
            still_held = {key: instant for key, instant in self._held_until.items() if instant > now}
            self._held_until = still_held | {each.key: until for each in permits}
            list(self._edit(permits, hold))

    def return_and_unblock(self, ended: Collection[Permit]) -> None:
        """Returns unneeded permits to the store, and unblocks the jobs that there is room for."""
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
        # Quick jobs free their permits sooner than the next could be unblocked, so they get some extra.
        room = {
            usage.entry.key: room + 2 * sum(each.was_quick for each in group)
            for usage, group, room in stored
            if usage.blocked_since and room > 0
        }
        if exhausted := self._unblocker.unblock(room):
            self.review(self._store.read(KIND, exhausted))

    def recover(self, *, audit: bool = True) -> None:
        """Finishes what an outage left in this process and, now and then, what a crash left in any. Call it often."""
        self.return_and_unblock(())
        if audit and abs((now := self._store.now()) - self._audit_at) > _AUDIT_INTERVAL:
            self._audit_at = now
            self._audit()

    def sweep(self) -> int | None:
        """Finds room that opened as a rate's window moved or a worker crashed. Returns when to sweep next, if soon."""
        self.recover()
        now = self._store.now()
        coming = self._store.read_due(KIND, now + SECOND, 1)
        if not coming or (coming[0].due_at or 0) > now:
            return coming[0].due_at if coming else None
        self.review(self._store.read_due(KIND, now, PAGE))
        return now

    def review(self, entries: Iterable[Entry]) -> None:
        """Unblocks jobs for the room that these limits have, and notes which block none any more."""
        usages = self.usages_of(replace(entry, due_at=None) for entry in entries)
        holds_a_job = cache(self._holds_a_job)
        for usage in usages:
            usage.keep_workers(holds_a_job)
        with_room = [usage for usage in usages if usage.blocked_since and usage.room > 0]
        # Jobs never come for their permits if the code has dropped this limit, so the number doubles each time.
        exhausted = self._unblocker.unblock({each.entry.key: each.room << each.unused_sweeps for each in with_room})
        for usage in with_room:
            usage.unused_sweeps = min(usage.unused_sweeps + 1, PAGE.bit_length())
            if usage.entry.key in exhausted:
                usage.blocked_since, usage.unused_sweeps = None, 0
        self._store.swap([usage.to_entry() for usage in usages])

    def usages_of(self, entries: Iterable[Entry]) -> list[Usage]:
        now = self._store.now()
        usages = [Usage.of(entry, now) for entry in entries if not entry.key.startswith(OVERRIDE)]
        overrides = self._overrides_of(usages)
        for usage in usages:
            usage.follow_overrides(overrides)
        return usages

    def without_open_rates(self, permits: list[Permit]) -> list[Permit]:
        """For a drain that ignores rates. One that is set to 0 still holds its jobs."""
        overrides = self._overrides_of(permits)
        return [each for each in permits if not each.window or override_of(each, overrides) == 0]

    def unblock_rates(self) -> bool:
        """For such a drain too. Returns whether there may have been a job to unblock."""
        usages = self.usages_of(self._store.read(KIND))
        rates = {each.entry.key: 1 for each in usages if each.window and each.n and each.blocked_since}
        return len(self._unblocker.unblock(rates)) < len(rates)

    def _overrides_of(self, limits: Iterable[Permit | Usage]) -> dict[str, int]:
        return overrides_in(self._store.read(KIND, keys)) if (keys := override_keys(limits)) else {}

    def _audit(self) -> None:
        """Finds blocked jobs that nothing else would free.

        A worker may crash just after it has blocked them. One that was taken for dead may store a success that passes
        no turn on, when the followers that it counts on are blocked again.
        """
        keys, order_keys = self._keys_to_audit()
        if keys:
            known = [usage for usage in self.usages_of(self._store.read(KIND, keys)) if usage.blocked_since]
            self.review(usage.entry for usage in known if usage.entry.due_at is None and usage.room > 0)
            self._unblocker.unblock(dict.fromkeys(keys.difference(each.entry.key for each in known), PAGE))
        lines.pass_turns(self._store, self._updater, order_keys)

    def _keys_to_audit(self) -> Iterator[set[str]]:
        """The next few that block jobs: first of limits, then of lines."""
        ranges = {whole: (resume_at or whole[0], whole[1]) for whole, resume_at in self._audit_from.items()}
        heads = self._store.heads(list(ranges.values()), _KEYS_IN_AN_AUDIT)
        for whole, (start, end) in ranges.items():
            keys = [head.blocked_on or "" for head in heads if start <= head.key < end]
            self._audit_from[whole] = wait_keys.blocked_on(keys[-1])[1] if len(keys) == _KEYS_IN_AN_AUDIT else ""
            yield set(keys)

    def _is_known_full(self, wanted: Permit) -> bool:
        return not wanted.was_blocked and self._full_until.get(wanted.key, 0) > time.monotonic()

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
        def grant_in_order(usage: Usage, asking: list[Permit]) -> int:
            asking.sort(key=lambda each: not each.was_blocked)
            return _REFUSED if usage.is_starving and not asking[0].was_blocked else grant(usage, asking)

        for usage, asking, granted in self._edit(wanted, grant_in_order):
            if granted == _REFUSED:
                self._pool.refuse(asking)
            elif usage.window:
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
            usage.note_blocked()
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
            usage.note_blocked()
            usage.must_write = True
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
            firsts = [group[0] for group in left]
            entries = self._store.read(KIND, {each.key for each in firsts} | override_keys(firsts))
            now, overrides = self._store.now(), overrides_in(entries)
            usages = {entry.key: Usage.of(entry, now) for entry in entries if entry.key not in overrides}
            edits = []
            for first, group in zip(firsts, left, strict=True):
                usage = usages.setdefault(first.key, Usage(Entry(KIND, first.key, None), now, 0, first.window, {}))
                usage.follow_code(first)
                usage.follow_overrides(overrides)
                edits.append((usage, group, edit(usage, group)))
            swaps = [new for each in usages.values() if (new := each.to_entry()) != each.entry or each.must_write]
            lost = self._store.swap(swaps)
            if due := [entry.due_at for entry in swaps if entry.due_at and usages[entry.key].blocked_since]:
                self._wakeups.something_is_due_at(min(due))
            yield from (each for each in edits if each[0].entry.key not in lost)
            left = [group for group in left if group[0].key in lost]

    def _holds_a_job(self, worker: str) -> bool:
        return bool(self._store.count(Query(states=(PROCESSING,), owner=worker), cap=1))
