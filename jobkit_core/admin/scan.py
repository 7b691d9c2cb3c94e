"""Walks a query from the newest job back, in chunks, so that no single call reads a whole store.

No index serves a queue, an error type or a text. A chunk is a range of ids in which the indexed conditions
leave at most `CHUNK` jobs to test for the others.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from jobkit_core.admin.text_search import Meaning, meanings
from jobkit_core.model.ids import id_floor
from jobkit_core.model.job import ENQUEUED, Job
from jobkit_core.model.times import SECOND
from jobkit_core.registry import Registry
from jobkit_core.stores import PAGE, Order, Page, Query, Store

CHUNK = 20_000
_FIRST_WIDTH = 64 * SECOND
_STEP = 8
_USUALLY_FIT = 32  # jobs. A store first measures twice as many, so a list on a screen takes it one search


class Chunk(NamedTuple):
    """The next begins before `end`, which is `None` in the last."""

    query: Query
    end: str | None


class Found(NamedTuple):
    """There may be more before `resume_before`."""

    jobs: list[Job]
    resume_before: str | None = None
    timed_out: bool = False


class Counted(NamedTuple):
    """If time ran out, only the jobs after the id `stopped_at` are counted."""

    jobs: int
    stopped_at: str | None = None


class Scanner:
    """Unlike a store, it finds a text wherever a page would show it."""

    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry

    def search(self, query: Query, limit: int, seconds: float) -> Found:
        deadline = time.monotonic() + seconds
        jobs: list[Job] = []
        for page, resume in self.pages(query, limit + 1):
            if len(jobs := jobs + page) > limit:
                return Found(jobs[:limit], jobs[limit - 1].id)
            if resume and time.monotonic() > deadline:
                return Found(jobs, resume, timed_out=True)
        return Found(jobs)

    def count(self, query: Query, seconds: float, cap: int | None = None) -> Counted:
        deadline, jobs = time.monotonic() + seconds, 0
        for found, resume in self._counts(query, cap):
            jobs += found
            if cap and jobs >= cap:
                return Counted(cap)
            if resume and time.monotonic() > deadline:
                return Counted(jobs, resume)
        return Counted(jobs)

    def pages(self, query: Query, most: int = PAGE) -> Iterator[Page]:
        """Every match, newest first. A page may be empty, which gives the caller a chance to stop."""
        for chunk in self._chunks(query):
            for jobs, resume in self._pages(chunk.query, most):
                yield Page(jobs, resume or chunk.end)

    def is_literal(self, query: Query) -> bool:
        """Whether the store's own answer to the query is right."""
        return meanings(query, self._registry) == [Meaning(query)]

    def _counts(self, query: Query, cap: int | None) -> Iterator[tuple[int, str | None]]:
        if self.is_literal(query):
            return ((self._store.count(chunk.query, cap), chunk.end) for chunk in self._chunks(query))
        return ((len(jobs), resume) for jobs, resume in self.pages(query))

    def _pages(self, query: Query, most: int) -> Iterator[Page]:
        """It asks for one state at a time, as that is what indexes keep in order."""
        while True:
            parts = [replace(query, states=(state,)) for state in _states(query)] or [query]
            page = self._merged([each for part in parts for each in meanings(part, self._registry)], most)
            yield page
            if not page.resume:
                return
            query = replace(query, before=page.resume)

    def _merged(self, parts: Sequence[Meaning], most: int) -> Page:
        expected = min(most, _USUALLY_FIT)
        found = [(self._store.page(replace(query, order=Order.NEWEST), most, expected), test) for query, test in parts]
        # Beyond the end of one part's page, the other parts' jobs would come out of order.
        resume = max((page.resume for page, _ in found if page.resume), default="")
        jobs = {
            job.id: job for page, test in found for job in page.jobs if job.id >= resume and (not test or test(job))
        }
        ordered = sorted(jobs.values(), key=attrgetter("id"), reverse=True)
        return Page(ordered[:most], ordered[most - 1].id) if len(ordered) > most else Page(ordered, resume or None)

    def _newest(self, query: Query) -> Job | None:
        return next(chain.from_iterable(page.jobs for page in self._pages(query, 1)), None)

    def _chunks(self, query: Query) -> Iterator[Chunk]:
        """An id begins with its time. A chunk is a span of time, which narrows or widens to hold about `CHUNK` jobs."""
        query = replace(query, states=_states(query))
        rest = replace(query, queue=None, text=None, error_type=None, retried=False)
        is_a_backlog = query == Query(states=(ENQUEUED,), queue=query.queue)  # stores index these by their queue
        if rest == query or self._store.count(query if is_a_backlog else rest, CHUNK) < CHUNK:
            yield Chunk(query, None)
            return
        width, top = _FIRST_WIDTH, self._newest(rest)
        while top:
            rest = replace(rest, before=id_above(top.id))
            while True:
                after = max(id_floor(instant_of(top.id) - width).ljust(32, "0"), query.after or "")
                size = self._store.count(replace(rest, after=after), CHUNK)
                if size < CHUNK or not width:
                    break
                width //= _STEP
            within, rest = replace(query, before=rest.before, after=after), replace(rest, before=after)
            top = self._newest(rest)
            yield Chunk(within, after if top else None)
            width = max(1, int(width * min(_STEP**2, 0.7 * CHUNK / max(size, 1))))


def id_above(job_id: str) -> str:
    """As a query's `before`, it leaves out all that is newer than the job."""
    return f"{int(job_id, 16) + 1:032x}"


def id_below(job_id: str) -> str:
    """As a query's `after`, it leaves out all that is older than the job."""
    return f"{max(0, int(job_id, 16) - 1):032x}"


def instant_of(job_id: str) -> int:
    return int(job_id[: len(id_floor(0))], 16)


def _states(query: Query) -> tuple[str, ...]:
    """The indexes by tenant and by batch have the state before the id."""
    return tuple(query.every_state) if query.tenant or query.batch_id else query.states
