"""Answers liveness and readiness probes."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.concurrency.threads import Threads
from jobkit_core.concurrency.wakeups import Wakeups
from jobkit_core.stores import Store
from jobkit_core.worker.running import RunningWorker
from jobkit_core.worker_registry import HEARTBEAT


@dataclass(frozen=True, slots=True)
class Health:
    """`live` is false when only a restart helps: stuck jobs hold every slot of a worker in this process.

    `ready` is whether the store answers. `workers` are the ids of this process's workers.
    As a truth value it is `live and ready`.
    """

    live: bool
    ready: bool
    workers: list[str]
    problems: list[str]

    def __bool__(self) -> bool:
        return self.live and self.ready


class Probe(ForkAware):
    def __init__(self, store: Store, threads: Threads, wakeups: Wakeups) -> None:
        self._store = store
        self._threads = threads
        self._wakeups = wakeups
        super().__init__()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._asking: Future[str | None] | None = None

    def check(self, timeout: float) -> Health:
        workers = [each for each in list(self._wakeups.listeners) if isinstance(each, RunningWorker)]
        jammed = [worker for worker in workers if len(worker.lease.stuck) >= worker.slots.size]
        jams = [f"Every slot of worker {worker.id} is held by a stuck job." for worker in jammed]
        try:
            outage = self._ask_store().result(timeout)
        except TimeoutError:
            outage = f"The store did not answer within {timeout:g} s."
        except RuntimeError as error:
            outage = f"No thread could be started to reach the store: {error}."
        return Health(not jams, not outage, [worker.id for worker in workers], [*jams, outage] if outage else jams)

    def _ask_store(self) -> Future[str | None]:
        """Probes share one question, so a store that hangs does not collect a thread for each."""
        with self._lock:
            if self._asking is None or self._asking.done():
                asking: Future[str | None] = Future()
                self._threads.submit(lambda: asking.set_result(self._outage()))
                self._asking = asking
            return self._asking

    def _outage(self) -> str | None:
        try:
            self._store.read(HEARTBEAT, ["probe"])
        except Exception as error:
            return str(error) or type(error).__name__
        return None
