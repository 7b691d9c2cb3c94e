"""Enqueueing, written once for both managers."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

from jobkit_core.client.backend import Backend
from jobkit_core.model.errors import InvalidJob, StoreUnavailable
from jobkit_core.model.handler import current_job
from jobkit_core.model.ids import new_ids
from jobkit_core.model.job import Job
from jobkit_core.pipeline.drafts import Draft, Terms, UnknownParent, check_terms
from jobkit_core.pipeline.interpreter import tuning
from jobkit_core.pipeline.threads import blocking

log = logging.getLogger("jobkit")

KEYS = ("unique_key", "idempotency_key")
MAX_JOBS_AT_ONCE = 1_000_000
_is_unsettled = attrgetter("unsettled")


@dataclass(frozen=True, slots=True)
class Enqueuer:
    backend: Backend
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
        return Draft.of(self.backend.catalog.of(record), record, terms)

    async def enqueue(self, record: object, options: dict[str, Any], on_loop: bool) -> str:
        session = options.pop("session", None)
        draft = self.draft(record, self.terms(options))
        return await self.store([draft], session, on_loop) or draft.id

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
            with tuning.for_jobs(len(listed)):
                # Encoding many records would hold up an event loop.
                await self.store(
                    await blocking(on_loop and len(ids) > 100, self._drafts, ids, listed, terms), session, on_loop
                )
        return ids

    def _drafts(self, ids: list[str], records: list[object], terms: Terms) -> list[Draft]:
        definition_of = self.backend.catalog.of
        drafts = []
        for job_id, record in zip(ids, records, strict=True):
            definition = definition_of(record)
            args, payload = definition.codec.encode(record)
            drafts.append(Draft(job_id, definition, record, args, payload, terms))
        return drafts

    async def store(self, drafts: Sequence[Draft], session: object, on_loop: bool) -> str | None:
        """Stores all the drafts or none. Returns the id of the job that the first one's key matched."""
        creator = self.backend.creator
        if self.backend.catalog.has_filters:
            await creator.filter(drafts, on_loop)
        if session is not None:
            # Imported late, so that SQLAlchemy's ORM loads only in programs that use it.
            from jobkit_core.client.transactional import store_in_session

            return await store_in_session(self.backend, drafts, session, self.tenant, on_loop)
        try:
            jobs = await creator.store(drafts, self.tenant, on_loop)
        except UnknownParent:
            if self.backend.outbox is None or not await blocking(on_loop, self.backend.outbox.catch_up):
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
            self.backend.workflows.settle(jobs)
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
