"""Settling: applies jobs' effects on each other.

Nothing is counted. A job whose change matters to others is stored `unsettled`. Settling reads the
states as they are, writes what follows, and clears the flag last, so any crash only leaves it to do again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice

from jobkit_core.model import transitions
from jobkit_core.model.job import AWAITING, CANCELLED, FAILED, PROCESSING, SUCCEEDED, UNFINISHED, Job
from jobkit_core.stores.contract import PAGE, SMALL_JOB, Store, pages, pages_by_id, without_contents
from jobkit_core.stores.query import Order, Query
from jobkit_core.updater import Change, Transition, Updater, write
from jobkit_core.workflows import conditions

MAY_FOLLOW_PARENTS = (AWAITING, FAILED, CANCELLED)
_MOST_REMEMBERED = 10 * PAGE
_MOST_LISTED = 8  # children in a parent's notes; one read then serves a page of parents
_SAMPLE = 20
_MANY_MEMBERS = 100


class _Locked(Exception):
    """A row is locked by a user's transaction. What is left stays unsettled, for upkeep."""


class Workflows:
    def __init__(self, store: Store, updater: Updater) -> None:
        self._store = store
        self._updater = updater

    def settle(self, jobs: Iterable[Job]) -> None:
        """Settles those of the jobs that need it, and whatever follows from that."""
        settling = _Settling(self._store, self._updater)
        settling.remember(jobs)
        settling.run()

    def flag_batches(self, endings: list[Change]) -> tuple[list[Change], list[Job]]:
        """Flags a batch in place of its many members that are about to end, which spares each the clearing.

        Returns the endings to store, and the batches to settle afterwards. Those stay flagged while a member runs.
        """
        sizes = Counter(job.batch_id for job, _ in endings if job.batch_id)
        if not (crowded := [batch_id for batch_id, members in sizes.items() if members >= _MANY_MEMBERS]):
            return endings, []
        # One that is flagged is written too, so that whoever is about to clear it loses.
        stored, _ = write(self._store, [(batch, _flagged(batch, True)) for batch in self._store.get(crowded)])
        batches = {new.id: new for _, new in stored}
        spared = [(job, partial(_unflagged, end) if job.batch_id in batches else end) for job, end in endings]
        return spared, list(batches.values())

    def settle_leftovers(self, spare_finished_after: int | None = None) -> bool:
        """Settles a page of what others left, and returns whether that was progress."""
        found = self._store.page(Query(unsettled=True, order=Order.OLDEST), PAGE).jobs
        if spare_finished_after is not None:  # their own worker is about to
            found = [job for job in found if (job.finished_at or 0) < spare_finished_after]
        settling = _Settling(self._store, self._updater)
        settling.remember(found)
        settling.run()
        return settling.writes > 0


class _Settling:
    def __init__(self, store: Store, updater: Updater) -> None:
        self._store = store
        self._updater = updater
        self._pending: dict[str, Job | None] = {}  # a large job is read again when its turn comes
        self.writes = 0

    def remember(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.unsettled and (len(self._pending) < _MOST_REMEMBERED or job.id in self._pending):
                self._pending[job.id] = job if job.characters <= SMALL_JOB else None

    def run(self) -> None:
        while self._pending:
            turn = {job_id: self._pending.pop(job_id) for job_id in list(islice(self._pending, PAGE))}
            self._settle_unlocked([job for job in turn.values() if job])
            for page in pages_by_id(self._store, [job_id for job_id, job in turn.items() if not job]):
                self._settle_unlocked([job for job in page if job.unsettled])

    def _settle_unlocked(self, page: list[Job]) -> None:
        try:
            self._settle(page)
        except _Locked:
            for job in page if len(page) > 1 else ():  # one locked row must not hold up the others
                self._settle_unlocked([job])

    def _settle(self, jobs: list[Job]) -> None:
        # Asked first: a member that ends after the review below may leave no flag of its own.
        running = {job.id for job in jobs if job.is_batch and self._relies_on_its_flag(job)}
        changed = self._review([job for job in jobs if job.notes or job.state == AWAITING or job.is_batch])
        jobs = [job for job in jobs if job.id not in changed]  # those come round again as they now are
        parents = {job.id: job for job in jobs if job.notes and job.read_notes().get("watched")}
        for children in self._children(parents.values()):
            self._review([child for child in children if not self._still_waits(child, parents)], parents.values())
        self._review(self._store.get({job.batch_id for job in jobs if job.batch_id}), jobs)
        cleared, losers = write(self._store, [(job, _flagged(job, False)) for job in jobs if job.id not in running])
        self.writes += len(cleared)
        self.remember(self._changed_since(losers))

    def _relies_on_its_flag(self, batch: Job) -> bool:
        may_be_flagged = batch.state != SUCCEEDED and batch.read_notes().get("size", 0) >= _MANY_MEMBERS
        return may_be_flagged and bool(self._store.count(Query(batch_id=batch.id, states=(PROCESSING,)), cap=1))

    def _children(self, parents: Iterable[Job]) -> Iterator[list[Job]]:
        listed: set[str] = set()
        for parent in parents:
            if isinstance(watchers := _watchers(parent), list):
                listed.update(watchers)
            else:
                yield from pages(self._store, Query(parent_id=parent.id, states=MAY_FOLLOW_PARENTS))
        for page in pages_by_id(self._store, listed):
            yield [child for child in page if child.state in MAY_FOLLOW_PARENTS]

    def _still_waits(self, child: Job, changed: Mapping[str, Job]) -> bool:
        """Spares a child of many parents from reading them all as each one ends. One that is unfinished will tell."""
        waits_for = child.read_notes().get("conditions") or {}
        if len(waits_for) < 2 * _SAMPLE or child.state != AWAITING:
            return False
        if not all(conditions.is_met(waits_for[each], changed[each]) for each in waits_for.keys() & changed):
            return False
        sample = list(waits_for)[:: -(len(waits_for) // _SAMPLE)]
        return any(parent.state in UNFINISHED for page in pages_by_id(self._store, sample) for parent in page)

    def _review(self, jobs: Sequence[Job], at_hand: Iterable[Job] = ()) -> set[str]:
        """Brings jobs in line with their parents and members. Returns the ids that this changed."""
        changed: set[str] = set()
        # Success is final, so such a job need not be read again.
        succeeded = {job.id: job for job in at_hand if job.state == SUCCEEDED} if jobs else {}
        members = Counter(job.batch_id for job in succeeded.values())
        while jobs:
            parents = self._watched_parents(jobs, succeeded)
            now = self._store.now()
            verdicts = [(job, new) for job in jobs if (new := self._verdict(job, parents, members[job.id], now))]
            stored, losers = write(self._store, verdicts)
            self.writes += len(stored)
            self.remember(self._updater.publish(stored))
            changed.update(new.id for _, new in stored)
            jobs = self._changed_since(losers)
        return changed

    def _changed_since(self, losers: Sequence[Job]) -> list[Job]:
        versions = {job.id: job.version for job in losers}
        current = self._store.get(versions)
        if any(job.version == versions[job.id] for job in current):
            raise _Locked
        return current

    def _watched_parents(self, jobs: Sequence[Job], known: Mapping[str, Job]) -> dict[str, Job]:
        """Each parent is flagged before its state is trusted, so that any later change of it is settled."""
        children: defaultdict[str, list[str]] = defaultdict(list)
        for job in filter(conditions.follows_parents, jobs):
            for parent_id in job.read_notes().get("conditions") or ():
                children[parent_id].append(job.id)
        at_hand = [known[each] for each in children if each in known]
        parents: dict[str, Job] = {}
        for unflagged in chain([at_hand], pages_by_id(self._store, children.keys() - known)):
            while unflagged:
                parents.update((job.id, _kept(job)) for job in unflagged)
                flags = [(job, new) for job in unflagged if (new := _watched_by(job, children[job.id]))]
                losers = write(self._store, flags)[1]
                for loser in losers:
                    del parents[loser.id]
                unflagged = self._changed_since(losers)
        return parents

    def _verdict(self, job: Job, parents: dict[str, Job], members_succeeded: int, now: int) -> Job | None:
        notes = job.read_notes()
        if job.is_batch and notes.get("cancel"):
            self._cancel_members(job, now)
        elif conditions.follows_parents(job):
            if held := conditions.held_by(job, parents):
                return conditions.hold(job, *held, now)
            if not job.is_batch or notes.get("conditions") or notes.get("blocked"):
                return conditions.release(job, now)
        if job.is_batch and job.state != SUCCEEDED:
            members = SUCCEEDED if members_succeeded == notes.get("size") else self._members(job)
            return conditions.follow_members(job, members, now)
        return None

    def _cancel_members(self, batch: Job, now: int) -> None:
        swept = False
        while not swept:  # a member may move to a state that this pass has left behind
            swept = True
            for members in pages(self._store, Query(batch_id=batch.id, states=UNFINISHED)):
                if cancelled := self._updater.apply(members, lambda job: transitions.cancel(job, now)):
                    self.remember(cancelled)
                    swept = False

    def _members(self, batch: Job) -> str:
        """The counts are not one snapshot, so they are asked in an order that no race can mislead."""

        def any_in(*states: str) -> bool:
            return bool(self._store.count(Query(batch_id=batch.id, states=states), cap=1))

        if any_in(*UNFINISHED):
            return AWAITING
        if not any_in(FAILED, CANCELLED):
            return AWAITING if any_in(*UNFINISHED, FAILED, CANCELLED) else SUCCEEDED
        if batch.state == AWAITING:
            # A member that its parent's failure ended may be due to be re-armed.
            for members in pages(self._store, Query(batch_id=batch.id, states=(FAILED, CANCELLED))):
                self._review([member for member in members if conditions.follows_parents(member)])
            if any_in(*UNFINISHED) or not any_in(FAILED, CANCELLED):
                return AWAITING
        return FAILED


def _kept(parent: Job) -> Job:
    """A child may have thousands of parents, and only their states count."""
    return parent if parent.characters <= SMALL_JOB else without_contents(parent)


def _watchers(parent: Job) -> list[str] | bool:
    """The ids of its children, or `True` if there are too many to list."""
    return parent.read_notes().get("watched") or []


def _watched_by(parent: Job, children: list[str]) -> Job | None:
    watchers = _watchers(parent)
    if not isinstance(watchers, list) or not (new := set(children).difference(watchers)):
        return None
    return parent.noted(watched=len(watchers) + len(new) > _MOST_LISTED or [*watchers, *new])


def _flagged(job: Job, unsettled: bool) -> Job:
    job = job.copy()
    job.unsettled = unsettled
    return job


def _unflagged(end: Transition, member: Job) -> Job | None:
    if (ended := end(member)) and not (member.notes and _watchers(member)):
        ended.unsettled = member.unsettled
    return ended
