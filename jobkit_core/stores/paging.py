"""Reads many jobs from a store a page at a time, so that memory stays bounded."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import TypeVar

from jobkit_core.model.job import Job
from jobkit_core.stores.contract import PAGE, PAGE_BYTES, Store, first_page, get_in_order, size_of_job
from jobkit_core.stores.query import Order, Query

T = TypeVar("T")

SMALL_JOB = 2000
"""A job of at most this many characters is small: limiting the number of such jobs bounds memory well enough."""

_MOST_BYTES_PER_CHARACTER = 8
_FEW = 4  # up to this many jobs are read without asking for their sizes


def may_be_full(claimed: Iterable[Job]) -> bool:
    """Whether a claim may have stopped at `PAGE_BYTES`, in which case its queue may hold more jobs."""
    return sum(map(size_of_job, claimed)) * _MOST_BYTES_PER_CHARACTER >= PAGE_BYTES


def pages(store: Store, query: Query, most: int = PAGE) -> Iterator[list[Job]]:
    """Every match, a page at a time. It goes through one state after another, as the indexes are ordered."""
    for states in [(state,) for state in query.states] if query.states else [query.states]:
        rest, expected = replace(query, states=states, order=Order.OLDEST), 0
        while True:
            jobs, resume = store.page(rest, most, expected)
            if jobs:
                yield jobs
            if resume is None:
                break
            rest, expected = replace(rest, after=resume), len(jobs)


def pages_by_id(store: Store, ids: Iterable[str]) -> Iterator[list[Job]]:
    """Those of the jobs that exist, in the order of the ids, a page at a time."""
    for some in in_pages(ids):
        sizes = store.sizes(some) if len(some) > _FEW else {}
        sized = ((job_id, sizes.get(job_id, 0)) for job_id in some)
        while page := first_page(sized, itemgetter(1))[0]:
            if jobs := get_in_order(store, [job_id for job_id, _ in page]):
                yield jobs


def without_contents(job: Job) -> Job:
    """A copy without the long fields, for a reader that gathers many pages. It must never be written back."""
    job = job.copy()
    job.args = job.history = ""
    job.payload = job.headers = job.result = job.error = None
    return job.noted(checkpoint=None) if job.notes else job


def in_pages(items: Iterable[T], size: int = PAGE) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, size)):
        yield page
