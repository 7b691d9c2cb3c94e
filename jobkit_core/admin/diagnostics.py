"""What keeps jobs from running, for people to put right. It reads samples, so a huge store costs no more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Literal

from jobkit_core.admin import undecodable
from jobkit_core.admin.queues import due_in, list_queues
from jobkit_core.admin.wording import counted
from jobkit_core.api.info import QueueInfo
from jobkit_core.backend import Backend
from jobkit_core.model.job import ENQUEUED, PROCESSING, SCHEDULED, Job
from jobkit_core.model.times import SECOND
from jobkit_core.model.transitions import LONGEST_UNSERVED_DELAY, MANY_INTERRUPTIONS
from jobkit_core.recurring.declarations import clashes
from jobkit_core.registry import Registry
from jobkit_core.stores.contract import PAGE, Store, pages, without_contents
from jobkit_core.stores.query import Order, Query
from jobkit_core.worker_registry import Registration

_DEEPEST = 2000
_SAMPLE = 200
_LATE = 60 * SECOND
_STALLED = 3 * SECOND

Kind = Literal[
    "unserved_queue",
    "paused_queue",
    "unknown_name",
    "isolated_job",
    "undecodable_jobs",
    "undecodable_schedules",
    "schedule_clash",
    "overdue_job",
    "interrupted_job",
    "late_jobs",
    "silent_worker",
    "stalled_worker",
]


@dataclass(frozen=True, slots=True)
class Finding:
    """`subject` is the queue, the job name, or the id of the job, schedule or worker. Of several, it is one."""

    kind: Kind
    subject: str
    message: str
    fix: str


def needs_attention(backend: Backend, tenant: str | None = None, *, thorough: bool = False) -> list[Finding]:
    """A tenant is told only of what holds up its own jobs. `thorough` reads far more than a sample."""
    store = backend.store
    members, now = backend.workers.members(), store.now()
    live = [member for member in members if member.heartbeat.expires_at >= now]
    queues = list_queues(backend, tenant, _DEEPEST)
    # In the order in which a job with an unknown name goes round, so that it is seen somewhere.
    waiting = [
        job
        for queue in queues
        if 0 < queue.depth < _DEEPEST
        for job in store.page(due_in(queue.name, tenant), _SAMPLE).jobs
    ]
    waiting += _isolated_in_deep_queues(backend, queues, live, tenant)
    if thorough:  # no index serves this, but jobs that no worker takes soon are the oldest of all
        waiting += store.page(Query(states=(ENQUEUED,), tenant=tenant, order=Order.OLDEST), _SAMPLE).jobs
    held = chain.from_iterable(pages(store, Query(states=(PROCESSING,), tenant=tenant)))
    running = [without_contents(job) for job in islice(held, PAGE)]
    soon = Query(states=(SCHEDULED,), tenant=tenant, due_by=now + LONGEST_UNSERVED_DELAY, order=Order.DUE)
    scheduled = store.page(soon, PAGE).jobs
    owners = {job.owner for job in running}
    visible = [each for each in members if tenant is None or each.id in owners]
    sampled = list({job.id: job for job in (*waiting, *running, *scheduled)}.values())
    return [
        *_stopped_queues(queues),
        *_unhandled_names(sampled, live, backend.registry),
        *_undecodable_jobs(undecodable.jobs(backend, tenant, [*waiting, *scheduled], thorough=thorough)),
        *_undecodable_schedules(undecodable.schedules(backend, tenant, thorough=thorough)),
        *(Finding("schedule_clash", *each) for each in (clashes(store, live) if tenant is None else ())),
        *_overdue(running),
        *_interrupted(sampled),
        *_late(store, replace(soon, due_by=now - _LATE), scheduled),
        *_silent([each for each in visible if each not in live], now),
        *_stalled([each for each in visible if each in live], now),
    ]


def _isolated_in_deep_queues(
    backend: Backend, queues: Sequence[QueueInfo], live: Sequence[Registration], tenant: str | None
) -> Iterator[Job]:
    """A deep queue is not sampled. Searching it is slow, so that is done only for names that no worker would take."""
    names = [name for name, job_type in backend.registry.by_name.items() if job_type.options.isolate]
    for queue in (each.name for each in queues if each.depth >= _DEEPEST):
        for name in names:
            if not any(member.profile.serves(queue) and name in member.profile.job_names for member in live):
                yield from backend.store.find(Query(states=(ENQUEUED,), queue=queue, name=name, tenant=tenant), 1)


def _stopped_queues(queues: Sequence[QueueInfo]) -> Iterator[Finding]:
    for queue in queues:
        name, jobs = queue.name, counted(queue.depth, "job", _DEEPEST)
        if queue.depth and not queue.workers:
            message = f"No worker serves the queue {name!r}, which holds {jobs}."
            yield Finding("unserved_queue", name, message, "Start a worker, or add this queue to one that runs.")
        if queue.paused:
            message = f"The queue {name!r} is paused, and holds {jobs}."
            yield Finding("paused_queue", name, message, "Resume it when its jobs may run.")


def _unhandled_names(jobs: Sequence[Job], live: Sequence[Registration], registry: Registry) -> Iterator[Finding]:
    for name, queue in sorted({(job.name, job.queue) for job in jobs if not job.is_batch}):
        serving = [member.profile for member in live if member.profile.serves(queue)]
        if any(name in profile.job_names for profile in serving):
            continue
        job_type = registry.by_name.get(name)
        if job_type and job_type.options.isolate:
            message = f"The jobs named {name!r} have isolate=True, and no `jobkit worker` takes them from {queue!r}."
            fix = "Start `jobkit worker` on that queue. A worker inside the app cannot run them."
            yield Finding("isolated_job", name, message, fix)
        elif serving:
            message = f"No worker on the queue {queue!r} has a handler for the job name {name!r}."
            fix = "Deploy its handler, or if the job was renamed, add the old name to @job(aliases=...)."
            if not job_type:
                fix += " If it has isolate=True, start `jobkit worker`."
            yield Finding("unknown_name", name, message, fix)


def _undecodable_jobs(groups: Sequence[undecodable.Group]) -> Iterator[Finding]:
    for each in groups:
        message = f"This app cannot decode {counted(each.size, 'waiting job')} named {each.name!r}. {each.reason}"
        fix = "Deploy code that can read them, or cancel them. A new field needs a default, and an old one must stay."
        yield Finding("undecodable_jobs", each.example, message, fix)


def _undecodable_schedules(groups: Sequence[undecodable.Group]) -> Iterator[Finding]:
    for each in groups:
        others = f" and {each.size - 1:,} more" if each.size > 1 else ""
        message = f"This app cannot decode the record of the schedule {each.example!r}{others}. {each.reason}"
        fix = "Call add_recurring again with the record as it is now, or remove the schedule."
        yield Finding("undecodable_schedules", each.example, message, fix)


def _overdue(running: Sequence[Job]) -> Iterator[Finding]:
    for job in running:
        if job.read_notes().get("overdue"):
            message = f"Job {job.id} ({job.name}) is overdue: it runs on past its timeout, on worker {job.owner}."
            fix = "A thread cannot be interrupted. Restart that worker. Then check ctx.cancelled, or use isolate=True."
            yield Finding("overdue_job", job.id, message, fix)


def _interrupted(jobs: Sequence[Job]) -> Iterator[Finding]:
    for job in jobs:
        if (times := job.read_notes().get("interruptions", 0)) >= MANY_INTERRUPTIONS:
            message = f"Job {job.id} ({job.name}) was interrupted by {times:,} shutdowns in a row."
            fix = "Run it under `jobkit worker` with a longer shutdown_timeout, or have the handler save checkpoints."
            yield Finding("interrupted_job", job.id, message, fix)


def _late(store: Store, late: Query, jobs: Sequence[Job]) -> Iterator[Finding]:
    if jobs and late.matches(jobs[0]):
        many = counted(store.count(late, PAGE), "job", PAGE)
        message = f"The time of {many} passed over a minute ago, and no worker has noticed."
        yield Finding("late_jobs", jobs[0].id, message, "Start a worker. Any worker makes scheduled jobs due.")


def _silent(members: Sequence[Registration], now: int) -> Iterator[Finding]:
    for member in members:
        message = f"Worker {member.id} has been silent for {(now - member.heartbeat.seen_at) // SECOND:,} s."
        fix = "Check its process and its way to the store. Another worker will take over its jobs."
        yield Finding("silent_worker", member.id, message, fix)


def _stalled(members: Sequence[Registration], now: int) -> Iterator[Finding]:
    for member in members:
        if member.stalled_since and (length := now - member.stalled_since) > _STALLED:
            message = f"Worker {member.id} has been stalled for {length // SECOND:,} s, and none of its jobs can go on."
            fix = "Native code in one of its jobs holds the interpreter lock. Give that job isolate=True."
            yield Finding("stalled_worker", member.id, message, fix)
