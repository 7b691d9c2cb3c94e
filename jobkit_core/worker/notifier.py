"""Calls signal receivers and observing filters on a thread of their own, so that a slow one delays nothing stored."""

import sys
import time
from collections import deque
from collections.abc import Callable

from jobkit_core.concurrency.background_loop import BackgroundLoop
from jobkit_core.hooks.observers import deliver_later
from jobkit_core.logs import log

_SHORTEST_BACKLOG, _LONGEST_BACKLOG = 150, 6000  # jobs
_BACKLOG_SECONDS = 2.0
_IDLE = 60.0


class Notifier:
    def __init__(self) -> None:
        self._deliveries: deque[tuple[Callable[[], None], int]] = deque()
        self._most = _SHORTEST_BACKLOG
        self.loop = BackgroundLoop("notifier", self._deliver)

    @property
    def backlog(self) -> int:
        return sum(jobs for _, jobs in self._deliveries.copy())

    @property
    def room(self) -> int:
        """How many more jobs the worker may hold. It keeps the backlog short enough to deliver during a stop."""
        return self._most - self.backlog if self._deliveries else sys.maxsize

    def serve_this_thread(self) -> None:
        deliver_later.set(self._add)

    def close(self) -> None:
        self.loop.stop()
        if skipped := self.backlog:
            log.warning("The worker stops before its slow observers have heard of up to %d changes", skipped)

    def _add(self, delivery: Callable[[], None], jobs: int) -> None:
        self._deliveries.append((delivery, jobs))
        self.loop.wake()

    def _deliver(self) -> float:
        if not self._deliveries:
            return _IDLE
        (delivery, jobs), began = self._deliveries[0], time.monotonic()
        try:
            delivery()
        finally:
            self._deliveries.popleft()
        pace = jobs / max(time.monotonic() - began, 1e-6)
        self._most = int(min(_LONGEST_BACKLOG, max(_SHORTEST_BACKLOG, pace * _BACKLOG_SECONDS)))
        return 0
