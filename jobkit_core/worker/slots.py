"""A worker's slots. Each runs attempts one after another, on a thread or on the event loop.

A slot moves between the two only when its next job needs the other, so a run of like jobs costs no hand-off.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from functools import partial

from jobkit_core.concurrency.threads import Loops, Threads, run_now
from jobkit_core.execution.attempt import Attempt, Ending
from jobkit_core.execution.executor import Executor
from jobkit_core.logs import log
from jobkit_core.model.transitions import Outcome
from jobkit_core.worker.prefetch import Backlog


@dataclass(eq=False, repr=False)
class SlotPool:
    size: int
    _threads: Threads
    _loops: Loops
    _executor: Executor
    _complete: Callable[[Attempt], None]

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self.busy = 0
        self.ready: deque[Attempt] = deque()
        self.backlog = Backlog()
        self.low_water = 0
        self.on_room: Callable[[], None] = lambda: None  # a slot has closed, or `ready` is down to `low_water`

    def offer(self, attempts: list[Attempt]) -> None:
        self._executor.admission.reserve(attempts)
        self.backlog.add_jobs(attempts)
        self.ready.extend(attempts)
        self.open()

    def take_back(self) -> list[Attempt]:
        """Removes the attempts that have not started."""
        return list(iter(self._pop, None))

    def end(self, attempt: Attempt, ending: Ending) -> None:
        """Passes the attempt on to the completer."""
        attempt.ending, attempt.decoded, attempt.task = ending, None, None
        self._complete(attempt)

    def open(self) -> None:
        """Opens slots for the ready attempts, but only one on a thread. That thread opens the next.

        So quick jobs are done before many threads come to compete for the interpreter.
        """
        while self.busy < self.size and not self.backlog.has_too_many_outcomes:
            with self._lock:
                if self.busy == self.size or not (attempt := self._pop()):
                    return
                self.busy += 1
            if not (self._dispatch(attempt) and attempt.plan.needs_loop):
                return

    def _pop(self) -> Attempt | None:
        try:
            return self.ready.popleft()
        except IndexError:
            return None

    def _dispatch(self, attempt: Attempt) -> bool:
        """Moves the slot to where the attempt must run. If it cannot, the slot closes and the job is put back."""
        try:
            if attempt.plan.needs_loop:
                loop = self._loops.current()
                loop.call_soon_threadsafe(self._start_task, loop, attempt)
            else:
                self._threads.submit(partial(self._run_on_thread, attempt))
        except RuntimeError:  # the process can have no more threads, or the loop has closed
            log.exception("Job %s could not be started, and goes back to its queue", attempt.job.id)
            self.end(attempt, self._executor.admission.postpone())
            self._close_slot(unless_ready=False)
            return False
        return True

    def _next(self, ended: Attempt, ending: Ending) -> Attempt | None:
        """Ends the slot's attempt, and returns its next one."""
        self.end(ended, ending)
        if (
            type(ending) is Outcome
            and (ending.result or ending.error or ending.logs or ended.job.notes)
            and self.backlog.add_outcome(ended, ending)
        ):
            return self._close_slot(unless_ready=False)
        if not (attempt := self._pop()):
            return self._close_slot(unless_ready=True)
        if len(self.ready) == self.low_water:
            self.on_room()
        return attempt

    def _close_slot(self, *, unless_ready: bool) -> Attempt | None:
        with self._lock:  # or an attempt that was offered just now would find every slot busy, and none to take it
            if not (attempt := self._pop() if unless_ready else None):
                self.busy -= 1
        self.on_room()
        return attempt

    def _run_on_thread(self, attempt: Attempt | None) -> None:
        self.open()
        execute = self._executor.execute
        while attempt:
            attempt = self._next(attempt, Context().run(run_now, execute(attempt, False)))
            if attempt and attempt.plan.needs_loop:
                self._dispatch(attempt)
                return

    def _start_task(self, loop: asyncio.AbstractEventLoop, attempt: Attempt) -> None:
        # Not through the app's task factory: an eager one would run a whole backlog without letting the loop turn.
        attempt.task = asyncio.Task(self._run_on_loop(loop, attempt), loop=loop, name="jobkit-job", context=Context())

    async def _run_on_loop(self, loop: asyncio.AbstractEventLoop, attempt: Attempt) -> None:
        if following := self._next(attempt, await self._executor.execute(attempt, True)):
            if following.plan.needs_loop:
                self._start_task(loop, following)
            else:
                self._dispatch(following)
