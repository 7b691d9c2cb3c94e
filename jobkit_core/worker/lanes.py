"""A worker's slots. Each is a lane that runs attempts one after another, on a thread or on the loop.

A lane moves over only when the next job needs the other side, so a run of like jobs costs no hand-off.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial

from jobkit_core.client.backend import Backend
from jobkit_core.pipeline.activation import NeedsLoop
from jobkit_core.pipeline.threads import run_now
from jobkit_core.worker.attempt import Attempt
from jobkit_core.worker.backlog import Backlog
from jobkit_core.worker.performer import Performer

log = logging.getLogger("jobkit")


class Lanes:
    def __init__(
        self,
        backend: Backend,
        performer: Performer,
        size: int,
        on_ended: Callable[[Attempt], None],
        on_hungry: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._performer = performer
        self._on_ended = on_ended
        self._on_hungry = on_hungry
        self._lock = threading.Lock()
        self.size = size
        self.busy = 0
        self.ready: deque[Attempt] = deque()
        self.low_water = 0
        self.backlog = Backlog()

    def offer(self, attempts: list[Attempt]) -> None:
        self.backlog.add_jobs(attempts)
        self.ready.extend(attempts)
        self._open()

    def reopen(self) -> None:
        """For lanes that closed while too many outcomes waited to be stored."""
        if self.ready:
            self._open()

    def take_back(self) -> list[Attempt]:
        """Removes the attempts that have not started."""
        return list(iter(self._pop, None))

    def _open(self, first: Attempt | None = None) -> None:
        """Each thread opens the next, so quick jobs are done before many come to fight for the interpreter."""
        while self.busy < self.size and not self.backlog.has_too_many_outcomes:
            with self._lock:
                if self.busy == self.size or not (attempt := self._pop()):
                    break
                self.busy += 1
            if not (self._send(attempt) and attempt.plan.needs_loop):
                break
        self._run_on_thread(first)

    def _pop(self) -> Attempt | None:
        try:
            return self.ready.popleft()
        except IndexError:
            return None

    def _send(self, attempt: Attempt) -> bool:
        """Moves the lane to where the attempt must run. If it cannot, the lane closes and the job is handed back."""
        try:
            if attempt.plan.needs_loop:
                loop = self._backend.loops.current()
                loop.call_soon_threadsafe(self._start_task, loop, attempt)
            else:
                self._backend.threads.submit(partial(self._open, attempt))
        except RuntimeError:  # the process can have no more threads, or the loop has closed
            log.exception("Job %s could not be started, and goes back to its queue", attempt.job.id)
            self._performer.postpone(attempt)
            with self._lock:
                self.busy -= 1
            self._on_ended(attempt)
            self._on_hungry()
            return False
        return True

    def _next(self, ended: Attempt) -> Attempt | None:
        ended.release_memory()
        self._on_ended(ended)
        outcome = ended.outcome
        may_be_large = outcome and (outcome.result or outcome.error or outcome.logs or ended.job.notes)
        if outcome and may_be_large and self.backlog.add_outcome(ended, outcome):
            with self._lock:
                self.busy -= 1
            self._on_hungry()
            return None
        if attempt := self._pop():
            if len(self.ready) == self.low_water:
                self._on_hungry()
            return attempt
        with self._lock:
            if not (attempt := self._pop()):
                self.busy -= 1
        self._on_hungry()
        return attempt

    def _run_on_thread(self, attempt: Attempt | None) -> None:
        perform = self._performer.perform
        while attempt:
            if attempt.plan.needs_loop:
                self._send(attempt)
                return
            try:
                Context().run(run_now, perform(attempt, False))
            except NeedsLoop:
                continue
            except BaseException:
                self._performer.recover(attempt)
            attempt = self._next(attempt)

    def _start_task(self, loop: asyncio.AbstractEventLoop, attempt: Attempt) -> None:
        # Not through the app's task factory: an eager one would run a whole backlog without letting the loop turn.
        attempt.lane = asyncio.Task(self._run_on_loop(loop, attempt), loop=loop, name="jobkit-job", context=Context())

    async def _run_on_loop(self, loop: asyncio.AbstractEventLoop, attempt: Attempt) -> None:
        try:
            await self._performer.perform(attempt, True)
        except GeneratorExit:
            raise
        except BaseException:
            self._performer.recover(attempt)
        attempt.lane = None
        if following := self._next(attempt):
            if following.plan.needs_loop:
                self._start_task(loop, following)
            else:
                self._send(following)
