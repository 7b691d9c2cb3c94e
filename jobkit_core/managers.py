"""The managers. The async one reaches the same code as the sync one, through a thread."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from jobkit_core.admin.queues import list_queues, set_paused
from jobkit_core.admin.search import job_id_of, query_for
from jobkit_core.api.info import JobInfo, QueueInfo, RecurringInfo, WorkerInfo
from jobkit_core.api.managers import (
    AsyncJobManager,
    Batch,
    BatchOptions,
    BulkOptions,
    EnqueueOptions,
    JobFilters,
    JobManager,
)
from jobkit_core.api.recurring import Recurring
from jobkit_core.backend import Backend
from jobkit_core.concurrency.threads import run_now
from jobkit_core.enqueue.batch import OpenBatch
from jobkit_core.enqueue.enqueuer import Enqueuer
from jobkit_core.model.errors import InvalidJob, InvalidSchedule, JobKitError, JobNotFound, WaitTimeout
from jobkit_core.model.job import FINISHED, UNFINISHED, Job
from jobkit_core.model.text import label, queue_name
from jobkit_core.model.times import Duration, seconds
from jobkit_core.recurring.schedules import schedule_of
from jobkit_core.recurring.ticks import schedule_key
from jobkit_core.registry import batch_progress
from jobkit_core.stores.contract import PAGE
from jobkit_core.stores.query import Query

_FIRST_POLL, _LONGEST_POLL = 0.002, 0.25


class StoreManager(JobManager):
    def __init__(self, enqueuer: Enqueuer, backend: Backend) -> None:
        self.enqueuer = enqueuer
        self._backend = backend
        self._tenant = enqueuer.tenant

    def for_tenant(self, tenant: str) -> Self:
        scoped = label(tenant, "The tenant of for_tenant")
        if self._tenant not in (None, scoped):
            raise InvalidJob(f"This manager is limited to tenant {self._tenant!r}. Start from kit.jobs for another.")
        return type(self)(replace(self.enqueuer, tenant=scoped), self._backend)

    def in_job(self, tenant: str | None, correlation_id: str | None) -> Self:
        return type(self)(replace(self.enqueuer, tenant=tenant, correlation_id=correlation_id), self._backend)

    def enqueue(self, record: object, **options: Unpack[EnqueueOptions]) -> str:
        return run_now(self.enqueuer.enqueue(record, {**options}, False))

    def enqueue_many(self, records: Iterable[object], **options: Unpack[BulkOptions]) -> list[str]:
        return run_now(self.enqueuer.enqueue_many(records, {**options}, False))

    def batch(self, description: str | None = None, **options: Unpack[BatchOptions]) -> Batch:
        return OpenBatch(self.enqueuer, description, {**options})

    def get(self, id: str) -> JobInfo:
        return self._info(self._required(id))

    def wait(self, id: str, timeout: Duration | None = None) -> JobInfo:
        pauses = pauses_until(id, timeout)
        while not (info := self.if_finished(id)):
            time.sleep(next(pauses))
        return info

    def if_finished(self, id: str) -> JobInfo | None:
        job = self._required(id)
        return self._info(job) if job.state in FINISHED else None

    def find(
        self, *, limit: int | None = 100, before: str | None = None, **filters: Unpack[JobFilters]
    ) -> list[JobInfo]:
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidJob(f"limit must be a whole number of at least 0, or None for all, not {limit!r}.")
        query = self._query(before=before, **filters)
        found: list[JobInfo] = []
        while wanted := PAGE if limit is None else min(PAGE, limit - len(found)):
            page = self._backend.store.find(query, wanted)
            found += map(self._info, page)
            if len(page) < wanted:
                break
            query = replace(query, before=page[-1].id)
        return found

    def count(self, **filters: Unpack[JobFilters]) -> int:
        return self._backend.store.count(self._query(**filters))

    def cancel(self, id: str) -> bool:
        return bool(self._backend.actions.cancel(self._visible(id)))

    def retry(self, id: str) -> bool:
        return bool(self._backend.actions.retry(self._visible(id)))

    def delete(self, id: str) -> bool:
        return bool(self._backend.actions.delete(self._visible(id)))

    def pause_queue(self, name: str) -> None:
        set_paused(self._backend, self._shared_queue(name), True)

    def resume_queue(self, name: str) -> None:
        set_paused(self._backend, self._shared_queue(name), False)

    def queues(self) -> list[QueueInfo]:
        return list_queues(self._backend, self._tenant)

    def workers(self) -> list[WorkerInfo]:
        now = self._backend.store.now()
        return [member.info(now) for member in self._backend.workers.members()]

    def add_recurring(self, recurring: Recurring) -> None:
        self._backend.schedules.add(schedule_of(recurring, self._backend.registry, self._tenant, declared=False))

    def remove_recurring(self, id: str) -> bool:
        return self._backend.schedules.remove(self._schedule_key(id))

    def trigger_recurring(self, id: str) -> str:
        if schedule := self._backend.schedules.get(self._schedule_key(id)):
            return self._backend.firing.trigger(schedule)
        raise JobNotFound(f"There is no schedule {id!r}. list_recurring() shows those that exist.")

    def pause_recurring(self, id: str) -> bool:
        return self._backend.schedules.set_paused(self._schedule_key(id), True)

    def resume_recurring(self, id: str) -> bool:
        return self._backend.schedules.set_paused(self._schedule_key(id), False)

    def list_recurring(self) -> list[RecurringInfo]:
        return self._backend.schedules.list(self._tenant)

    def _query(self, **filters: object) -> Query:
        try:
            return query_for(self._tenant, **filters)
        except TypeError as error:
            raise TypeError(str(error).replace(query_for.__name__, "find")) from None

    def _visible(self, id: str) -> list[Job]:
        store, outbox = self._backend.store, self._backend.outbox
        jobs = store.get([job_id]) if (job_id := job_id_of(id)) else []
        if job_id and not jobs and outbox and outbox.catch_up():
            jobs = store.get([job_id])
        return [job for job in jobs if self._tenant in (None, job.tenant)]

    def _required(self, id: str) -> Job:
        if jobs := self._visible(id):
            return jobs[0]
        raise JobNotFound(
            f"There is no job {id!r:.80}. It may have expired or been deleted, or its transaction has not committed."
        )

    def _info(self, job: Job) -> JobInfo:
        if not job.is_batch:
            return self._backend.registry.info(job)
        unfinished = self._backend.store.count(Query(batch_id=job.id, states=UNFINISHED))
        return self._backend.registry.info(job, batch_progress(job, unfinished))

    def _shared_queue(self, name: str) -> str:
        if self._tenant is not None:
            raise JobKitError("Tenants share their queues, so a tenant's manager cannot pause one. Use kit.jobs.")
        return queue_name(name)

    def _schedule_key(self, id: str) -> str:
        return schedule_key(self._tenant, label(id, "A schedule's id", InvalidSchedule))


def pauses_until(job_id: str, timeout: Duration | None) -> Iterator[float]:
    """The pauses between looks at a job. Raises `WaitTimeout` in place of one that would come too late."""
    deadline = None if timeout is None else time.monotonic() + seconds(timeout, "timeout")

    def pauses() -> Iterator[float]:
        pause = _FIRST_POLL
        while deadline is None or time.monotonic() < deadline:
            yield pause if deadline is None else max(0, min(pause, deadline - time.monotonic()))
            pause = min(pause * 1.3, _LONGEST_POLL)
        raise WaitTimeout(
            f"Job {job_id} has not finished in time. Wait longer, or check that a worker serves its queue."
        )

    return pauses()


P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(
    verb: Callable[Concatenate[StoreManager, P], T],
) -> Callable[Concatenate["AsyncStoreManager", P], Coroutine[Any, Any, T]]:
    @wraps(verb)
    async def awaited(self: "AsyncStoreManager", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await asyncio.to_thread(verb, self._sync, *arguments, **keywords)

    return awaited


class AsyncStoreManager(AsyncJobManager):
    def __init__(self, sync: StoreManager) -> None:
        self._sync = sync

    def for_tenant(self, tenant: str) -> Self:
        return type(self)(self._sync.for_tenant(tenant))

    async def enqueue(self, record: object, **options: Unpack[EnqueueOptions]) -> str:
        return await self._sync.enqueuer.enqueue(record, {**options}, True)

    async def enqueue_many(self, records: Iterable[object], **options: Unpack[BulkOptions]) -> list[str]:
        return await self._sync.enqueuer.enqueue_many(records, {**options}, True)

    def batch(self, description: str | None = None, **options: Unpack[BatchOptions]) -> Batch:
        return self._sync.batch(description, **options)

    async def wait(self, id: str, timeout: Duration | None = None) -> JobInfo:
        pauses = pauses_until(id, timeout)
        while not (info := await asyncio.to_thread(self._sync.if_finished, id)):
            await asyncio.sleep(next(pauses))
        return info

    get = _in_thread(StoreManager.get)
    find = _in_thread(StoreManager.find)
    count = _in_thread(StoreManager.count)
    cancel = _in_thread(StoreManager.cancel)
    retry = _in_thread(StoreManager.retry)
    delete = _in_thread(StoreManager.delete)
    pause_queue = _in_thread(StoreManager.pause_queue)
    resume_queue = _in_thread(StoreManager.resume_queue)
    queues = _in_thread(StoreManager.queues)
    workers = _in_thread(StoreManager.workers)
    add_recurring = _in_thread(StoreManager.add_recurring)
    remove_recurring = _in_thread(StoreManager.remove_recurring)
    trigger_recurring = _in_thread(StoreManager.trigger_recurring)
    pause_recurring = _in_thread(StoreManager.pause_recurring)
    resume_recurring = _in_thread(StoreManager.resume_recurring)
    list_recurring = _in_thread(StoreManager.list_recurring)
