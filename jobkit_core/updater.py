"""Version-checked updates of stored jobs. `Updater` also waits for locked rows, and tells workers and observers."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.hooks.observers import Observers
from jobkit_core.model.errors import StoreUnavailable
from jobkit_core.model.job import Job
from jobkit_core.stores.contract import Jobs, Store

Transition = Callable[[Job], Job | None]
Change = tuple[Job, Transition]
Changed = tuple[Job, Job]
"""A job before and after."""

LOCKED_PAUSE = 0.01


def write(jobs: Jobs, changes: Sequence[Changed]) -> tuple[list[Changed], list[Job]]:
    """Tries once. Returns what was stored, and the jobs whose write lost, as they were read."""
    lost = jobs.update([new for _, new in changes]) if changes else set()
    stored = [change for change in changes if change[0].id not in lost] if lost else list(changes)
    for _, new in stored:
        new.version += 1
    return stored, [old for old, _ in changes if old.id in lost] if lost else []


def reapply(jobs: Jobs, changes: Sequence[Change]) -> tuple[list[Changed], list[Change]]:
    """Stores each job's transition. If a write loses, it reads the job and applies it again. Jobs must be distinct.

    Returns what was stored, and the changes whose rows another transaction has locked.
    """
    stored: list[Changed] = []
    locked: list[Change] = []
    while changes:
        wanted = [(job, new) for job, transition in changes if (new := transition(job))]
        won, losers = write(jobs, wanted)
        stored += won
        if not losers:
            break
        transitions = {job.id: transition for job, transition in changes}
        tried = {old.id: (old, new) for old, new in wanted}
        changes = []
        for job in jobs.get([loser.id for loser in losers]):
            old, new = tried[job.id]
            if _had_landed(old, new, job):
                stored.append((old, job))
            else:
                (locked if job.version == old.version else changes).append((job, transitions[job.id]))
    return stored, locked


def _had_landed(old: Job, new: Job, found: Job) -> bool:
    """Whether `found` is this very write. After a lost reply a store repeats a write, which then loses to itself.

    The instant in the history shows who wrote it. A change of state with no history could be another writer's.
    """
    is_recognisable = new.history != old.history or new.state == old.state
    return is_recognisable and found == replace(new, version=old.version + 1)


class Updater:
    def __init__(self, store: Store, observers: Observers, wakeups: Wakeups, timeout: float) -> None:
        self._store = store
        self._observers = observers
        self._wakeups = wakeups
        self._timeout = timeout

    def apply(self, jobs: Iterable[Job], transition: Transition, *, wait: bool = True) -> list[Job]:
        """Returns the jobs that changed. Locked ones are waited for, or with `wait=False` left out."""
        changes: list[Change] = [(job, transition) for job in jobs]
        changed: list[Job] = []
        deadline = time.monotonic() + self._timeout
        while True:
            stored, changes = reapply(self._store, changes)
            changed += self.publish(stored)
            if not (changes and wait):
                return changed
            if time.monotonic() > deadline:
                raise StoreUnavailable(
                    f"Job {changes[0][0].id} is locked by an open transaction, such as one that enqueued "
                    "with its key. Try again when that has ended."
                )
            time.sleep(LOCKED_PAUSE)

    def publish(self, stored: Sequence[Changed]) -> list[Job]:
        jobs = [new for _, new in stored]
        self._wakeups.stored(jobs)
        self._observers.changed(stored)
        return jobs
