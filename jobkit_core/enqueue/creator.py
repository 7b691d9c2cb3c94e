"""The one path that creates jobs: filters, checks, the write, and telling others."""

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
from jobkit_core.enqueue.drafts import Draft, UnknownParent, check_headers, jobs_of
from jobkit_core.hooks.filters import FilterRunner
from jobkit_core.hooks.observers import Observers
from jobkit_core.model.errors import StoreUnavailable
from jobkit_core.model.job import Job
from jobkit_core.model.text import label, queue_name
from jobkit_core.stores.contract import NewJobs, Store
from jobkit_core.stores.query import Query

_MOST_SHARED = 100
_conditions = attrgetter("terms.conditions")


class Creator:
    def __init__(self, store: Store, hooks: FilterRunner, observers: Observers, wakeups: Wakeups) -> None:
        self._store = store
        self._hooks = hooks
        self._observers = observers
        self._wakeups = wakeups
        self._shared = GroupCommit(self._insert_together)

    async def filter(self, drafts: Sequence[Draft], on_loop: bool) -> None:
        """Runs `on_creating`, which may change the drafts or refuse them."""
        for job_type, run in groupby(drafts, attrgetter("job_type")):
            if self._hooks.having(job_type, "on_creating"):
                await self._hooks.call(job_type, "on_creating", partial(_creating, list(run)), on_loop)

    async def store(self, drafts: Sequence[Draft], seen_by: str | None, on_loop: bool) -> list[Job] | str:
        """Returns the new jobs, or the id that a key matched. `seen_by` is the tenant that names parents."""
        first = drafts[0].terms
        # A key may wait on a user's open transaction, and would hold up the other callers.
        alone = first.unique_key or first.idempotency_key or len(drafts) > _MOST_SHARED
        try:
            if alone or any(map(_conditions, drafts)):
                return await blocking(on_loop, self._insert_alone, drafts, seen_by)
            return await self._shared.ask(drafts, on_loop)
        except StoreUnavailable as error:
            raise StoreUnavailable(str(error), (draft.id for draft in drafts)) from None

    async def announce(self, jobs: Sequence[Job], on_loop: bool) -> None:
        self._wakeups.stored(jobs)
        if self._observers.watch_creation(jobs):
            await self._observers.created(jobs, on_loop)

    def _insert_together(self, calls: list[Sequence[Draft]]) -> list[list[Job]]:
        jobs = jobs_of([*chain(*calls)], self._store.now())
        self._store.insert(jobs)
        if len(calls) == 1:
            return [jobs]
        in_order = iter(jobs)
        return [list(islice(in_order, len(drafts))) for drafts in calls]

    def _insert_alone(self, drafts: Sequence[Draft], seen_by: str | None) -> list[Job] | str:
        return insert(self._store, drafts, seen_by, self._store.now())


def insert(into: NewJobs, drafts: Sequence[Draft], seen_by: str | None, now: int) -> list[Job] | str:
    parents = {parent for draft in drafts if draft.terms.conditions for parent in draft.terms.conditions}
    if parents and (parents := parents - {draft.id for draft in drafts}):
        visible = {job.id for job in into.get(parents) if seen_by in (None, job.tenant)}
        if unknown := sorted(parents - visible):
            raise UnknownParent(
                f"after names {unknown[0]}, but no such job is stored. It may have expired or been deleted, "
                "or its transaction may still be open; in that case pass the same session."
            )
    jobs = jobs_of(drafts, now)
    first, terms = jobs[0], drafts[0].terms
    if first.has_key and (aliases := drafts[0].job_type.options.aliases):
        first.unique_key = _held_key(into, map(terms.stored_unique_key, aliases)) or first.unique_key
        first.idempotency_key = _held_key(into, map(terms.stored_idempotency_key, aliases)) or first.idempotency_key
    return into.insert(jobs) or jobs


def _held_key(jobs: NewJobs, under_aliases: Iterable[str | None]) -> str | None:
    """A stored key includes the job's name, so a job from before a rename holds it in another form.

    The new job asks for that form. The store then matches and locks the holder as it does for any key.
    """
    return next((key for key in under_aliases if key and jobs.find(Query(key=key), 1)), None)


def _creating(drafts: list[Draft], filters: list[Filter]) -> None:
    for draft in drafts:
        headers = from_json(draft.terms.headers or "{}")
        name = draft.job_type.options.name
        event = CreatingEvent(draft.id, draft.record, headers, draft.queue, draft.priority, draft.terms.tenant, name)
        for each in filters:
            each.on_creating(event)
        draft.terms = replace(
            draft.terms,
            headers=check_headers(event.headers),
            queue=queue_name(event.queue),
            priority=check_priority(event.priority),
            tenant=None if event.tenant is None else label(event.tenant, "tenant"),
        )
