"""Background loops that outlive their errors, and do not flood the log during an outage."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from jobkit_core.concurrency.threads import start_thread
from jobkit_core.logs import log
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.times import backoff

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_REMIND_AFTER = 60.0


class ErrorBackoff:
    """Logs the first of a series of errors, and then one a minute."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._failures = 0
        self._logged_at = 0.0

    def failed(self, error: BaseException) -> float:
        """Returns how long to pause before the next try."""
        if not self._failures or time.monotonic() - self._logged_at > _REMIND_AFTER:
            self._logged_at = time.monotonic()
            unexpected = None if isinstance(error, JobKitError) else error
            log.error("The worker's %s failed, and keeps trying: %s", self._activity, error, exc_info=unexpected)
        self._failures += 1
        return backoff(self._failures, _FIRST_PAUSE, _LONGEST_PAUSE)

    def succeeded(self) -> None:
        if self._failures:
            log.info("The worker's %s works again", self._activity)
            self._failures = 0


class BackgroundLoop:
    """Calls `step` again and again on a thread of its own. `step` returns how long to sleep unless woken."""

    def __init__(self, activity: str, step: Callable[[], float]) -> None:
        self._activity = activity
        self._step = step
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # a queue wakes its reader faster than an `Event` does
        self._thread: threading.Thread | None = None
        self.stopping = threading.Event()

    def start(self, set_up: Callable[[], object] = bool) -> None:
        """`set_up` runs first on the new thread."""
        self._thread = start_thread(self._activity, lambda: self._run(set_up))

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def stop(self) -> None:
        self.stopping.set()
        self._wakeups.put(None)

    def join(self, deadline: float) -> None:
        if self._thread:
            self._thread.join(max(0, deadline - time.monotonic()))

    def _run(self, set_up: Callable[[], object]) -> None:
        set_up()
        errors = ErrorBackoff(self._activity)
        while True:
            while not self._wakeups.empty():
                self._wakeups.get()
            if self.stopping.is_set():
                return
            try:
                pause = self._step()
            except BaseException as error:
                self.stopping.wait(errors.failed(error))
                continue
            errors.succeeded()
            if pause > 0:
                with suppress(Empty):
                    self._wakeups.get(timeout=pause)
