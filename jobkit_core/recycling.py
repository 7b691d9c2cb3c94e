"""Keeps requests from waiting for jobs when a web server replaces its process."""

import math
import select
import socket
import time
from collections.abc import Callable, Iterable
from threading import Thread

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.concurrency.threads import start_thread
from jobkit_core.execution.attempt import Attempt
from jobkit_core.logs import log
from jobkit_core.servers import Server, find_server, sockets_left_unserved
from jobkit_core.worker.running import RunningWorker

_POLL_INTERVAL = 0.05
_MAX_WAIT = 0.5  # how long a request that no process serves may wait for a job to end


class Recycling(ForkAware):
    """There is one for the process, since a server knows nothing of the apps and kits in it."""

    def after_fork(self) -> None:
        self._workers: set[RunningWorker] = set()
        self._sockets: list[int] = []
        self._waiting_since: float | None = None
        self._watcher: Thread | None = None
        self._is_recycling = False

    def add(self, workers: Iterable[RunningWorker], gunicorn_worker: object) -> None:
        self._workers.update(workers)
        # Copies, as a server closes its own before it stops the app.
        self._sockets = self._sockets or [socket.dup(each) for each in sockets_left_unserved()]
        if not self._watcher and (server := find_server(gunicorn_worker)) and server.has_limit():
            self._watcher = start_thread("recycling", lambda: self._recycle_between_jobs(server))

    def remove(self, workers: Iterable[RunningWorker]) -> None:
        self._workers.difference_update(workers)
        while self._sockets and not self._workers:
            socket.close(self._sockets.pop())

    def holds_up_requests(self) -> bool:
        """Whether a stop must end its grace now, and hand its jobs back."""
        if not (self._is_recycling or (self._sockets and select.select(self._sockets, [], [], 0)[0])):
            self._waiting_since = None
            return False
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since > _MAX_WAIT

    def _recycle_between_jobs(self, server: Server) -> None:
        """The process serves requests throughout. It claims jobs for as long as it can, as a request may await one."""
        _wait_until(server.take_limit())
        if not self._wait_for_jobs(_MAX_WAIT):
            log.info("This process has reached its limit of requests, and is replaced once its jobs have ended")
            self._wait_for_jobs()
            if not self._wait_for_jobs(_MAX_WAIT):  # long jobs follow one another
                for worker in self._workers.copy():
                    worker.stop_claiming()
                _wait_until(lambda: not self._held())
        self._is_recycling = True
        server.stop()

    def _wait_for_jobs(self, timeout: float = math.inf) -> bool:
        """Returns whether the jobs that are held now ended in time."""
        held = self._held()
        return _wait_until(lambda: held.isdisjoint(self._held()), timeout)

    def _held(self) -> set[Attempt]:
        """A stuck attempt may never end, so it is not waited for."""
        return {attempt for worker in self._workers.copy() for attempt in worker.unstuck}


def _wait_until(condition: Callable[[], bool], timeout: float = math.inf) -> bool:
    deadline = time.monotonic() + timeout
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
    return is_met


recycling = Recycling()
