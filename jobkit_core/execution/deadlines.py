"""Stops attempts that run past their timeout. It has its own thread, which never waits for the store."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from jobkit_core.concurrency.threads import Threads
from jobkit_core.execution.attempt import Attempt, Stop

_LONGEST_SLEEP = 1.0


class SharedDeadlines(Protocol):
    """Deadlines that the supervisor can read while native code holds this process's interpreter lock."""

    def post(self, holder: object, job_id: str, deadline: float) -> None: ...

    def withdraw(self, holder: object) -> None: ...


class Deadlines:
    def __init__(self, threads: Threads, on_overdue: Callable[[], None], shared: SharedDeadlines | None) -> None:
        self._threads = threads
        self._on_overdue = on_overdue
        self._shared = shared
        self._changed = threading.Condition()
        self._deadlines: dict[Attempt, float] = {}
        self._wakes_at: float | None = None

    def watch(self, attempt: Attempt) -> None:
        """Raises `RuntimeError` if the process can have no more threads."""
        if not (timeout := attempt.plan.job_type.options.timeout):
            return
        deadline = time.monotonic() + timeout
        with self._changed:
            if self._wakes_at is None:
                self._threads.submit(self._enforce)
                self._wakes_at = deadline
            elif deadline < self._wakes_at:
                self._changed.notify()
            self._deadlines[attempt] = deadline
            if self._shared:
                self._shared.post(attempt, attempt.job.id, deadline)

    def forget(self, attempt: Attempt) -> None:
        with self._changed:
            self._deadlines.pop(attempt, None)
            if self._shared:
                self._shared.withdraw(attempt)

    def _enforce(self) -> None:
        with self._changed:
            while self._deadlines:
                now = time.monotonic()
                for attempt in [attempt for attempt, deadline in self._deadlines.items() if deadline <= now]:
                    del self._deadlines[attempt]
                    attempt.report({"overdue": True})
                    attempt.stop(Stop.TIMEOUT)
                    self._on_overdue()
                self._wakes_at = min([now + _LONGEST_SLEEP, *self._deadlines.values()])
                self._changed.wait(self._wakes_at - now)
            self._wakes_at = None
