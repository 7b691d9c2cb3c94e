"""Enqueueing, written once for both managers."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

from jobkit_core.api.handler import current_job
from jobkit_core.concurrency.threads import Loops, blocking
from jobkit_core.enqueue.creator import Creator
from jobkit_core.enqueue.drafts import Draft, Terms, UnknownParent, check_terms
from jobkit_core.enqueue.outbox import Outbox
from jobkit_core.hooks.observers import Observers
from jobkit_core.model.errors import InvalidJob, StoreUnavailable
from jobkit_core.model.ids import new_ids
from jobkit_core.model.job import Job
from jobkit_core.registry import Registry
from jobkit_core.stores.contract import Store
from jobkit_core.workflows.settling import Workflows

log = logging.getLogger("jobkit")

KEYS = ("unique_key", "idempotency_key")
MAX_JOBS_AT_ONCE = 1_000_000
_is_unsettled = attrgetter("unsettled")


@dataclass(frozen=True, slots=True)
class Enqueuer:
    store: Store
    registry: Registry
    creator: Creator
    observers: Observers
    workflows: Workflows
    outbox: Outbox | None
    loops: Loops
    tenant: str | None = None
    correlation_id: str | None = None

    def terms(self, options: Mapping[str, Any]) -> Terms:
        tenant, correlation_id = self.tenant, self.correlation_id
        if running := current_job():
            tenant, correlation_id = tenant or running.tenant, correlation_id or running.correlation_id
        if not options:
            return Terms(tenant, correlation_id)
        try:
            return check_terms(tenant, correlation_id, **options)
        except TypeError as error:
            raise TypeError(str(error).replace(check_terms.__name__, "enqueue")) from None

    def draft(self, record: object, terms: Terms) -> Draft:
        return Draft.of(self.registry.of(record), record, terms)

    async def enqueue(self, record: object, options: dict[str, Any], on_loop: bool) -> str:
        session = options.pop("session", None)
        draft = self.draft(record, self.terms(options))
        return await self.submit([draft], session, on_loop) or draft.id

    async def enqueue_many(self, records: Iterable[object], options: dict[str, Any], on_loop: bool) -> list[str]:
        refuse_options(options, KEYS, "enqueue_many", "A key names one job, so use enqueue.")
        if hasattr(records, "model_fields_set") or not isinstance(records, Iterable):
            raise InvalidJob("enqueue_many takes a list of records. For one record, use enqueue.")
        session = options.pop("session", None)
        terms = self.terms(options)
        listed = list(islice(records, MAX_JOBS_AT_ONCE + 1))
        check_count(len(listed), "enqueue_many")
        ids = new_ids(len(listed))
        if listed:
            # Encoding many records would hold up an event loop.
            drafts = await blocking(on_loop and len(ids) > 100, self._drafts, ids, listed, terms)
            await self.submit(drafts, session, on_loop)
        return ids

    def _drafts(self, ids: list[str], records: list[object], terms: Terms) -> list[Draft]:
        job_type_of = self.registry.of
        drafts = []
        for job_id, record in zip(ids, records, strict=True):
            job_type = job_type_of(record)
            args, payload = job_type.codec.encode(record)
            drafts.append(Draft(job_id, job_type, record, args, payload, terms))
        return drafts

    async def submit(self, drafts: Sequence[Draft], session: object, on_loop: bool) -> str | None:
        """Stores all the drafts or none. Returns the id of the job that the first one's key matched."""
        creator = self.creator
        if self.registry.has_filters:
            await creator.filter(drafts, on_loop)
        if session is not None:
            # Imported late, so that SQLAlchemy's ORM loads only in programs that use it.
            from jobkit_core.enqueue.transactional import store_in_session

            return await store_in_session(self, drafts, session, self.tenant, on_loop)
        try:
            jobs = await creator.store(drafts, self.tenant, on_loop)
        except UnknownParent:
            if self.outbox is None or not await blocking(on_loop, self.outbox.catch_up):
                raise
            jobs = await creator.store(drafts, self.tenant, on_loop)
        if isinstance(jobs, str):
            return jobs
        await creator.announce(jobs, on_loop)
        if any(map(_is_unsettled, jobs)):
            await blocking(on_loop, self._settle, list(filter(_is_unsettled, jobs)))
        return None

    def _settle(self, jobs: list[Job]) -> None:
        try:
            self.workflows.settle(jobs)
        except StoreUnavailable as error:
            log.warning("The jobs are stored, and a worker will finish linking them: %s", error)


def check_count(jobs: int, what: str) -> None:
    if jobs > MAX_JOBS_AT_ONCE:
        raise InvalidJob(
            f"{what} takes at most {MAX_JOBS_AT_ONCE:,} jobs, as they are stored in one write. Split them."
        )


def refuse_options(options: Mapping[str, Any], refused: Iterable[str], verb: str, advice: str) -> None:
    for option in refused:
        if options.get(option) is not None:
            raise InvalidJob(f"{verb} does not take {option}. {advice}")
