"""Wakes this process's workers without a trip through the store."""

from collections.abc import Iterable
from typing import Protocol

from jobkit_core.concurrency.forks import notice_fork, reset_after_fork
from jobkit_core.model.job import ENQUEUED, SCHEDULED, Job


class Sleeper(Protocol):
    def wake_for_jobs(self) -> None: ...

    def wake_at(self, instant: int) -> None: ...


class Wakeups:
    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._sleepers: list[Sleeper] = []

    @property
    def sleepers(self) -> list[Sleeper]:
        notice_fork()
        return self._sleepers

    def jobs_are_due(self) -> None:
        for sleeper in list(self.sleepers):
            sleeper.wake_for_jobs()

    def something_is_due_at(self, instant: int) -> None:
        for sleeper in list(self.sleepers):
            sleeper.wake_at(instant)

    def stored(self, jobs: Iterable[Job]) -> None:
        if not self._sleepers:
            return
        waiting = [job for job in jobs if job.state in (ENQUEUED, SCHEDULED)]
        if any(job.state == ENQUEUED for job in waiting):
            self.jobs_are_due()
        if later := [job.run_at for job in waiting if job.state == SCHEDULED]:
            self.something_is_due_at(min(later))
