"""Workers, with the jobs that they hold."""

from collections import defaultdict
from itertools import chain, islice

from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.job import PROCESSING, Job
from jobkit_core.stores.contract import PAGE, pages, without_contents
from jobkit_core.stores.query import Query

_SHOWN = 10


def show(visit: Visit) -> Response:
    """A tenant sees only the workers that hold its jobs."""
    held: defaultdict[str | None, list[Job]] = defaultdict(list)
    running = chain.from_iterable(pages(visit.store, Query(states=(PROCESSING,), tenant=visit.tenant)))
    for job in islice(running, PAGE):
        held[job.owner].append(job if len(held[job.owner]) < _SHOWN else without_contents(job))
    now, info = visit.store.now(), visit.backend.registry.info
    workers = [
        (member.info(now), [info(job) for job in held[member.id][:_SHOWN]], len(held[member.id]))
        for member in visit.backend.workers.members()
        if visit.tenant is None or held[member.id]
    ]
    return visit.page("workers.html", workers=workers)
