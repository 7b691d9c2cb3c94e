"""The one path that creates jobs: filters, checks, the insert, and telling workers and observers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from operator import attrgetter

from pydantic_core import from_json

from jobkit_core.api.filters import CreatingEvent, Filter
from jobkit_core.api.options import check_priority
from jobkit_core.concurrency.group_commit import GroupCommit
from jobkit_core.concurrency.threads import blocking
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.enqueue.drafts import Draft, UnknownParent, check_headers
from jobkit_core.hooks.filters import FilterRunner
from jobkit_core.hooks.observers import Observers
from jobkit_core.model.errors import StoreUnavailable
from jobkit_core.model.job import FIELDS, Job, all_values
from jobkit_core.model.text import label, queue_name
from jobkit_core.stores.contract import NewJobs, Store
from jobkit_core.stores.query import Query

_MOST_IN_GROUP_COMMIT = 100  # drafts of one caller
_BETWEEN_ID_AND_RECORD = slice(1, FIELDS.index("args"))
_conditions = attrgetter("options.conditions")


class Creator:
    def __init__(self, store: Store, filters: FilterRunner, observers: Observers, wakeups: Wakeups) -> None:
        self._store = store
        self._filters = filters
        self._observers = observers
        self._wakeups = wakeups
        self._group_commit = GroupCommit(self._insert_together)

    async def filter(self, drafts: Sequence[Draft], on_loop: bool) -> None:
        """Runs `on_creating`, which may change the drafts or refuse them."""
        for job_type, run in groupby(drafts, attrgetter("job_type")):
            if self._filters.having(job_type, "on_creating"):
                await self._filters.call(job_type, "on_creating", partial(_run_on_creating, list(run)), on_loop)

    async def store(self, drafts: Sequence[Draft], tenant: str | None, on_loop: bool) -> list[Job] | str:
        """Returns the new jobs, or the id that a key matched. With a `tenant`, parents must belong to it."""
        first = drafts[0].options
        # An insert with a key may wait for a user's open transaction, and would hold up a group commit.
        alone = first.unique_key or first.idempotency_key or len(drafts) > _MOST_IN_GROUP_COMMIT
        try:
            if alone or any(map(_conditions, drafts)):
                return await blocking(on_loop, lambda: insert(self._store, drafts, tenant, self._store.now()))
            return await self._group_commit.ask(drafts, on_loop)
        except StoreUnavailable as error:
            raise StoreUnavailable(str(error), (draft.id for draft in drafts)) from None

    async def announce(self, jobs: Sequence[Job], on_loop: bool) -> None:
        self._wakeups.stored(jobs)
        if self._observers.watch_creation(jobs):
            await self._observers.created(jobs, on_loop)

    def _insert_together(self, calls: list[Sequence[Draft]]) -> list[list[Job]]:
        jobs = _jobs_of([*chain(*calls)], self._store.now())
        self._store.insert(jobs)
        if len(calls) == 1:
            return [jobs]
        in_order = iter(jobs)
        return [list(islice(in_order, len(drafts))) for drafts in calls]


def insert(into: NewJobs, drafts: Sequence[Draft], tenant: str | None, now: int) -> list[Job] | str:
    parents = {parent for draft in drafts if draft.options.conditions for parent in draft.options.conditions}
    if parents and (parents := parents - {draft.id for draft in drafts}):
        visible = {job.id for job in into.get(parents) if tenant in (None, job.tenant)}
        if unknown := sorted(parents - visible):
            raise UnknownParent(
                f"after names {unknown[0]}, but no such job is stored. It may have expired or been deleted, "
                "or its transaction may still be open; in that case pass the same session."
            )
    jobs = _jobs_of(drafts, now)
    first, options = jobs[0], drafts[0].options
    if first.has_key and (aliases := drafts[0].job_type.options.aliases):
        first.unique_key = _held_key(into, map(options.stored_unique_key, aliases)) or first.unique_key
        first.idempotency_key = _held_key(into, map(options.stored_idempotency_key, aliases)) or first.idempotency_key
    return into.insert(jobs) or jobs


def _jobs_of(drafts: Sequence[Draft], now: int) -> list[Job]:
    """Builds one job for each run of drafts with the same type and options, and copies it for the rest of the run."""
    first, shared = drafts[0], ()
    jobs = [first.job(now)]
    for draft in drafts[1:]:
        same_options = draft.options is first.options or draft.options == first.options
        if same_options and draft.job_type is first.job_type and not (draft.size or first.size):
            shared = shared or all_values(jobs[-1])[_BETWEEN_ID_AND_RECORD]
            jobs.append(Job(draft.id, *shared, draft.args, draft.payload))  # type: ignore[call-arg, arg-type]
        else:
            first, shared = draft, ()
            jobs.append(draft.job(now))
    return jobs


def _held_key(jobs: NewJobs, under_aliases: Iterable[str | None]) -> str | None:
    """A stored key includes the job's name. If a job holds it under an old name, the new job must use that form."""
    return next((key for key in under_aliases if key and jobs.find(Query(key=key), 1)), None)


def _run_on_creating(drafts: list[Draft], filters: list[Filter]) -> None:
    for draft in drafts:
        headers = from_json(draft.options.headers or "{}")
        name = draft.job_type.options.name
        event = CreatingEvent(draft.id, draft.record, headers, draft.queue, draft.priority, draft.options.tenant, name)
        for each in filters:
            each.on_creating(event)
        draft.options = replace(
            draft.options,
            headers=check_headers(event.headers),
            queue=queue_name(event.queue),
            priority=check_priority(event.priority),
            tenant=None if event.tenant is None else label(event.tenant, "tenant"),
        )
