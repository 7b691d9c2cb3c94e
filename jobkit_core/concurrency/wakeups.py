"""Wakes this process's workers without a round trip to the store."""

from collections.abc import Collection
from typing import Protocol

from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.model.job import ENQUEUED, SCHEDULED, Job


class Listener(Protocol):
    def wake_for_jobs(self) -> None: ...

    def wake_at(self, instant: int) -> None: ...


class Wakeups(ForkAware):
    def after_fork(self) -> None:
        self._listeners: list[Listener] = []

    @property
    def listeners(self) -> list[Listener]:
        notice_fork()
        return self._listeners

    def jobs_are_due(self) -> None:
        for listener in list(self.listeners):
            listener.wake_for_jobs()

    def something_is_due_at(self, instant: int) -> None:
        for listener in list(self.listeners):
            listener.wake_at(instant)

    def stored(self, jobs: Collection[Job]) -> None:
        states = {job.state for job in jobs} if self._listeners else ()
        if ENQUEUED in states:
            self.jobs_are_due()
        if SCHEDULED in states:
            self.something_is_due_at(min(job.run_at for job in jobs if job.state == SCHEDULED))
