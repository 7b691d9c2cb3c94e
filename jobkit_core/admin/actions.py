"""Cancel, retry, run early and delete: what each does to a job, its batch and its continuations."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import chain
from operator import add
from typing import Self

from jobkit_core.admin.selection import Action, can, members, only_passes_on, reached
from jobkit_core.enqueue.outbox import Outbox
from jobkit_core.model import transitions
from jobkit_core.model.job import FINISHED, PROCESSING, SCHEDULED, SUCCEEDED, Job
from jobkit_core.stores import Query, Store
from jobkit_core.updater import Updater
from jobkit_core.workflows import conditions
from jobkit_core.workflows.settling import MAY_FOLLOW_PARENTS, Workflows


@dataclass(frozen=True, slots=True)
class Changes:
    """What an action did. It is true if anything changed."""

    changed: int = 0  # the members of batches and the children of steps included
    stopping: int = 0  # those of the changed jobs that are still running, and were asked to stop
    refused: int = 0  # chosen jobs that the action could not change

    def __bool__(self) -> bool:
        return self.changed > 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other)))

    @property
    def tried(self) -> int:
        return self.changed + self.refused


class Actions:
    def __init__(self, store: Store, updater: Updater, workflows: Workflows, outbox: Outbox | None) -> None:
        self._outbox = outbox
        self._store = store
        self._updater = updater
        self._workflows = workflows

    def apply(self, action: Action, jobs: Sequence[Job], actor: str | None) -> Changes:
        """Takes up to a page of jobs."""
        verb = {"retry": self._retry, "run": self._run, "cancel": self._cancel, "delete": self._delete}[action]
        changed = verb([job for job in jobs if can(self._store, action, job)], actor)
        stopping = sum(state == PROCESSING for state in changed.values()) if action == "cancel" else 0
        passed_through = sum(job.id in changed and only_passes_on(action, job) for job in jobs)
        return Changes(len(changed) - passed_through, stopping, sum(job.id not in changed for job in jobs))

    # Each verb returns the ids of the jobs that it changed, with a state that tells whether the job is running.

    def _cancel(self, jobs: Sequence[Job], actor: str | None) -> dict[str, str]:
        # Settling cancels members and children, so that a crash cannot leave some out. Here they are only counted.
        others = {job.id: _states(chain.from_iterable(reached(self._store, "cancel", job))) for job in jobs}
        changed = self._updater.apply(jobs, partial(transitions.cancel, now=self._store.now(), actor=actor))
        self._workflows.settle(changed)
        return {key: state for job in changed for key, state in others[job.id].items()} | _states(changed)

    def _run(self, jobs: Sequence[Job], actor: str | None) -> dict[str, str]:
        now = self._store.now()
        changed = self._updater.apply(jobs, lambda job: _run_if_scheduled(job, now, actor))
        self._workflows.settle(changed)
        return _states(changed)

    def _retry(self, jobs: Sequence[Job], actor: str | None) -> dict[str, str]:
        retried: dict[str, str] = {}

        def retry(page: Sequence[Job]) -> None:
            rest = [job for job in page if job.id not in retried]
            changed = self._updater.apply(rest, partial(transitions.retry, now=self._store.now(), actor=actor))
            self._workflows.settle(changed)
            # A batch is reopened by its members, which go first: one that reopened before them would fail again.
            retried.update(_states([*changed, *(job for job in rest if job.is_batch)]))

        for batch in jobs:
            for page in members(self._store, "retry", batch) if batch.id not in retried else ():
                retry(page)
        retry(jobs)
        return retried

    def _delete(self, jobs: Sequence[Job], actor: str | None) -> dict[str, str]:
        """To its batch and its children, an unfinished job that is deleted counts as cancelled."""
        if self._outbox:  # an entry left by a relay that died would bring the job back
            self._outbox.forget(jobs)
        deleted: dict[str, str] = {}
        recorded: set[str] = set()
        while jobs:
            linked = [job for job in jobs if _is_linked(job)]
            now = self._store.now()
            ended = self._updater.apply(linked, partial(_cancel_unless_running, now=now, actor=actor))
            self._workflows.settle([*linked, *ended])
            released = [job for job in self._store.get([job.id for job in linked]) if job.state in FINISHED]
            self._record_losses([job for job in released if job.id not in recorded])
            recorded.update(job.id for job in released)
            deleted |= self._release_dependants(released)
            # Recording a loss has changed the batches among them.
            batches = self._store.get([job.id for job in released if job.is_batch])
            deletable = [job for job in jobs if not _is_linked(job)] + [job for job in released if not job.is_batch]
            deletable += [batch for batch in batches if batch.state in FINISHED]
            lost = self._store.delete(deletable) if deletable else set()
            deleted |= _states([job for job in deletable if job.id not in lost])
            as_read = {job.id: job for job in deletable}
            jobs = [job for job in self._store.get(lost) if _may_still_delete(as_read[job.id], job)]
        return deleted

    def _record_losses(self, jobs: Sequence[Job]) -> None:
        """A batch's state is read off its members, so it must remember those that are deleted without success."""
        losses = Counter(job.batch_id for job in jobs if job.batch_id and job.state != SUCCEEDED)

        def record(batch: Job) -> Job:
            return batch.noted(lost_member=batch.read_notes().get("lost_member", 0) + losses[batch.id])

        self._updater.apply(self._store.get(losses), record)

    def _release_dependants(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Before finished jobs are deleted, records their outcome on their children, and deletes their members."""
        deleted: dict[str, str] = {}
        for job in jobs:
            if job.read_notes().get("watched"):
                for children in self._store.pages(Query(parent_id=job.id, states=MAY_FOLLOW_PARENTS)):
                    self._workflows.settle(self._updater.apply(children, partial(_forget_if_met, parent=job)))
            for page in self._store.pages(Query(batch_id=job.id, states=FINISHED)) if job.is_batch else ():
                deleted |= self._release_dependants(page)
                current = self._store.get([member.id for member in page])
                lost = self._store.delete(current)
                deleted |= _states([member for member in current if member.id not in lost])
        return deleted


def _states(jobs: Iterable[Job]) -> dict[str, str]:
    return {job.id: job.state for job in jobs}


def _run_if_scheduled(job: Job, now: int, actor: str | None) -> Job | None:
    return transitions.retry(job, now, actor, "Run ahead of its time.") if job.state == SCHEDULED else None


def _may_still_delete(as_read: Job, job: Job) -> bool:
    """For a job whose delete lost to another write. It stays if it is locked, or has been started or retried."""
    was_retried = as_read.state in FINISHED and job.state not in FINISHED
    return job.version != as_read.version and job.state != PROCESSING and not was_retried


def _is_linked(job: Job) -> bool:
    notes = job.read_notes()
    return bool(job.batch_id or job.is_batch or job.order_key or notes.get("watched") or notes.get("calls"))


def _cancel_unless_running(job: Job, now: int, actor: str | None) -> Job | None:
    return None if job.state == PROCESSING else transitions.cancel(job, now, actor)


def _forget_if_met(child: Job, parent: Job) -> Job | None:
    waits_for = dict(child.read_notes().get("conditions") or {})
    if parent.id not in waits_for or not conditions.is_met(waits_for.pop(parent.id), parent):
        return None
    return child.noted(conditions=waits_for)
