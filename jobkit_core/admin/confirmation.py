"""Keeps a bulk change to the jobs that a person confirmed, although jobs go on changing meanwhile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jobkit_core.model import history
from jobkit_core.model.job import ENQUEUED, FINISHED, PROCESSING, SCHEDULED, Job
from jobkit_core.model.times import to_datetime
from jobkit_core.stores.query import Query

_WAITING = {SCHEDULED, ENQUEUED}


class Confirmed(NamedTuple):
    """What a person agreed to change: at most so many `jobs`, of those that matched at `counted_at`."""

    jobs: int
    counted_at: int

    def among(self, jobs: Sequence[Job], query: Query) -> list[Job]:
        """Of jobs that match now, those that also matched when they were counted. In doubt, a job is left out."""
        return [job for job in jobs if _matched_at(job, query, self.counted_at)]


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
