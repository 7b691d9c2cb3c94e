"""Background loops that outlive their errors, and do not flood the log during an outage."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from jobkit_core.model.errors import JobKitError
from jobkit_core.pipeline.threads import start_thread

log = logging.getLogger("jobkit")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_REMIND_AFTER = 60.0


class Trouble:
    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._logged_at: float | None = None
        self._pause = _FIRST_PAUSE

    def met(self, error: BaseException) -> float:
        """Returns how long to pause before the next try."""
        now = time.monotonic()
        if self._logged_at is None or now - self._logged_at > _REMIND_AFTER:
            self._logged_at = now
            explained = isinstance(error, JobKitError)
            log.error(
                "The worker's %s failed, and keeps trying: %s",
                self._activity,
                error,
                exc_info=not explained and error,
            )
        pause, self._pause = self._pause, min(self._pause * 2, _LONGEST_PAUSE)
        return pause

    def passed(self) -> None:
        if self._logged_at is not None:
            log.info("The worker's %s works again", self._activity)
            self._logged_at, self._pause = None, _FIRST_PAUSE


class Routine:
    """Calls `step` on a thread of its own. It returns how long to sleep unless woken."""

    def __init__(self, activity: str, step: Callable[[], float]) -> None:
        self._activity = activity
        self._step = step
        self._calls: SimpleQueue[None] = SimpleQueue()  # lighter than an event, and an idle worker's jobs wait on it
        self._thread: threading.Thread | None = None
        self.stopping = threading.Event()

    def start(self, set_up: Callable[[], object] = bool) -> None:
        """`set_up` runs first on the new thread."""
        self._thread = start_thread(self._activity, partial(self._run, set_up))

    def wake(self) -> None:
        if self._calls.empty():
            self._calls.put(None)

    def stop(self) -> None:
        self.stopping.set()
        self._calls.put(None)

    def join(self, deadline: float) -> None:
        if self._thread:
            self._thread.join(max(0, deadline - time.monotonic()))

    def _run(self, set_up: Callable[[], object]) -> None:
        set_up()
        trouble = Trouble(self._activity)
        while True:
            while not self._calls.empty():
                self._calls.get()
            if self.stopping.is_set():
                return
            try:
                pause = self._step()
            except BaseException as error:
                self.stopping.wait(trouble.met(error))
                continue
            trouble.passed()
            if pause > 0:
                with suppress(Empty):
                    self._calls.get(timeout=pause)
