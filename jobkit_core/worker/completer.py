"""The threads that gather ended attempts into batches, and keep trying until each is stored."""

import time
from collections.abc import Callable
from functools import partial
from queue import Empty, Queue, SimpleQueue

from jobkit_core.client.backend import Backend
from jobkit_core.model.errors import StoreUnavailable
from jobkit_core.pipeline.recorder import LOCKED_PAUSE
from jobkit_core.pipeline.threads import start_thread
from jobkit_core.scheduling.statistics import Tally
from jobkit_core.stores.contract import PAGE_BYTES
from jobkit_core.worker.attempt import Attempt
from jobkit_core.worker.endings import Stored, flush_last, follow_up, store_endings
from jobkit_core.worker.lease import Lease
from jobkit_core.worker.routines import Routine, Trouble

_MOST_FOLLOW_UPS = 5
_FLUSH_INTERVAL, _LONGEST_FLUSH_INTERVAL = 1.0, 15.0
_MOST_TIME_FLUSHING = 0.02  # as a share; thousands of busy tenants make a flush long


class Completer:
    """It takes whatever is waiting, so a busy worker writes large batches and an idle one adds no delay."""

    def __init__(self, backend: Backend, lease: Lease, longest_batch: int) -> None:
        self._backend = backend
        self._lease = lease
        self._longest_batch = longest_batch
        self._ended: SimpleQueue[Attempt | None] = SimpleQueue()
        self._follow_ups: Queue[Stored | None] = Queue()
        self._closed = False
        self._tally = Tally(backend.store)
        self._flusher = Routine("statistics", self._flush)
        self.add = self._ended.put

    @property
    def is_following_up(self) -> bool:
        return self._follow_ups.unfinished_tasks > 0

    @property
    def is_behind(self) -> bool:
        """Whether claims should pause. Outcomes never wait for their follow-ups."""
        return self._follow_ups.unfinished_tasks > _MOST_FOLLOW_UPS

    def start(self, set_up_thread: Callable[[], None]) -> None:
        start_thread("completer", self._complete)
        start_thread("follow-up", partial(self._follow_up, set_up_thread))
        self._flusher.start()

    def close(self) -> None:
        self._closed = True
        self._ended.put(None)
        self._follow_ups.put(None)
        self._flusher.stop()
        flush_last(self._tally)

    def _flush(self) -> float:
        began = time.monotonic()
        self._tally.flush()
        return min(_LONGEST_FLUSH_INTERVAL, max(_FLUSH_INTERVAL, (time.monotonic() - began) / _MOST_TIME_FLUSHING))

    def _complete(self) -> None:
        trouble = Trouble("storing of outcomes")
        again: list[Attempt] = []
        while not self._closed:
            attempts = self._waiting(LOCKED_PAUSE * 5 if again else None) + again
            try:
                again = self._store(attempts)
                trouble.passed()
            except Exception as error:
                time.sleep(trouble.met(error))
                again = attempts if isinstance(error, StoreUnavailable) else self._store_singly(attempts)

    def _waiting(self, timeout: float | None) -> list[Attempt]:
        attempts = []
        characters = 0
        try:
            attempt = self._ended.get(timeout=timeout)
            while attempt:
                attempts.append(attempt)
                if attempt.outcome and attempt.outcome.result:
                    characters += len(attempt.outcome.result)
                if len(attempts) == self._longest_batch or characters >= PAGE_BYTES:
                    break
                attempt = self._ended.get_nowait()
        except Empty:
            pass
        return attempts

    def _store(self, attempts: list[Attempt]) -> list[Attempt]:
        stored, again = store_endings(self._backend, attempts, self._tally)
        if any(stored):
            self._follow_ups.put(stored)
        self._lease.held.difference_update(set(attempts).difference(again) if again else attempts)
        return again

    def _store_singly(self, attempts: list[Attempt]) -> list[Attempt]:
        """One outcome that the store refuses must not hold back the others."""
        again = []
        for attempt in attempts:
            try:
                again += self._store([attempt])
            except Exception:
                again.append(attempt)
        return again

    def _follow_up(self, set_up: Callable[[], None]) -> None:
        set_up()
        trouble = Trouble("settling of jobs")
        while stored := self._follow_ups.get():
            try:
                follow_up(self._backend, stored)
                trouble.passed()
            except Exception as error:
                trouble.met(error)  # upkeep does what is left
            finally:
                self._follow_ups.task_done()
