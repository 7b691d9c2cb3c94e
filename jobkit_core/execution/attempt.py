"""One claim of one job: what the worker's threads share about it, from the claim until its end is stored."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from jobkit_core.concurrency.threads import Loops
from jobkit_core.execution.plans import Plan
from jobkit_core.limits import lines
from jobkit_core.limits.permits import Permit
from jobkit_core.model import transitions
from jobkit_core.model.job import Job, Notes
from jobkit_core.model.transitions import Outcome


class Stop(Enum):
    CANCEL = "The job was cancelled."
    TIMEOUT = "The attempt ran past its timeout."
    SHUTDOWN = "The worker is shutting down."
    LOST = "The worker lost its lease, and the job is no longer its own."


class PutBack(NamedTuple):
    """The end of an attempt that never ran. It leaves no history, and with no delay the job keeps its place."""

    now: int
    delay: int = 0
    blocked_on: str | None = None  # the limit that it waits for
    notes: Notes | None = None
    gives_up_turn: bool = False  # it was claimed behind another job of its line


class Completion(Protocol):
    """The session of `complete_in`. It is implemented apart, so that only programs that use it load SQLAlchemy."""

    session: object
    keeps_snapshot: bool

    async def commit(self, outcome: Outcome, on_loop: bool, loops: Loops) -> tuple[Job, Job]: ...

    async def roll_back(self, on_loop: bool, loops: Loops) -> None: ...


Ending = Outcome | PutBack
Decoded = tuple[Any, Sequence[Permit], BaseException | None]
"""A job's record and the permits that it needs, or else why they could not be made."""


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    job: Job
    plan: Plan
    start_by: float  # monotonic: until then its worker's lease is known to hold
    started_at: int | None = None
    ending: Ending | None = None

    # For limits, whose permits are reserved for a whole claim at once.
    decoded: Decoded | None = None
    permits: Sequence[Permit] = ()

    followers: "deque[Attempt] | None" = None  # claimed behind it in its line. See `worker/followers.py`

    # For stopping it from another thread.
    stop_reason: Stop | None = None
    saw_stop: bool = False  # the handler was told, so it may have left its work unfinished
    task: "asyncio.Task[Any] | None" = None
    is_cancellable: bool = False

    # What the handler has reported or asked for through its context.
    notes: Notes | None = None
    logs: deque[str] | None = None
    completion: Completion | None = None

    def owns(self, job: Job) -> bool:
        return job.token == self.job.token

    def end(self, job: Job) -> Job | None:
        """The transition that stores the ending. It does not apply to a job that has been claimed again."""
        ending = self.ending
        if job.token != self.job.token or ending is None:
            return None
        if isinstance(ending, Outcome):
            return transitions.conclude(job, self.started_at or ending.at, ending, bool(self.followers))
        job = job.noted(**ending.notes) if ending.notes else job
        job = lines.without_turn(job) if ending.gives_up_turn else job
        return transitions.put_back(job, ending.now, ending.delay, ending.blocked_on)

    @property
    def row_is_frozen(self) -> bool:
        """Whether a write of the job's row would make the commit of `complete_in` fail."""
        return bool((completion := self.completion) and completion.keeps_snapshot)

    def report(self, notes: Notes) -> None:
        self.notes = {**(self.notes or {}), **notes}

    def stop(self, reason: Stop) -> None:
        """Callable from any thread."""
        if self.stop_reason is None:
            self.stop_reason = reason
            if (task := self.task) and not task.get_loop().is_closed():
                task.get_loop().call_soon_threadsafe(self._cancel_task)

    def _cancel_task(self) -> None:
        if self.task and self.is_cancellable:
            self.saw_stop = True
            self.task.cancel()
