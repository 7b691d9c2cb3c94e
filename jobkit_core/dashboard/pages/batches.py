"""Batches, with their progress."""

from dataclasses import replace
from typing import NamedTuple

from jobkit_core.admin import scan
from jobkit_core.dashboard.forms import JobFilter, checked
from jobkit_core.dashboard.messages import Response
from jobkit_core.dashboard.pages.jobs import GLANCE
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.job import AWAITING, BATCH_NAME, CANCELLED, FAILED, SUCCEEDED, UNFINISHED, Job
from jobkit_core.stores.query import Query

_PAGE_SIZE = 25
_SEARCH = 1.2  # seconds, once someone has asked for older ones


class Members(NamedTuple):
    size: int
    unfinished: int
    failed: int
    cancelled: int

    @property
    def finished(self) -> int:
        return self.size - self.unfinished

    @property
    def succeeded(self) -> int:
        return max(0, self.finished - self.failed - self.cancelled)


def show(visit: Visit) -> Response:
    """One list for each state, so that an open batch shows first however old it is."""
    form = checked(JobFilter, visit.request.query)
    chosen, before = form.state.data, form.before.data or None
    query = Query(name=BATCH_NAME, tenant=visit.tenant, before=before)
    lists = {}
    for state in (AWAITING, FAILED, CANCELLED, SUCCEEDED):
        if chosen in ("", state):
            retrier = _SEARCH if chosen else GLANCE / 2
            found = scan.search(visit.store, replace(query, states=(state,)), _PAGE_SIZE, retrier)
            lists[state] = found, [(visit.backend.registry.info(job), members_of(visit, job)) for job in found.jobs]
    return visit.page("batches.html", lists=lists, chosen=chosen)


def members_of(visit: Visit, batch: Job) -> Members:
    def count(*states: str) -> int:
        return 0 if batch.state == SUCCEEDED else visit.store.count(Query(batch_id=batch.id, states=states))

    return Members(batch.read_notes().get("size", 0), count(*UNFINISHED), count(FAILED), count(CANCELLED))
