"""What every worker does beside running jobs. Each step is bounded and may be repeated, so none needs a leader."""

import logging
import time
from collections.abc import Iterator

from jobkit_core.client.backend import Backend
from jobkit_core.model import transitions
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.job import SCHEDULED, Job
from jobkit_core.model.times import SECOND, micros
from jobkit_core.scheduling.retention import expire
from jobkit_core.stores.query import Order, Query
from jobkit_core.worker.claimer import Claimer
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.rescue import rescue_silent
from jobkit_core.worker.routines import Routine

log = logging.getLogger("jobkit")

_TICK = 0.5
_RELAY_RETRY = 2.0
_SHORTEST_SLEEP = 0.002
_LONGEST_RESCUE_INTERVAL = 2.0
_LONGEST_EXPIRY_INTERVAL = 60.0


def promote_due(backend: Backend) -> int | None:
    """Makes a page of scheduled jobs due. Returns when the next one is."""
    store = backend.store
    first = store.find(Query(states=(SCHEDULED,), order=Order.DUE), 1)
    now = store.now()
    if not first or first[0].run_at > now:
        return first[0].run_at if first else None

    def promote(job: Job) -> Job | None:
        return transitions.promote(job, now) if job.run_at <= now else None

    due = store.page(Query(states=(SCHEDULED,), due_by=now, order=Order.DUE), store.longest_batch).jobs
    return now if backend.recorder.apply(due, promote, wait=False) else now + SECOND // 10


class Timers:
    """The work that must happen on time: delays, schedules and rate windows."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tick = min(_TICK, backend.settings.poll_interval)
        self._running_since: int | None = None
        self._wakes_at: float = float("inf")
        self.routine = Routine("timers", self._step)

    def wake_at(self, instant: int) -> None:
        if instant < self._wakes_at:
            self.routine.wake()

    def declare(self) -> int:
        """Stores the schedules in this kit's code, once. Returns when that was."""
        if self._running_since is None:
            self._backend.schedules.save(self._backend.schedules.declared.values())
            self._running_since = self._backend.store.now()
        return self._running_since

    def run_once(self) -> int | None:
        """Returns when more is due, if that is known."""
        backend = self._backend
        times = (backend.firing.fire_due(self.declare()), promote_due(backend), backend.limits.sweep())
        return min((instant for instant in times if instant is not None), default=None)

    def _step(self) -> float:
        self._wakes_at = float("inf")
        due = self.run_once()
        now = self._backend.store.now()
        pause = self._tick if due is None else min(self._tick, max(_SHORTEST_SLEEP, (due - now) / SECOND))
        self._wakes_at = now + micros(pause)
        return pause


class Chores:
    """The work that may take a while: rescuing, settling what a crash left, and retention."""

    def __init__(self, backend: Backend, lease: Lease, claimer: Claimer) -> None:
        settings = backend.settings
        self._backend = backend
        self._lease = lease
        self._claimer = claimer
        self._tick = min(_TICK, settings.poll_interval)
        self._rescue_interval = min(_LONGEST_RESCUE_INTERVAL, settings.lease / 4)
        periods = [keep / 2 for keep in (settings.keep_succeeded, settings.keep_failed) if keep is not None]
        self._expiry_interval = max(_TICK, min([_LONGEST_EXPIRY_INTERVAL, *periods]))
        self._rescue_at = self._relay_at = self._expire_at = 0.0
        self._expiring: Iterator[int] | None = None
        self.routine = Routine("upkeep", self._step)

    def _step(self) -> float:
        backend = self._backend
        if time.monotonic() >= self._rescue_at:
            self._rescue_at = time.monotonic() + self._rescue_interval
            rescue_silent(backend, self._lease)
            self._claimer.review_peers()
        relayed = self._relay_a_page()
        settled = backend.workflows.settle_leftovers(backend.store.now() - SECOND)
        # A job that expired while its entry is still in the outbox would be relayed again.
        expired = relayed is False and self._expire_a_page()
        return _SHORTEST_SLEEP if relayed or settled or expired else min(self._tick, self._rescue_interval)

    def _relay_a_page(self) -> bool | None:
        """Returns `None` while the app's database is away, which must not stop the other chores."""
        outbox = self._backend.outbox
        if outbox and time.monotonic() < self._relay_at:
            return None
        try:
            return bool(outbox and outbox.relay())
        except JobKitError as error:
            log.warning("The outbox could not be relayed: %s", error)
            self._relay_at = time.monotonic() + _RELAY_RETRY
            return None

    def _expire_a_page(self) -> bool:
        if self._expiring is None and time.monotonic() >= self._expire_at:
            self._expiring = expire(self._backend.store, self._backend.settings)
            self._expire_at = time.monotonic() + self._expiry_interval
        if self._expiring and next(self._expiring, None) is None:
            self._expiring = None
        return self._expiring is not None
