"""Runs due jobs one at a time on the caller's thread, through the same steps as a worker."""

import asyncio
import time
from contextlib import suppress
from contextvars import Context
from functools import partial

from jobkit_core.client.backend import Backend
from jobkit_core.model import transitions
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.job import SCHEDULED
from jobkit_core.pipeline.activation import NeedsLoop
from jobkit_core.pipeline.recorder import LOCKED_PAUSE
from jobkit_core.pipeline.threads import run_now, running_loop
from jobkit_core.scheduling.statistics import Tally
from jobkit_core.stores.query import Order, Query
from jobkit_core.worker.attempt import Attempt
from jobkit_core.worker.claimer import Claimer
from jobkit_core.worker.endings import flush_last, follow_up, store_endings
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.outcomes import is_failure
from jobkit_core.worker.performer import Performer
from jobkit_core.worker.plans import Plans
from jobkit_core.worker.upkeep import promote_due

DRAIN = "drain"  # its name among the workers


class Drain:
    def __init__(self, backend: Backend, plans: Plans, loop: asyncio.AbstractEventLoop | None, scheduled: bool) -> None:
        plans.prepare()
        self._backend = backend
        self._loop = loop
        self._scheduled = scheduled
        self._lease = Lease(backend, DRAIN, None, 1, [])
        self._claimer = Claimer(backend, plans, self._lease, None)
        self._performer = Performer(backend, self._lease.check_soon, ignore_rates=scheduled)
        self._parked: set[str] = set()
        self._tally = Tally(backend.store)
        self.stopping = False

    def run(self, raise_errors: bool) -> int:
        backend, lease = self._backend, self._lease
        if not backend.catalog.handled_names:
            return 0
        if backend.loops.app and backend.loops.app is running_loop():
            raise JobKitError("drain() would block the app's event loop. Use await kit.async_drain().")
        lease.beat()
        lease.routine.start()
        try:
            return self._run(raise_errors)
        finally:
            lease.routine.stop()
            lease.routine.join(time.monotonic() + backend.settings.store_timeout)
            flush_last(self._tally)
            lease.end()

    def _run(self, raise_errors: bool) -> int:
        attempts = 0
        promote_due(self._backend)
        while not self.stopping:
            claimed = self._claimer.claim(1)
            if claimed is None and not self._make_more_due():
                break
            for attempt in claimed or ():
                self._perform(attempt)
                self._store(attempt)
                attempts += bool(attempt.outcome)
                if attempt.put_back and attempt.put_back[1]:
                    self._parked.add(attempt.job.id)
                if (
                    attempt.error
                    and is_failure(attempt)
                    and (raise_errors or isinstance(attempt.error, KeyboardInterrupt))
                ):
                    raise attempt.error
        return attempts

    def _perform(self, attempt: Attempt) -> None:
        if not attempt.plan.needs_loop:
            with suppress(NeedsLoop):
                return Context().run(run_now, self._performer.perform(attempt, False))
        loop = self._loop or self._backend.loops.current()
        return Context().run(asyncio.run_coroutine_threadsafe, self._performer.perform(attempt, True), loop).result()

    def _store(self, attempt: Attempt) -> None:
        while True:
            stored, locked = store_endings(self._backend, [attempt], self._tally)
            if not locked:
                self._lease.held.discard(attempt)
                return follow_up(self._backend, stored)
            time.sleep(LOCKED_PAUSE)

    def _make_more_due(self) -> bool:
        backend = self._backend
        if backend.outbox and backend.outbox.relay():
            return True
        backend.limits.sweep()
        due = promote_due(backend)
        if (due is not None and due <= backend.store.now()) or backend.workflows.settle_leftovers():
            return True
        return self._scheduled and self._skip_a_delay()

    def _skip_a_delay(self) -> bool:
        """Takes the job that would be due next, so that the order of delays holds."""
        backend, limit = self._backend, 1
        while True:
            jobs = backend.store.find(Query(states=(SCHEDULED,), order=Order.DUE), limit)
            runnable = [
                job for job in jobs if job.id not in self._parked and job.name not in self._claimer.unknown_names
            ]
            if runnable or len(jobs) < limit:
                return bool(backend.recorder.apply(runnable[:1], partial(transitions.promote, now=backend.store.now())))
            limit *= 10
