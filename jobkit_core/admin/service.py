"""The one service for reading and changing jobs, queues and schedules. It applies the tenant to every call."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Self

from jobkit_core.admin import backlog, scan, selection, statistics
from jobkit_core.admin.actions import Actions, Changes
from jobkit_core.admin.filters import job_id_of
from jobkit_core.admin.selection import APPLIES_TO, Action, Confirmed, Preview, as_shown, holder_of, is_reached
from jobkit_core.api.info import QueueInfo, RecurringInfo
from jobkit_core.api.recurring import Recurring
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.enqueue.outbox import Outbox
from jobkit_core.fairness import queues_in
from jobkit_core.limits.control import LimitControl
from jobkit_core.model.errors import JobKitError, JobNotFound
from jobkit_core.model.job import ENQUEUED, FAILED, SUCCEEDED, Job
from jobkit_core.model.text import queue_name
from jobkit_core.model.times import to_datetime
from jobkit_core.model.transitions import HOLDS_A_LINE
from jobkit_core.recurring.declarations import Clash, clashes
from jobkit_core.recurring.firing import Firing
from jobkit_core.recurring.schedules import Schedules, schedule_of
from jobkit_core.recurring.ticks import KIND, Schedule
from jobkit_core.registry import Registry
from jobkit_core.stores import PAGE, PAUSED_QUEUE, Entry, Order, Page, Query, Store, wait_keys
from jobkit_core.worker_registry import LostWorker, Registration, WorkerRegistry

_END_OF_TIME = 2**62
_BLOCKED_HEADS = 500


class Cause(NamedTuple):
    """Failed jobs of one name and error type. `key` is their `Job.cause`."""

    key: str
    jobs: int

    @property
    def holds_lines(self) -> bool:
        return self.key.startswith(HOLDS_A_LINE)


@dataclass(frozen=True, slots=True)
class Admin:
    """With a `tenant`, other tenants' jobs and schedules do not exist. A job's history names `actor` for a change."""

    registry: Registry
    workers: WorkerRegistry
    limits: LimitControl
    _store: Store
    _outbox: Outbox | None
    _actions: Actions
    _schedules: Schedules
    _firing: Firing
    _wakeups: Wakeups
    tenant: str | None = None
    actor: str | None = None

    def scoped(self, tenant: str | None, actor: str | None = None) -> Self:
        return replace(self, tenant=self.tenant or tenant, actor=actor)

    def now(self) -> int:
        return self._store.now()

    # Reading jobs

    def get(self, ids: Iterable[str | None]) -> list[Job]:
        """The jobs that exist, oldest first."""
        found = self._store.get(wanted) if (wanted := set(filter(None, ids))) else []
        return sorted((job for job in found if self.tenant in (None, job.tenant)), key=lambda job: job.id)

    def pages_by_id(self, ids: Iterable[str]) -> Iterator[list[Job]]:
        """As `get`, but a page at a time, which bounds memory."""
        for page in self._store.pages_by_id(ids):
            yield [job for job in page if self.tenant in (None, job.tenant)]

    def look_up(self, id: object) -> list[Job]:
        """The job with an id as a caller typed it, or none. It is found even if it is still in the outbox."""
        job_id = job_id_of(id)
        jobs = self.get([job_id])
        return self.get([job_id]) if job_id and not jobs and self._outbox and self._outbox.catch_up() else jobs

    def require(self, id: object) -> Job:
        if jobs := self.look_up(id):
            return jobs[0]
        raise JobNotFound(
            f"There is no job {id!r:.80}. It may have expired or been deleted, or its transaction has not committed."
        )

    def find(self, query: Query, limit: int) -> list[Job]:
        if self._scanner.is_literal(query):
            return self._store.find(self._own(query), limit)
        return self.search(query, limit, math.inf).jobs

    def page(self, query: Query, limit: int) -> Page:
        """As `find`, but large jobs make the page shorter, which bounds memory."""
        return self._store.page(self._own(query), limit)

    def oldest_first(self, query: Query, page_size: int = PAGE) -> Iterator[Job]:
        return chain.from_iterable(self._store.pages(self._own(query), page_size))

    def search(self, query: Query, limit: int, seconds: float) -> scan.Found:
        """As `find`, for conditions that no index serves. It stops after about `seconds`."""
        return self._scanner.search(self._own(query), limit, seconds)

    def count(self, query: Query, cap: int | None = None) -> int:
        if self._scanner.is_literal(query):
            return self._store.count(self._own(query), cap)
        return self.count_within(query, math.inf, cap).jobs

    def count_within(self, query: Query, seconds: float, cap: int | None = None) -> scan.Counted:
        """A batch's members count as its tenant's, as in its progress. Checking each would make Redis read them all."""
        is_of_members = replace(query, states=(), before=None) == Query(batch_id=query.batch_id)
        is_own_batch = self.tenant is not None and is_of_members and self.get([query.batch_id])
        return self._scanner.count(query if is_own_batch else self._own(query), seconds, cap)

    def count_members(self, batch: Job, *states: str) -> int:
        """`states` must not include succeeded, since such members may have expired."""
        return 0 if batch.state == SUCCEEDED else self._store.count(Query(batch_id=batch.id, states=states))

    def causes(self) -> list[Cause]:
        """Every cause of failure, the largest first."""
        causes = (Cause(*each) for each in self._store.causes(self.tenant).items())
        return sorted(causes, key=lambda cause: (-cause.jobs, cause.key))

    def latest_failures(self, cause: Cause | None, limit: int) -> list[Job]:
        return self.find(Query(states=(FAILED,), cause=cause.key if cause else None, order=Order.FAILED), limit)

    def backlogs(self, seconds: float, most_jobs: int) -> backlog.Backlogs:
        """Tenants are compared with each other, so a tenant is told of none."""
        if self.tenant is not None:
            return backlog.Backlogs([], False)
        return backlog.by_tenant(self._store, seconds, most_jobs)

    def attempts_over_time(self, series: statistics.Series, step: int, steps: int) -> statistics.Timeline:
        return statistics.over_time(self._store, self.tenant, series, step, steps)

    def statistics_by_name(self, hours: int) -> dict[str, statistics.NameStatistics]:
        return statistics.by_name(self._store, self.tenant, hours)

    # Changing jobs

    def offers(self, action: Action, job: Job) -> bool:
        """Whether the action suits the job, and would change something."""
        is_meant = job.state in APPLIES_TO[action] or job.is_batch or action == "cancel"
        return is_meant and self._can(action, job)

    def preview(self, action: Action, jobs: list[Job]) -> Preview:
        return selection.preview(self._store, action, [(jobs, None)], math.inf)

    def preview_matches(self, action: Action, query: Query, counted_at: int, seconds: float = math.inf) -> Preview:
        """What `apply_to_matches` would change, of the jobs that have matched since `counted_at`."""
        pages = self._scanner.pages(self._own(query), PAGE)
        shown = ((as_shown(jobs, query, counted_at), resume) for jobs, resume in pages)
        return selection.preview(self._store, action, shown, seconds)

    def apply(self, action: Action, jobs: Sequence[Job]) -> Changes:
        """Acts on jobs that were read through this service."""
        return self._actions.apply(action, jobs, self.actor)

    def apply_to_matches(self, action: Action, query: Query, confirmed: Confirmed | None = None) -> Iterator[Changes]:
        """Yields after each page what it has done so far.

        It goes once from the newest id to the oldest, so it meets no job twice and none that is made meanwhile.
        """
        began, changes, query = self.now(), Changes(), self._own(query)

        def chosen(jobs: list[Job]) -> list[Job]:
            if confirmed:  # the preview did not count those that the action cannot change
                jobs = [job for job in as_shown(jobs, query, confirmed.counted_at) if self._can(action, job)]
            # An earlier page may have restarted a batch or a child, which has failed again already.
            return [job for job in jobs if action != "retry" or (job.finished_at or 0) <= began]

        for page, _ in self._scanner.pages(query, PAGE):
            # Jobs are left to their holder if its turn will come. Changing them would take it out of the selection.
            holders = self.get(map(holder_of, page)) if self._scanner.is_literal(query) else []
            later = {each.id: each for each in chosen(list(filter(query.matches, holders))) if self._can(action, each)}
            jobs = [job for job in chosen(page) if not is_reached(action, job, later.get(holder_of(job) or ""))]
            room = max(0, confirmed.jobs - changes.tried) if confirmed else None
            yield (changes := changes + self.apply(action, jobs[:room]))

    def _can(self, action: Action, job: Job) -> bool:
        return selection.can(self._store, action, job)

    # Queues

    def queues(self, cap: int | None = None, include: Iterable[str] = ()) -> list[QueueInfo]:
        """A tenant sees only the queues that hold its jobs, since a queue's name may reveal another tenant.

        Depths are counted up to `cap`. Finding the oldest job reads a whole queue, so one that deep reports
        the job that is next in line instead, or none if it is paused or seen by a tenant.
        """
        paused = {entry.key for entry in self._store.read(PAUSED_QUEUE)}
        heads = self._oldest_heads()
        workers = self.workers.live()
        queues = []
        declared = {job_type.options.queue for job_type in self.registry.job_types}
        listed = paused.union(heads, include, *(each.profile.queues or () for each in workers))
        for name in sorted(listed | declared):
            due = Query(states=(ENQUEUED,), queue=name, order=Order.DUE)
            depth = self.count(due, cap)
            if depth == cap:
                oldest = heads.get(name) if self.tenant is None else None
            else:
                oldest = next((job.run_at for job in self.find(due, 1)), None) if depth else None
            if depth or (self.tenant is None and name in listed):
                serving = [each.id for each in workers if each.profile.serves(name)]
                queues.append(QueueInfo(name, depth, to_datetime(oldest) if oldest else None, name in paused, serving))
        return queues

    def is_paused(self, queue: str) -> bool:
        return bool(self._store.read(PAUSED_QUEUE, [queue]))

    def is_known_queue(self, name: str) -> bool:
        """Whether a job type names the queue or jobs wait in it. A tenant is never told."""
        declared = {job_type.options.queue for job_type in self.registry.job_types}
        return self.tenant is None and name in declared.union(self._oldest_heads())

    def _oldest_heads(self) -> dict[str, int]:
        """Each queue with enqueued jobs, and about when its next job became due. Few blocked jobs are looked at."""
        heads = [head for queue in queues_in(self._store, [wait_keys.ALL_READY]) for head in queue.heads]
        for blocked in (wait_keys.BLOCKED_BY_LIMITS, wait_keys.BLOCKED_IN_LINES):
            heads += self._store.heads([blocked], _BLOCKED_HEADS)
        return {head.queue: head.run_at for head in sorted(heads, key=lambda head: -head.run_at)}

    def set_queue_paused(self, name: str, paused: bool) -> None:
        if self.tenant is not None:
            raise JobKitError("Tenants share their queues, so a tenant's manager cannot pause one. Use kit.jobs.")
        name = queue_name(name)
        while bool(entries := self._store.read(PAUSED_QUEUE, [name])) != paused:
            version = entries[0].version if entries else 0
            self._store.swap([Entry(PAUSED_QUEUE, name, "true" if paused else None, version=version)])
        self._wakeups.jobs_are_due()

    # Workers

    def lost_workers(self) -> list[LostWorker]:
        """A tenant is told only of those that held its jobs, and only of those jobs."""
        lost = self.workers.lost()
        if self.tenant is None:
            return lost
        own = {job.id for page in self.pages_by_id({id for each in lost for id in each.job_ids}) for job in page}
        held = ((each, [job_id for job_id in each.job_ids if job_id in own]) for each in lost)
        return [each._replace(jobs=len(ids), job_ids=ids) for each, ids in held if ids]

    # Schedules

    def schedules(self) -> list[RecurringInfo]:
        return self._schedules.list(self.tenant)

    def schedule_page(self, after: str, limit: int) -> tuple[dict[str, RecurringInfo], str | None]:
        """Schedules by key, and the `after` of the next page if there is one."""
        return self._schedules.page(self.tenant, after, limit)

    def schedules_without_worker(self, live: Sequence[Registration]) -> Sequence[Schedule]:
        return self._schedules.without_worker(self.tenant, live)

    def schedule(self, key: str) -> Schedule | None:
        found = self._schedules.get(key)
        return found if found and self.tenant in (None, found.tenant) else None

    def added_schedules(self, limit: int | None) -> list[Schedule]:
        """Those that `add_recurring` stored. With a `limit`, only among so many that are due first."""
        entries = self._store.read_due(KIND, _END_OF_TIME, limit) if limit else self._store.read(KIND)
        return [each for each in map(Schedule.of, entries) if not each.declared and self.tenant in (None, each.tenant)]

    def schedule_clashes(self, live: Sequence[Registration]) -> list[Clash]:
        return clashes(self._store, live) if self.tenant is None else []

    def add_schedule(self, recurring: Recurring) -> None:
        self._schedules.add(schedule_of(recurring, self.registry, self.tenant, declared=False))

    def trigger_schedule(self, schedule: Schedule) -> str:
        return self._firing.trigger(schedule, self.actor)

    def set_schedule_paused(self, key: str, paused: bool) -> bool:
        return bool(self.schedule(key)) and self._schedules.set_paused(key, paused)

    def remove_schedule(self, key: str) -> bool:
        return bool(self.schedule(key)) and self._schedules.remove(key)

    def _own(self, query: Query) -> Query:
        return query if self.tenant is None else replace(query, tenant=self.tenant)

    @property
    def _scanner(self) -> scan.Scanner:
        return scan.Scanner(self._store, self.registry)
