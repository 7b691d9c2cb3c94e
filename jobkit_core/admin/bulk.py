"""Retry, cancel or delete every job that matches a query."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from jobkit_core.admin.scan import newest_pages, stretches
from jobkit_core.backend import Backend
from jobkit_core.model import history
from jobkit_core.model.job import ENQUEUED, FINISHED, PROCESSING, SCHEDULED, Job
from jobkit_core.model.times import to_datetime
from jobkit_core.stores.contract import PAGE
from jobkit_core.stores.query import Query

Action = Literal["retry", "cancel", "delete"]

_WAITING = {SCHEDULED, ENQUEUED}


class Confirmed(NamedTuple):
    """What a person agreed to change: at most so many `jobs`, of those that matched at `counted_at`."""

    jobs: int
    counted_at: int

    def among(self, jobs: Sequence[Job], query: Query) -> list[Job]:
        """Those of the query's present matches that were counted. A job is left out where that is in doubt."""
        return [job for job in jobs if _matched_at(job, query, self.counted_at)][: self.jobs]


def verb_for(backend: Backend, action: Action) -> Callable[[Sequence[Job], str | None], int]:
    actions = backend.actions
    return {"retry": actions.retry, "cancel": actions.cancel, "delete": actions.delete}[action]


def apply_to_matching(
    backend: Backend, action: Action, query: Query, *, actor: str | None = None, confirmed: Confirmed | None = None
) -> Iterator[tuple[int, int]]:
    """Yields for each page how many jobs matched, and how many of them changed.

    It goes once from the newest id to the oldest, so it meets no job twice and none that is made meanwhile.
    """
    store, apply = backend.store, verb_for(backend, action)
    began = store.now()
    for stretch in stretches(store, query):
        for page in newest_pages(store, stretch.query, PAGE):
            chosen = page
            if confirmed:
                chosen = confirmed.among(page, query)
                confirmed = confirmed._replace(jobs=confirmed.jobs - len(chosen))
            # A batch or a child may have been set going by an earlier page, and have failed again already.
            jobs = [job for job in chosen if action != "retry" or (job.finished_at or 0) <= began]
            yield len(chosen), apply(jobs, actor)


def _matched_at(job: Job, query: Query, instant: int) -> bool:
    if job.state in FINISHED:
        return (job.finished_at or 0) <= instant
    entries = history.parse(job.history)
    earlier = [entry.state.value for entry in entries if entry.at <= to_datetime(instant)]
    later = entries[len(earlier) :]
    # Becoming due and being claimed leave no history.
    entered_at = {ENQUEUED: job.run_at, PROCESSING: job.started_at}.get(job.state) or 0
    if not later and entered_at <= instant:
        return True
    if not earlier or earlier[-1] in FINISHED:
        return False
    if any(entry.error for entry in later) and not query.matches(replace(job, error=None)):
        return False
    possible_states = _WAITING if earlier[-1] in _WAITING else {earlier[-1]}
    return possible_states.issubset(query.every_state)
