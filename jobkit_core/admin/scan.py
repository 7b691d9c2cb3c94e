"""Walks a query from the newest job back, in chunks, so that no single call reads a whole store.

No index serves a name, a queue or a text. A chunk is a range of ids in which the indexed conditions
leave at most `CHUNK` jobs to test for the others.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from jobkit_core.model.ids import id_floor
from jobkit_core.model.job import Job
from jobkit_core.model.times import SECOND
from jobkit_core.stores import PAGE, Order, Query, Store

CHUNK = 20_000
_FIRST_WIDTH = 64 * SECOND
_STEP = 8


class Chunk(NamedTuple):
    """`size` is how many jobs it tests. The next begins before `end`, which is `None` in the last."""

    query: Query
    size: int
    end: str | None


class Found(NamedTuple):
    """There may be more before `resume_before`. If time ran out, `looked_at` says after how many jobs."""

    jobs: list[Job]
    resume_before: str | None = None
    looked_at: int | None = None


class Counted(NamedTuple):
    """If time ran out, only the jobs after the id `stopped_at` are counted."""

    jobs: int
    stopped_at: str | None = None


def search(store: Store, query: Query, limit: int, seconds: float) -> Found:
    deadline, looked_at = time.monotonic() + seconds, 0
    jobs: list[Job] = []
    for chunk in chunks(store, query):
        jobs += _newest(store, chunk.query, limit + 1 - len(jobs))
        looked_at += chunk.size
        if len(jobs) > limit:
            return Found(jobs[:limit], jobs[limit - 1].id)
        if chunk.end and time.monotonic() > deadline:
            return Found(jobs, chunk.end, looked_at)
    return Found(jobs)


def count(store: Store, query: Query, seconds: float, cap: int | None = None) -> Counted:
    deadline, jobs = time.monotonic() + seconds, 0
    for chunk in chunks(store, query):
        jobs += store.count(chunk.query, cap and cap - jobs)
        if jobs == cap:
            break
        if chunk.end and time.monotonic() > deadline:
            return Counted(jobs, chunk.end)
    return Counted(jobs)


def _newest(store: Store, query: Query, limit: int) -> list[Job]:
    return list(islice(chain.from_iterable(newest_pages(store, query, limit)), limit))


def newest_pages(store: Store, query: Query, most: int = PAGE) -> Iterator[list[Job]]:
    """Every match, newest first. It asks for one state at a time, as that is what indexes keep in order."""
    while True:
        parts = [replace(query, states=(state,)) for state in _states(query)] or [query]
        found = [store.page(replace(part, order=Order.NEWEST), most) for part in parts]
        # Beyond the end of one state's page, the other states' jobs would come out of order.
        resume = max((page.resume for page in found if page.resume), default="")
        jobs = {job.id: job for page in found for job in page.jobs if job.id >= resume}
        if len(ordered := sorted(jobs.values(), key=attrgetter("id"), reverse=True)) > most:
            ordered, resume = ordered[:most], ordered[most - 1].id
        if ordered:
            yield ordered
        if not resume:
            return
        query = replace(query, before=resume)


def chunks(store: Store, query: Query) -> Iterator[Chunk]:
    """An id begins with its time. A chunk is a span of time, which narrows or widens to hold about `CHUNK` jobs."""
    query = replace(query, states=_states(query))
    rest = replace(query, name=None, queue=None, text=None, error_type=None, retried=False)
    size = 0 if rest == query else store.count(rest, CHUNK)
    if size < CHUNK:
        yield Chunk(query, size, None)
        return
    width, top = _FIRST_WIDTH, _newest(store, rest, 1)
    while top:
        rest = up_to(rest, top[0])
        while True:
            after = max(id_floor(instant_of(top[0].id) - width).ljust(32, "0"), query.after or "")
            size = store.count(replace(rest, after=after), CHUNK)
            if size < CHUNK or not width:
                break
            width //= _STEP
        within, rest = replace(query, before=rest.before, after=after), replace(rest, before=after)
        top = _newest(store, rest, 1)
        yield Chunk(within, size, after if top else None)
        width = max(1, int(width * min(_STEP**2, 0.7 * CHUNK / max(size, 1))))


def up_to(query: Query, job: Job) -> Query:
    """Leaves out all that is newer than the job, so that the store need not look there again."""
    return replace(query, before=f"{int(job.id, 16) + 1:032x}")


def instant_of(job_id: str) -> int:
    return int(job_id[: len(id_floor(0))], 16)


def _states(query: Query) -> tuple[str, ...]:
    """The indexes by tenant and by batch have the state before the id."""
    return tuple(query.every_state) if query.tenant or query.batch_id else query.states
