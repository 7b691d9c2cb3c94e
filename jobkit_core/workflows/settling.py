"""Settling: applies a job's change of state to its continuations, its batch and its line.

No counters are kept. A job whose change matters to others is stored with the flag `unsettled`. Settling reads the
current states, writes what follows from them, and clears the flag last. After a crash it is simply done again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice

from jobkit_core.limits import lines
from jobkit_core.model import transitions
from jobkit_core.model.job import AWAITING, CANCELLED, FAILED, PROCESSING, SMALL_JOB, SUCCEEDED, UNFINISHED, Job
from jobkit_core.stores import PAGE, Order, Query, Store
from jobkit_core.updater import Change, Transition, Updater, write
from jobkit_core.workflows import batches, conditions, waits

MAY_FOLLOW_PARENTS = (AWAITING, FAILED, CANCELLED)
_MOST_PENDING = 10 * PAGE  # the rest keep their flag, for maintenance
_MOST_LISTED = 8  # children in a parent's notes; beyond that, it takes a query for each parent to find them
_SAMPLE = 20  # parents
_MANY_MEMBERS = 100


class _Locked(Exception):
    """A row is locked by a user's transaction. What is left stays unsettled, for maintenance."""


class Workflows:
    def __init__(self, store: Store, updater: Updater) -> None:
        self._store = store
        self._updater = updater

    def settle(self, jobs: Iterable[Job]) -> None:
        """Settles those of the jobs that need it, and whatever follows from that."""
        _Settling(self._store, self._updater).run(jobs)

    def wake_receiver(self, job_id: str, topic: str) -> None:
        """After a message is stored. A job that suspends later finds it when it is settled."""

        def wake(job: Job) -> Job | None:
            return waits.wake(job, self._store.now()) if waits.topic_of(job) == topic else None

        self._updater.apply(self._store.get([job_id]), wake)

    def flag_batches(self, endings: list[Change]) -> tuple[list[Change], list[Job]]:
        """If many members of a batch are about to end, flags the batch and not them, which saves a write for each.

        Returns the endings to store, and the batches to settle afterwards. Those stay flagged while a member runs.
        """
        sizes = Counter(job.batch_id for job, _ in endings if job.batch_id)
        if not (crowded := [batch_id for batch_id, members in sizes.items() if members >= _MANY_MEMBERS]):
            return endings, []
        # A batch that has the flag is written too, so that a worker that is about to clear it loses its write.
        stored, _ = write(self._store, [(batch, _flagged(batch, True)) for batch in self._store.get(crowded)])
        flagged = {new.id: new for _, new in stored}
        endings = [(job, partial(_end_without_flag, end) if job.batch_id in flagged else end) for job, end in endings]
        return endings, list(flagged.values())

    def settle_leftovers(self, spare_finished_after: int | None = None) -> bool:
        """Settles a page of the jobs that still have the flag. Returns whether anything changed."""
        found = self._store.page(Query(unsettled=True, order=Order.OLDEST), PAGE).jobs
        if spare_finished_after is not None:  # their own worker is about to settle those
            found = [job for job in found if (job.finished_at or 0) < spare_finished_after]
        return _Settling(self._store, self._updater).run(found)


class _Settling:
    def __init__(self, store: Store, updater: Updater) -> None:
        self._store = store
        self._updater = updater
        self._pending: dict[str, Job | None] = {}  # a large job is read again when its turn comes
        self._writes = 0

    def run(self, jobs: Iterable[Job]) -> bool:
        self._add(jobs)
        while self._pending:
            turn = {job_id: self._pending.pop(job_id) for job_id in list(islice(self._pending, PAGE))}
            self._settle_unlocked([job for job in turn.values() if job])
            for page in self._store.pages_by_id([job_id for job_id, job in turn.items() if not job]):
                self._settle_unlocked([job for job in page if job.unsettled])
        return self._writes > 0

    def _add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.unsettled and (len(self._pending) < _MOST_PENDING or job.id in self._pending):
                self._pending[job.id] = job if job.characters <= SMALL_JOB else None

    def _settle_unlocked(self, page: list[Job]) -> None:
        try:
            self._settle(page)
        except _Locked:
            for job in page if len(page) > 1 else ():  # one locked row must not hold up the others
                self._settle_unlocked([job])

    def _settle(self, jobs: list[Job]) -> None:
        """Reviews the jobs themselves, then their children, their batches and their lines, and clears their flags."""
        # Checked before the review: after `flag_batches`, a member may end without setting a flag of its own.
        running = {job.id for job in jobs if job.is_batch and self._must_stay_flagged(job)}
        changed = self._review([job for job in jobs if job.notes or job.state == AWAITING or job.is_batch])
        jobs = [job for job in jobs if job.id not in changed]  # the changed ones are pending again
        self._cancel_children([job for job in jobs if job.state == CANCELLED and job.notes])
        parents = {job.id: job for job in jobs if job.notes and job.read_notes().get("watched")}
        for children in self._children(parents.values()):
            self._review([child for child in children if not self._still_waits(child, parents)], parents.values())
        self._review(self._store.get({job.batch_id for job in jobs if job.batch_id}), jobs)
        if not lines.pass_turns(self._store, self._updater, set(filter(None, map(lines.line_of, jobs)))):
            raise _Locked
        cleared, losers = write(self._store, [(job, _flagged(job, False)) for job in jobs if job.id not in running])
        self._writes += len(cleared)
        self._add(self._changed_since(losers))

    def _must_stay_flagged(self, batch: Job) -> bool:
        may_be_flagged = batch.state != SUCCEEDED and batch.read_notes().get("size", 0) >= _MANY_MEMBERS
        return may_be_flagged and bool(self._store.count(Query(batch_id=batch.id, states=(PROCESSING,)), cap=1))

    def _children(self, parents: Iterable[Job]) -> Iterator[list[Job]]:
        listed: set[str] = set()
        for parent in parents:
            if isinstance(watchers := parent.read_notes().get("watched"), list):
                listed.update(watchers)
            else:
                yield from self._store.pages(Query(parent_id=parent.id, states=MAY_FOLLOW_PARENTS))
        for page in self._store.pages_by_id(listed):
            yield [child for child in page if child.state in MAY_FOLLOW_PARENTS]

    def _still_waits(self, child: Job, changed: Mapping[str, Job]) -> bool:
        """Whether a sample of a child's many parents has an unfinished one. If so, the rest need not be read yet."""
        waits_for = child.read_notes().get("conditions") or {}
        if len(waits_for) < 2 * _SAMPLE or child.state != AWAITING:
            return False
        if not all(conditions.is_met(waits_for[each], changed[each]) for each in waits_for.keys() & changed):
            return False
        sample = list(waits_for)[:: -(len(waits_for) // _SAMPLE)]
        return any(parent.state in UNFINISHED for page in self._store.pages_by_id(sample) for parent in page)

    def _review(self, jobs: Sequence[Job], at_hand: Iterable[Job] = ()) -> set[str]:
        """Gives jobs the states that their parents and members call for. Returns the ids that this changed."""
        changed: set[str] = set()
        # Success is final, so such a job need not be read again.
        succeeded = {job.id: job for job in at_hand if job.state == SUCCEEDED} if jobs else {}
        members = Counter(job.batch_id for job in succeeded.values())
        while jobs:
            parents = self._watched_parents(jobs, succeeded)
            now = self._store.now()
            changes = [(job, new) for job in jobs if (new := self._reviewed(job, parents, members[job.id], now))]
            stored, losers = write(self._store, changes)
            self._writes += len(stored)
            self._add(self._updater.publish(stored))
            changed.update(new.id for _, new in stored)
            jobs = self._changed_since(losers)
        return changed

    def _changed_since(self, losers: Sequence[Job]) -> list[Job]:
        """Reads jobs again after their write lost. If one has not changed, its row must be locked."""
        versions = {job.id: job.version for job in losers}
        current = self._store.get(versions) if losers else []
        if any(job.version == versions[job.id] for job in current):
            raise _Locked
        return current

    def _watched_parents(self, jobs: Sequence[Job], known: Mapping[str, Job]) -> dict[str, Job]:
        """Reads the jobs' parents. Each is first noted as `watched`, so that any later change of it is settled too."""
        children: defaultdict[str, list[str]] = defaultdict(list)
        for job in filter(conditions.follows_parents, jobs):
            for parent_id in job.read_notes().get("conditions") or ():
                children[parent_id].append(job.id)
        for job in jobs:  # a job that waits in `steps.call` follows that step's batch
            if batch_id := waits.children_of(job):
                children[batch_id].append(job.id)
        at_hand = [known[each] for each in children if each in known]
        parents: dict[str, Job] = {}
        for page in chain([at_hand], self._store.pages_by_id(children.keys() - known)):
            while page:
                # A child may have a thousand parents, and only their states matter.
                parents.update((job.id, job if job.characters <= SMALL_JOB else job.without_contents()) for job in page)
                _, losers = write(self._store, [(job, new) for job in page if (new := _watched(job, children[job.id]))])
                for loser in losers:
                    del parents[loser.id]
                page = self._changed_since(losers)
        return parents

    def _reviewed(self, job: Job, parents: dict[str, Job], members_succeeded: int, now: int) -> Job | None:
        if waits.is_suspended(job):
            return waits.wake(job, now) if self._wait_is_over(job, parents) else None
        notes = job.read_notes()
        if job.is_batch and notes.get("cancel"):
            self._cancel_members(job, now)
        elif conditions.follows_parents(job):
            if held := conditions.held_by(job, parents):
                return conditions.hold(job, *held, now)
            if not job.is_batch or notes.get("conditions") or notes.get("ended_by_parent"):
                return conditions.release(job, now)
        if job.is_batch and job.state != SUCCEEDED:
            all_succeeded = members_succeeded == notes.get("size")
            members = SUCCEEDED if all_succeeded else batches.state_of_members(self._store, job, self._review)
            return batches.follow_members(job, members, now)
        return None

    def _wait_is_over(self, job: Job, parents: Mapping[str, Job]) -> bool:
        if topic := waits.topic_of(job):
            return bool(self._store.journal(job.id, waits.unread_on(topic), limit=1))
        batch = parents.get(waits.children_of(job) or "")
        return batch is None or batch.state not in UNFINISHED

    def _cancel_children(self, cancelled: list[Job]) -> None:
        if calls := {batch_id for job in cancelled for batch_id in (job.read_notes().get("calls") or {}).values()}:
            self._add(self._updater.apply(self._store.get(calls), partial(waits.abandon, now=self._store.now())))

    def _cancel_members(self, batch: Job, now: int) -> None:
        actor = batch.read_notes().get("cancelled_by")
        cancel = partial(transitions.cancel, now=now, actor=actor, reason=transitions.WITH_ITS_BATCH)
        swept = False
        while not swept:  # a member may move to a state that this pass has left behind
            swept = True
            for members in self._store.pages(Query(batch_id=batch.id, states=UNFINISHED)):
                if cancelled := self._updater.apply(members, cancel):
                    self._add(cancelled)
                    swept = False


def _watched(parent: Job, children: list[str]) -> Job | None:
    """The note lists the parent's children, or is `True` if they are too many."""
    watchers = parent.read_notes().get("watched") or []
    if not isinstance(watchers, list) or not (new := set(children).difference(watchers)):
        return None
    return parent.noted(watched=len(watchers) + len(new) > _MOST_LISTED or [*watchers, *new])


def _flagged(job: Job, unsettled: bool) -> Job:
    job = job.copy()
    job.unsettled = unsettled
    return job


def _end_without_flag(end: Transition, member: Job) -> Job | None:
    """It keeps the flag if more than its batch depends on it, or if it has suspended."""
    if (ended := end(member)) and ended.state != AWAITING and not member.order_key:
        notes = ended.read_notes()
        if not (notes.get("watched") or notes.get("calls")):
            ended.unsettled = member.unsettled
    return ended
