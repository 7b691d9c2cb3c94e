"""One claim of one job, from the claim until its end is stored."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

from jobkit_core.model import transitions
from jobkit_core.model.filters import Filter
from jobkit_core.model.job import Job, Notes
from jobkit_core.model.transitions import Outcome
from jobkit_core.pipeline.recorder import Changed
from jobkit_core.scheduling.allowances import Allowance
from jobkit_core.worker.plans import Plan

if TYPE_CHECKING:
    from jobkit_core.pipeline.sessions import UserSession


class Stop(Enum):
    CANCEL = "The job was cancelled."
    TIMEOUT = "The attempt ran past its timeout."
    SHUTDOWN = "The worker is shutting down."
    LOST = "The worker lost its lease, and the job is no longer its own."


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    job: Job
    plan: Plan
    start_by: float  # monotonic: how long the lease of its claim is known to hold
    started_at: int | None = None
    record: Any = None
    result: Any = None
    error: BaseException | None = None
    shown_to_scope: BaseException | None = None
    note: str | None = None  # for the history
    outcome: Outcome | None = None
    put_back: tuple[int, int, str | None] | None = None  # now, delay, and the limit that it waits for
    committed: Changed | None = None  # by `complete_in`
    stop_reason: Stop | None = None
    saw_stop: bool = False  # the handler was told, so it may have left its work unfinished
    lane: "asyncio.Task[None] | None" = None  # a loop holds its tasks only weakly
    task: "asyncio.Task[Any] | None" = None  # set only while it is safe to cancel
    filters: Sequence[Filter] | None = None
    allowances: Sequence[Allowance] = ()
    session: "UserSession | None" = None
    notes: Notes | None = None  # reported while running
    notes_stored: Notes | None = None
    logs: deque[str] | None = None

    def owns(self, job: Job) -> bool:
        return job.token == self.job.token

    def end(self, job: Job) -> Job | None:
        """The transition that stores how this attempt ended. It is fenced by the claim's token."""
        if job.token != self.job.token:
            return None
        if self.outcome and self.started_at:
            return transitions.conclude(job, self.started_at, self.outcome)
        if self.put_back:
            return transitions.put_back(job.noted(**self.notes) if self.notes else job, *self.put_back)
        return None

    def hand_back(self) -> None:
        """Marks it to go back to its place in the queue, with no trace."""
        self.put_back = (self.job.run_at, 0, None)

    @property
    def row_is_frozen(self) -> bool:
        """Whether a write of the job's row would make the commit of `complete_in` fail."""
        return bool((session := self.session) and session.keeps_snapshot)

    def report(self, notes: Notes) -> None:
        self.notes = {**(self.notes or {}), **notes}

    def stop(self, reason: Stop) -> None:
        """Callable from any thread."""
        if self.stop_reason is None:
            self.stop_reason = reason
            if (task := self.task) and not task.get_loop().is_closed():
                task.get_loop().call_soon_threadsafe(self._cancel_task)

    def _cancel_task(self) -> None:
        if self.task:
            self.saw_stop = True
            self.task.cancel()

    def release_memory(self) -> None:
        """Drops the handler's objects, which the stored outcome does not need."""
        self.record = self.result = self.filters = None
        if self.error or self.shown_to_scope:
            _release_frames([self.error, self.shown_to_scope])
            self.error = self.shown_to_scope = None


def _release_frames(errors: list[BaseException | None]) -> None:
    """An exception and its frames refer to each other, so their locals would wait for the garbage collector."""
    seen = set()
    while errors:
        if (error := errors.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        for frame, _ in walk_tb(error.__traceback__):
            # A log handler may keep the traceback. Clearing a suspended generator would close it.
            if not frame.f_code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR):
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        BaseException.with_traceback(error, None)
        errors += (error.__cause__, error.__context__)
        if isinstance(error, BaseExceptionGroup):
            errors += error.exceptions
