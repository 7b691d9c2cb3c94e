"""Takes back the jobs of workers that are gone."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic_core import from_json

from jobkit_core.client.backend import Backend
from jobkit_core.model import retries, transitions
from jobkit_core.model.errors import JobTimeout
from jobkit_core.model.failure import ErrorInfo
from jobkit_core.model.job import FAILED, FINISHED, PROCESSING, Job
from jobkit_core.scheduling.roster import HEARTBEAT, PROFILE, Heartbeat
from jobkit_core.stores.contract import pages
from jobkit_core.stores.query import Query

if TYPE_CHECKING:
    from jobkit_core.worker.lease import Lease

log = logging.getLogger("jobkit")


def rescue_silent(backend: Backend, lease: "Lease") -> None:
    store, witness = backend.store, lease.witness
    asked_at, healthy_for = time.monotonic(), lease.healthy_for
    if not healthy_for:
        return
    entries = store.read(HEARTBEAT)
    silent = witness.silent_for_a_lease(entries, asked_at, healthy_for)
    silent -= store.swap([replace(entry, value=None) for entry in entries if entry.key in silent])
    for owner in silent:
        backend.roster.remove(PROFILE, owner)
    # An owner with no heartbeat has been judged: just now, or by a rescuer that died half-way.
    alive = tuple(entry.key for entry in entries if entry.key not in silent)
    for jobs in pages(store, Query(states=(PROCESSING,), not_owners=alive)):
        owners = {str(job.owner) for job in jobs}
        for owner in owners - {entry.key for entry in store.read(HEARTBEAT, owners)}:  # those joined meanwhile
            _rescue(backend, [job for job in jobs if job.owner == owner], not witness.was_stopping(owner))


def dismiss(backend: Backend, owner: str, *, crashed: bool) -> None:
    """For a worker that is known to run nothing any more: takes back its jobs, and strikes it off the roster."""
    if crashed:
        crashed = not any(Heartbeat.of(entry).stopping for entry in backend.store.read(HEARTBEAT, [owner]))
    for jobs in pages(backend.store, Query(states=(PROCESSING,), owner=owner)):
        _rescue(backend, jobs, crashed)
    for kind in (PROFILE, HEARTBEAT):
        backend.roster.remove(kind, owner)


def _rescue(backend: Backend, jobs: Sequence[Job], crashed: bool) -> None:
    store = backend.store
    now, owner = store.now(), jobs[0].owner
    tokens = {job.id: job.token for job in jobs}
    running = [job.id for job in jobs if job.read_notes().get("started")]

    def take_back(job: Job) -> Job | None:
        if job.token != tokens[job.id]:
            return None
        return _timed_out(backend, job, now) or transitions.rescue(job, now, crashed=crashed, running=running)

    if rescued := backend.recorder.apply(jobs, take_back):
        log.warning("Rescued %d jobs from %s", len(rescued), owner)
    for culprit in (job for job in rescued if job.state == FAILED):
        backend.recorder.apply(store.get(culprit.read_notes().get("crashed_with") or ()), transitions.acquit)
    _log_failures(jobs, rescued)
    backend.workflows.settle(rescued)


def _timed_out(backend: Backend, job: Job, now: int) -> Job | None:
    """An overdue attempt has failed however its process ended, or a job that always hangs would run for ever."""
    definition = backend.catalog.by_name.get(job.name)
    if not (definition and job.read_notes().get("overdue")):
        return None
    error = JobTimeout("The attempt ran past its timeout, and had not returned when its process ended.")
    return transitions.conclude(job, job.started_at or now, retries.after_failure(job, definition.options, error, now))


def _log_failures(before: Collection[Job], rescued: Collection[Job]) -> None:
    """Their own process could not, and error trackers listen to the log."""
    attempts = {job.id: job.attempts for job in before}
    for job in rescued:
        if job.error and (job.state == FAILED or job.attempts > attempts[job.id]):
            error, level = (
                ErrorInfo(**from_json(job.error)),
                logging.ERROR if job.state in FINISHED else logging.WARNING,
            )
            log.log(level, "Job %s %s failed with %s: %s", job.name, job.id, error.type, error.message)
